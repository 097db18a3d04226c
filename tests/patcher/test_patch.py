"""`ggml-paged patch`, and the copy that the project's own build patches."""

import json
import re
import shutil
import sys

import pytest

from doc_examples import RELEASED
from ggml_paged import __version__
from ggml_paged._patcher import changes
from ggml_paged._patcher.hooks import FOLDER, HOOKS, OPTIONAL_FOLDERS
from ggml_paged._patcher.places import PatchError
from ggml_paged._patcher.server_hooks import SERVER_HOOKS
from ggml_paged._patcher.stage import stage
from ggml_paged._patcher.tree import MANIFEST, to_patch, to_revert
from support import BUILD, ROOT, cli, run

FILES = sorted({hook.file for hook in HOOKS} | {"include/llama.h"})


def contents(tree):
    return {path.relative_to(tree).as_posix(): path.is_file() and path.read_bytes() for path in tree.rglob("*")}


def files(tree):
    return {name: content for name, content in contents(tree).items() if content is not False}


def edit(path, old, new):
    assert old.encode() in path.read_bytes()
    path.write_bytes(path.read_bytes().replace(old.encode(), new.encode()))


def patch(tree):
    changes.write(tree, to_patch(tree, ROOT))


def assert_refused(tree, cause, *flags):
    before = contents(tree)
    done = cli("patch", tree, *flags, check=False)
    assert (done.returncode, done.stdout) == (2, "")
    assert re.search(cause, done.stderr), done.stderr
    assert contents(tree) == before


def test_the_command_makes_the_tree_that_the_project_builds_on(tree):
    cli("patch", tree)
    assert files(tree) == {name: (BUILD / "llama.cpp" / name).read_bytes() for name in files(tree)}
    assert not [name for name in files(tree) if name.endswith(".py")]
    assert json.loads((tree / MANIFEST).read_text())["version"] == __version__


def test_a_clone_patches_alike_with_the_standard_library_alone(tree):
    def tool(*flags):
        return run(sys.executable, "-S", "-B", ROOT / "tools/patch.py", tree, *flags, check=False, cwd=tree)

    before = contents(tree)
    assert tool().returncode == 0
    assert "up to date" in cli("patch", tree).stdout
    assert (tool("--revert").returncode, contents(tree)) == (0, before)
    (tree / "src/llama-graph.cpp").unlink()
    assert (tool().returncode, "src/llama-graph.cpp is missing" in tool().stderr) == (2, True)


def test_a_server_that_has_drifted_is_refused_with_the_way_out_and_no_server_leaves_it_alone(tree):
    edit(tree / "tools/server/server-context.cpp", "pre_decode", "renamed")
    server = contents(tree / "tools" / "server")
    assert_refused(tree, "'prompt start'[^;]*no definitions match `pre_decode`.*add --no-server")
    assert "Left out, because of --no-server: llama-server's prefix cache" in cli("patch", tree, "--no-server").stdout
    assert contents(tree / "tools" / "server") == server
    assert b"hooks::build_attention" in (tree / "src/llama-graph.cpp").read_bytes()
    edit(tree / "src/llama-graph.cpp", "::build_attn_mha", "::renamed")
    assert_refused(tree, "'attention'.*Rebase the tree")


def test_no_server_takes_out_the_servers_hooks_of_an_earlier_run(tree):
    server = contents(tree / "tools" / "server")
    patch(tree)
    cli("patch", tree, "--no-server")
    assert contents(tree / "tools" / "server") == server


def test_llama_cpps_files_gain_as_many_lines_as_the_docs_say_and_lose_none(tree):
    def added(names):
        changed = changes.as_patch(tree, {name: new for name, new in to_patch(tree, ROOT).items() if name in names})
        signs = [line[:1] for line in changed if line[:1] in b"+-" and not line.startswith((b"+++", b"---"))]
        assert set(signs) == {b"+"}
        return len(signs)

    server = added({hook.file for hook in SERVER_HOOKS})
    assert (added(FILES) - server <= 150, server <= 100) == (True, True)
    assert f"{server} in llama-server" in (ROOT / "docs/forks.md").read_text()
    for page in ("README.md", "docs/forks.md"):
        assert f"{added(FILES)} added lines" in (ROOT / page).read_text()
    assert [hook.name for hook in HOOKS if hook.name not in (ROOT / "docs/forks.md").read_text()] == []


def test_a_second_run_changes_nothing(tree):
    cli("patch", tree)
    times = {path: path.stat().st_mtime_ns for path in tree.rglob("*")}
    assert "up to date" in cli("patch", tree).stdout
    assert cli("patch", tree, "--diff").stdout == ""
    assert {path: path.stat().st_mtime_ns for path in tree.rglob("*")} == times


