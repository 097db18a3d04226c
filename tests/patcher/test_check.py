"""`patch --check` compiles. The tree here is a small CMake project, and our side of it is a single file."""

import re
import sys

import pytest

from ggml_paged._patcher.hooks import HOOKS
from ggml_paged._patcher.places import PatchError
from ggml_paged._patcher.syntax import check_syntax
from support import ROOT, run

BUILD_FILE = """cmake_minimum_required(VERSION 3.21)
project(fork CXX)
add_subdirectory(src)
"""
OUR_PROJECT = "project(ggml-paged VERSION 1.0.0 LANGUAGES CXX)\n"


@pytest.fixture
def project(tree, tmp_path):
    """Our one file needs `struct needed` of the tree's llama.h. It joins the target that the tree's CMake names."""
    (tree / "CMakeLists.txt").write_text(BUILD_FILE)
    (tree / "src/CMakeLists.txt").write_text("set(name llama PARENT_SCOPE)\n")
    (tree / "include/llama.h").write_text("struct needed {};\n")
    folder = tmp_path / "project"
    (folder / "cpp/llama").mkdir(parents=True)
    (folder / "CMakeLists.txt").write_text(OUR_PROJECT + "add_library(${name} cpp/llama/ours.cpp)\n")
    (folder / "cpp/llama/ours.cpp").write_text('#include "../../../include/llama.h"\nneeded value;\n')
    return folder


def build_sources(tree, project, *skipped):
    """Builds the hooked sources, with a compiler that passes them unread, since this tree lacks their headers."""
    names = sorted({hook.file for hook in HOOKS if hook.file.endswith((".c", ".cpp"))} - set(skipped))
    sources = " ".join(f"../{name}" for name in names)
    with (project / "CMakeLists.txt").open("a") as file:
        file.write(f"add_library(theirs {sources})\ntarget_compile_options(theirs PRIVATE --version)\n")
        file.write(f"set_source_files_properties({sources} PROPERTIES LANGUAGE CXX)\n")
    return len(names)


def test_a_tree_that_compiles_passes_and_is_not_written_to(tree, project):
    count = build_sources(tree, project)
    before = {path: path.stat().st_mtime_ns for path in tree.rglob("*")}
    assert re.match(f"The {count + 1} files .* pass", check_syntax(tree, project, True))
    assert {path: path.stat().st_mtime_ns for path in tree.rglob("*")} == before


def test_a_hooked_file_in_a_unity_build_is_checked(tree, project):
    count = build_sources(tree, project, "src/models/minimax-m3.cpp")
    with (tree / "src/CMakeLists.txt").open("a") as file:
        file.write("add_library(models models/minimax-m3.cpp)\ntarget_compile_options(models PRIVATE --version)\n")
        file.write("set_target_properties(models PROPERTIES UNITY_BUILD ON)\n")
    assert re.match(f"The {count + 2} files .* pass", check_syntax(tree, project, True))


@pytest.mark.parametrize(("target", "way_out"), [("llama", "Rebase the tree"), ("server-context", "add --no-server")])
def test_a_missing_symbol_is_named_with_the_way_out(tree, project, target, way_out):
    (tree / "src/CMakeLists.txt").write_text(f"set(name {target} PARENT_SCOPE)\n")
    (tree / "include/llama.h").write_text("struct renamed {};\n")
    with pytest.raises(PatchError, match=rf"not compile.*: ggml-paged/cpp/llama/ours\.cpp:2:.*needed.*{way_out}"):
        check_syntax(tree, project, True)


def test_a_hook_that_breaks_its_file_is_refused(tree, project):
    """The hook's header is not on this project's include path."""
    (tree / "src/CMakeLists.txt").write_text("set(name llama PARENT_SCOPE)\nadd_library(theirs ../common/arg.cpp)\n")
    (tree / "common/arg.h").touch()
    (tree / "common/arg.cpp").write_text("""#include "arg.h"
void add_opt(const char *);
bool common_params_parse_ex();
void common_params_parser_init() {
    add_opt("--kv-unified");
    add_opt("--other");
}
void common_params_parse() {
    if (!common_params_parse_ex()) {
    }
}
""")
    with pytest.raises(PatchError, match=r"not compile.*common/arg\.cpp:2:.*ggml-paged-args\.h"):
        check_syntax(tree, project, True)


def test_a_cmake_error_of_the_patch_is_refused(tree, project):
    (tree / "src/CMakeLists.txt").write_text("")
    with pytest.raises(PatchError, match=r"CMake fails on the patched tree: CMake Error.*ggml-paged/CMakeLists\.txt"):
        check_syntax(tree, project, True)


def test_a_tree_that_fails_without_the_patch_is_neither_passed_nor_blamed_on_it(tree, project):
    (tree / "src/CMakeLists.txt").write_text("set(name llama PARENT_SCOPE)\nadd_library(theirs llama-batch.cpp)\n")
    with pytest.raises(PatchError, match=r"not be checked, because src/llama-batch\.cpp does not compile without"):
        check_syntax(tree, project, True)
    (tree / "src/CMakeLists.txt").write_text("message(FATAL_ERROR broken)\n")
    with pytest.raises(PatchError, match=r"not be checked, because CMake fails on the unpatched.*broken"):
        check_syntax(tree, project, True)


def test_a_hooked_file_that_the_tree_does_not_build_is_not_passed(tree, project):
    build_sources(tree, project, "tools/server/server-task.cpp")
    with pytest.raises(PatchError, match=r"not be checked.*do not build tools/server/server-task\.cpp.*--no-server"):
        check_syntax(tree, project, True)


@pytest.mark.parametrize(
    "command", [["-m", "ggml_paged", "patch"], [ROOT / "tools/patch.py"]], ids=["package", "clone"]
)
def test_without_cmake_the_check_fails(tree, command):
    done = run(sys.executable, *command, tree, "--check", check=False, env={"PATH": ""})
    assert (done.returncode, done.stdout, "CMake is not on the PATH" in done.stderr) == (2, "", True)
