"""What a patched tree's build takes in under --no-server and -DGGML_PAGED=OFF. Nothing is linked here."""

import json
import re

import pytest

from ggml_paged._patcher.hooks import FOLDER, HOOKS
from ggml_paged._patcher.stage import stage
from ggml_paged._patcher.syntax import check_syntax
from support import BUILD, ROOT, run


@pytest.fixture(scope="module")
def our_commands(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fork")

    def configure(server, *options):
        stage(BUILD / "llama.cpp", folder / "tree", ROOT, server)
        off = [f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "OPENSSL", "USE_PREBUILT_UI")]
        run("cmake", "-S", folder / "tree", "-B", folder / "build", "-G", "Ninja", *off, *options)
        entries = json.loads((folder / "build/compile_commands.json").read_text())
        return {e["file"].rpartition(f"/{FOLDER}/")[2]: e["command"] for e in entries if f"/{FOLDER}/cpp/" in e["file"]}

    return configure


@pytest.mark.parametrize("server", [True, False])
def test_the_servers_sources_and_flags_are_built_only_with_its_hooks(our_commands, server):
    commands = our_commands(server, "-DGGML_PAGED=ON")
    assert ("cpp/server/tasks.cpp" in commands) == server
    assert ("-DGGML_PAGED_NO_SERVER" not in commands["cpp/server/flags.cpp"]) == server


def test_the_unity_files_compile(our_commands):
    """Only a patched tree has them, and in them two files' private names can clash."""
    commands = our_commands(True, "-DGGML_PAGED=ON", "-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON")
    unity = {name: command for name, command in commands.items() if "/unity-" in name}
    assert {"cpp/cache/unity-core.cpp", "cpp/llama/unity-hooks.cpp"} < unity.keys()
    for command in unity.values():
        run("sh", "-c", f"{command} -fsyntax-only")


def test_the_pinned_tree_passes_the_check_with_the_headers_that_its_build_generates():
    assert check_syntax(BUILD / "llama.cpp", ROOT, True).endswith("pass the compiler's syntax check.")


def test_with_the_option_off_none_of_our_sources_is_built(our_commands):
    assert our_commands(True, "-DGGML_PAGED=OFF") == {}


def test_the_stubs_have_every_header_and_name_that_a_hook_uses():
    stubs = ROOT / "cmake/stubs"
    code = "\n".join(one.code for hook in HOOKS for one in (hook, *hook.instead))
    assert [name for name in re.findall(r'#include "(.+)"', code) if not (stubs / name).is_file()] == []
    used = set(re.findall(r"(?:ggml_paged::(?:hooks::)?|paged->|\bpaged\.(?!reset|empty))(\w+)", code))
    assert {"attach", "before_step", "drafts"} < used
    assert used - set(re.findall(r"\w+", "".join(path.read_text() for path in stubs.rglob("*.h")))) == set()