@pytest.mark.parametrize("line_end", [b"\n", b"\r\n"])
def test_revert_gives_back_every_byte(tree, line_end):
    for name in FILES:
        (tree / name).write_bytes((tree / name).read_bytes().replace(b"\n", line_end) + b"// \xff, and no line end")
    (tree / "CMakeLists.txt").chmod(0o750)
    before = contents(tree)
    cli("patch", tree)
    assert set(re.findall(rb"\r?\n", (tree / "src/llama-graph.cpp").read_bytes())) == {line_end}
    cli("patch", tree, "--revert")
    assert contents(tree) == before
    assert (tree / "CMakeLists.txt").stat().st_mode & 0o777 == 0o750
    assert "not patched" in cli("patch", tree, "--revert").stdout


@pytest.mark.parametrize("tool", [["git", "-C", "{}", "apply"], ["patch", "-d", "{}", "-p1"]], ids=["git", "patch"])
def test_check_and_diff_write_nothing_and_the_diff_is_an_ordinary_patch(tree, tmp_path, tool):
    if not shutil.which(tool[0]):
        pytest.skip(f"needs {tool[0]}")
    before = contents(tree)
    assert_refused(tree, "the patch applies, but whether it compiles could not be checked", "--check")
    diff = cli("patch", tree, "--diff").stdout
    assert contents(tree) == before
    run(*(word.format(tree) for word in tool), stdin=diff, env={"GIT_CEILING_DIRECTORIES": str(tmp_path)})
    assert to_patch(tree, ROOT) == {}


def test_hooks_find_their_places_in_code_that_was_reformatted_and_moved(tree):
    for name in FILES[1:]:
        text = (tree / name).read_text()
        decoy = '/* void llama_kv_cache::prepare(int a) { } */\nconst char * s = "llama_init_from_model(m) {";\n'
        (tree / name).write_text(
            decoy * 40 + re.sub(r"(?m)^([^/\n]*)\) (const )?\{\n", r"\1) \2\n{ // }\n", text.replace("if (", "if("))
        )
    patch(tree)
    text = (tree / "src/llama-kv-cache.cpp").read_text()
    assert re.search(r"::prepare\(const[^\n]*\n\{ // \}\n[^\n]*place_batch", text)


def test_a_hook_of_an_older_release_or_that_a_merge_moved_is_corrected(tree):
    patch(tree)
    right = contents(tree)
    edit(tree / "src/llama-graph.cpp", "hooks::build_attention", "hooks::older_name")
    edit(tree / "src/llama-batch.cpp", "#include <cassert>\n", "#include <cassert>\n    stray(); // ggml-paged\n")
    patch(tree)
    assert contents(tree) == right


def test_a_newer_release_replaces_and_removes_the_sources_of_an_older(tree, tmp_path):
    patch(tree)
    right = contents(tree)
    older = shutil.copytree(tree / FOLDER, tmp_path / "older")
    (older / "cpp/cache/gone.h").write_text("old")
    (older / "cpp/cache/pool.h").write_text("old")
    changes.write(tree, to_patch(tree, older))
    assert (tree / FOLDER / "cpp/cache/gone.h").exists()
    patch(tree)
    assert contents(tree) == right


def patch_as_released(tree, release):
    """A release's folder has the hooks that it added, and its manifest cut down to the few sources that are kept."""
    shutil.copytree(release / FOLDER, tree / FOLDER)
    for hook in (release / "hooks.txt").read_bytes().splitlines(keepends=True):
        name, number, line = hook.split(b":", 2)
        lines = changes.lines_of((tree / name.decode()).read_bytes())
        lines.insert(int(number) - 1, line)
        (tree / name.decode()).write_bytes(b"".join(lines))


@pytest.mark.parametrize("flags", [[], ["--revert"]], ids=str)
@pytest.mark.parametrize("release", sorted(RELEASED.glob("tree-*")), ids=lambda path: path.name)
def test_a_tree_that_a_release_patched_ends_up_as_a_stock_tree_would(tree, tmp_path, release, flags):
    stock = shutil.copytree(tree, tmp_path / "stock")
    patch_as_released(tree, release)
    assert b" // ggml-paged\n" in (tree / "src/llama-graph.cpp").read_bytes()
    for each in (tree, stock):
        cli("patch", each, *flags)
    assert contents(tree) == contents(stock)


@pytest.mark.parametrize("flags", [[], ["--check"], ["--diff"]], ids=str)
def test_every_missing_place_is_named_with_its_file_and_nothing_changes(tree, flags):
    edit(tree / "src/llama-graph.cpp", "::build_attn_mha", "::renamed")
    (tree / "src/llama-kv-cache.h").unlink()
    assert_refused(
        tree, r"'cache access': src/llama-kv-cache\.h is missing.*'attention' in src/llama-graph\.cpp", *flags
    )


