"""The ways to link the library, each with the programs in examples/ or those of an earlier release."""

import os
import re
import shlex
import shutil

import pytest

from doc_examples import RELEASED
from ggml_paged import Engine
from ggml_paged._paths import native_path
from support import ATTENTION_EXAMPLE_OUTPUT, BUILD, ROOT, cli, run

LIB = native_path("lib")


@pytest.fixture(scope="module")
def examples(tmp_path_factory):
    build = tmp_path_factory.mktemp("examples")
    run("cmake", "-S", ROOT / "examples", "-B", build, f"-Dggml-paged_DIR={cli('path', 'cmake').stdout.strip()}")
    run("cmake", "--build", build)
    return build


def assert_attends(program, shared, env=None):
    assert run(program, env=env).stdout == ATTENTION_EXAMPLE_OUTPUT
    needed = run("ldd", program, env=env).stdout
    assert ("libggml-paged" in needed, "libllama" in needed) == (shared, False)


def test_find_package_links_the_op_shared_and_static(examples):
    assert_attends(examples / "attention", shared=True, env={"LD_LIBRARY_PATH": str(LIB)})
    assert_attends(examples / "attention-static", shared=False, env={"LD_LIBRARY_PATH": str(LIB)})


def test_the_hybrid_runtime_reuses_a_prefix_and_gives_the_same_answer(examples):
    printed = run(examples / "snapshots", env={"LD_LIBRARY_PATH": str(LIB)}).stdout
    reused, answers = zip(*(line.split(" tokens reused: ") for line in printed.splitlines()), strict=True)
    assert reused == ("0", "96", "0")
    assert answers[0] != answers[1] == answers[2]


def assert_prints_pythons_answers(printed, model, prompts):
    """The examples print a line for each answer as it ends, with spaces for its control characters."""
    with Engine(model) as engine:
        expected = [re.sub(r"[\0-\x1f\x7f]", " ", f"{c.index}: {c.text}") for c in engine.generate(prompts)]
    assert sorted(printed.removesuffix("\n").split("\n")) == expected


@pytest.mark.parametrize("program", ["batching", "generate"])
def test_the_examples_that_generate_agree_with_python(examples, tiny_model, program):
    prompts = ["hello", "a longer prompt, of several blocks of tokens", "b", "the fourth"]
    done = run(examples / program, tiny_model(), *prompts)
    assert_prints_pythons_answers(done.stdout, tiny_model(), prompts)
    assert program == "generate" or "paged attention in 3 of 3 layers" in done.stderr


def compile_with_pkg_config(example, output, *query):
    if not shutil.which("pkg-config"):
        pytest.skip("needs pkg-config")
    flags = run("pkg-config", "--cflags", "--libs", *query, env={"PKG_CONFIG_PATH": str(LIB / "pkgconfig")}).stdout
    flags = flags.replace("-lggml-paged ", "-l:libggml-paged.a ") if "--static" in query else flags
    run("cc", "-std=c99", "-Wall", "-Wextra", "-Werror", example, "-o", output, *shlex.split(flags))
    return output


@pytest.mark.parametrize("flags", [[], ["--static"]], ids=["shared", "static"])
def test_pkg_config_links_the_op(tmp_path, flags):
    program = compile_with_pkg_config(ROOT / "examples/attention.c", tmp_path / "a", *flags, "ggml-paged")
    assert_attends(program, shared=not flags)


@pytest.mark.parametrize(
    "example", [ROOT / "examples/batching.c", *sorted(RELEASED.glob("*.c"))], ids=lambda path: path.name
)
def test_pkg_config_links_libllama(tmp_path, tiny_model, example):
    program = compile_with_pkg_config(example, tmp_path / "a", "ggml-paged-llama")
    done = run(program, tiny_model(), "hello")
    assert_prints_pythons_answers(done.stdout, tiny_model(), ["hello"])
    assert "paged attention in 3 of 3 layers" in done.stderr


def test_add_subdirectory_takes_the_parents_ggml_and_fetches_nothing(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 3.21)
project(parent C CXX)
add_library(ggml INTERFACE)
target_include_directories(ggml INTERFACE "{BUILD}/llama.cpp/ggml/include")
target_link_libraries(ggml INTERFACE "{LIB}/libggml.so" "{LIB}/libggml-cpu.so" "{LIB}/libggml-base.so")
add_subdirectory("{ROOT}" ggml-paged)
add_executable(attention "{ROOT}/examples/attention.c")
target_link_libraries(attention PRIVATE ggml-paged::ggml-paged)
""")
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-DCMAKE_DISABLE_FIND_PACKAGE_Python=ON")
    run("cmake", "--build", tmp_path / "build", "--parallel", os.cpu_count())
    assert_attends(tmp_path / "build" / "attention", shared=False)


def test_a_patched_tree_configures_without_python_and_its_libraries_take_in_all_our_sources(tmp_path):
    """`make test-forks` builds such a tree."""
    off = [
        f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_APP", "OPENSSL", "USE_PREBUILT_UI")
    ]
    off += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("Python", "Python3")]
    run("cmake", "-S", BUILD / "llama.cpp", "-B", tmp_path, "-G", "Unix Makefiles", *off)

    def linked(folder, target):
        command = (tmp_path / folder / "CMakeFiles" / f"{target}.dir" / "link.txt").read_text()
        names = set(re.findall(r"(?<=/)cpp/\S+\.cpp(?=\.o)", command))
        unity = {name for name in names if "/unity-" in name}
        included = "".join((tmp_path / "ggml-paged" / name).read_text() for name in unity)
        return (names - unity) | set(re.findall(r'#include "(.+)"', included))

    in_common, in_server = linked("common", "llama-common"), linked("tools/server", "server-context")
    assert in_common == {
        "cpp/server/flags.cpp",
        *(f"cpp/schema/{name}.cpp" for name in ("check", "document", "formats", "pattern")),
    }
    names = ("drafts/default_drafter", "echo/echo", "echo/token_texts", "request_fields", "setup", "shutdown", "tasks")
    names += ("page/page", "page/props")
    assert in_server == {f"cpp/server/{name}.cpp" for name in names}
    ours = {path.relative_to(ROOT).as_posix() for path in (ROOT / "cpp").rglob("*.cpp")} - in_common - in_server
    unused = ("cpp/bench/", "cpp/engine/", "cpp/common/windows/", "cpp/variants/")
    assert linked("src", "llama") == {name for name in ours if not name.startswith(unused)}


@pytest.mark.parametrize("library", ["libggml-paged.so", "libggml-paged-engine.so", "libggml-paged.a"])
def test_the_libraries_export_only_our_symbols(library):
    scope = "--extern-only" if library.endswith(".a") else "--dynamic"
    symbols = re.findall(r"^\w+ (\w) (\S+)$", run("nm", "--defined-only", scope, LIB / library).stdout, re.MULTILINE)
    # An archive also offers its copies of the standard library's templates, which a linker merges with others.
    names = [name for kind, name in symbols if library.endswith(".so") or kind not in "WVu"]
    assert len(names) > 10
    assert [name for name in names if not re.match(r"ggml_paged_|_Z(NK?|T[ISV]N)\d+ggml_paged", name)] == []