@pytest.mark.parametrize(
    ("name", "old", "new", "cause"),
    [
        # A later function has the same statement.
        ("src/llama-context.cpp", "\n        sched_reserve();\n", "\n", r"'report'.*matches `sched_reserve\(\);`"),
        ("src/llama-kv-cells.h", "void reset() {\n", "void reset() { f();\n", "'cells clear'.*middle of line"),
        ("src/llama-kv-cells.h", "\nprivate:", "\nvoid reset(int) {\n}\nprivate:", "'cells clear'.*2 definitions"),
    ],
)
def test_a_hook_is_never_placed_by_guess(tree, name, old, new, cause):
    edit(tree / name, old, new)
    with pytest.raises(PatchError, match=cause):
        to_patch(tree, ROOT)


@pytest.mark.parametrize("folder", OPTIONAL_FOLDERS)
def test_a_tree_without_the_cuda_back_end_or_the_server_is_patched(tree, folder):
    shutil.rmtree(tree / folder)
    said = cli("patch", tree).stdout.splitlines()
    assert said[1:] == [f"Left out, because the tree has no {folder}: {OPTIONAL_FOLDERS[folder]}."]
    assert b"hooks::build_attention" in (tree / "src/llama-graph.cpp").read_bytes()


@pytest.mark.parametrize("flags", [[], ["--revert"]], ids=str)
def test_a_maintainers_own_work_in_our_folder_is_never_lost(tree, flags):
    patch(tree)
    edit(tree / FOLDER / "cpp/cache/pool.h", "= 16", "= 32")
    assert_refused(tree, "cpp/cache/pool.h has changes of yours", *flags)
    (tree / FOLDER / "cpp/cache/pool.h").rename(tree / FOLDER / "mine.h")
    cli("patch", tree, *flags)
    assert "= 32" in (tree / FOLDER / "mine.h").read_text()


def test_a_folder_of_our_name_that_we_did_not_make_is_left_alone(tree):
    (tree / FOLDER).mkdir()
    shutil.copy(ROOT / "LICENSE", tree / FOLDER)
    assert_refused(tree, "the patch did not make it")
    assert to_revert(tree) == {}


@pytest.mark.parametrize(
    ("fields", "cause"),
    [({"format": 2}, "a later release"), ({"added": {"../x": ""}}, "outside the tree"), ({"hooked": 3}, "damaged")],
)
def test_a_manifest_that_cannot_be_trusted_is_refused(tree, fields, cause):
    patch(tree)
    (tree / MANIFEST).write_text(json.dumps(json.loads((tree / MANIFEST).read_text()) | fields))
    assert_refused(tree, cause, "--revert")


@pytest.mark.parametrize("flags", [[], ["--revert"]], ids=str)
def test_a_folder_that_is_not_llama_cpp_is_refused(tmp_path, flags):
    assert_refused(tmp_path, "is no llama.cpp source tree", *flags)


def test_a_write_that_fails_undoes_those_before_it(tree, monkeypatch):
    def refuse_the_graph(source, _):
        if source.name == "llama-graph.cpp":
            raise OSError(28, "No space left on device")

    before = contents(tree)
    monkeypatch.setattr(shutil, "copymode", refuse_the_graph)
    with pytest.raises(PatchError, match=r"cannot write src/llama-graph\.cpp, so nothing was changed: No space"):
        patch(tree)
    assert contents(tree) == before


def test_staging_leaves_the_original_and_takes_a_patched_one_too(tree, tmp_path):
    before = contents(tree)
    stage(tree, tmp_path / "once", ROOT)
    stage(tmp_path / "once", tmp_path / "twice", ROOT)
    assert contents(tree) == before
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")


def test_staging_again_rewrites_only_what_changed(tree, tmp_path):
    copy = tmp_path / "copy"
    (tree / "old").mkdir()
    (tree / "old/old.cpp").write_text("old")
    stage(tree, copy, ROOT)
    times = [(copy / name).stat().st_mtime_ns for name in FILES]
    (tree / "old/old.cpp").rename(tree / "new.cpp")
    stage(tree, copy, ROOT)
    assert [(copy / name).stat().st_mtime_ns for name in FILES] == times
    assert contents(copy).keys() & {"old", "old/old.cpp", "new.cpp"} == {"new.cpp"}


def test_a_checkouts_models_and_build_folders_are_not_copied(tree):
    for name in ("models/big.bin", "weights.gguf", "out/CMakeCache.txt", ".git/HEAD"):
        (tree / name).parent.mkdir(exist_ok=True)
        (tree / name).touch()
    stage(tree, tree / "ours" / "copy", ROOT)
    assert sorted(name for name in files(tree / "ours" / "copy") if not name.startswith(FOLDER)) == FILES
