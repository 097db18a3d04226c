"""Static builds, installs and llama-cpp-python, on patched trees. `make test-forks` runs these; CI does not."""

import sys

import numpy as np
import pytest
from trees import HERE, PINNED, QUICK, SERVER_ALONE, WORK, build, patched_tree

from ggml_paged._patcher.syntax import compilations, generate_headers
from support import ATTENTION_EXAMPLE_OUTPUT, ROOT, run


def python_with(package, name, *settings, env=None):
    python = WORK / name / "venv" / "bin" / "python"
    run(sys.executable, "-m", "venv", WORK / name / "venv")
    run(python, "-m", "pip", "install", "scikit-build-core")
    settings += tuple(f"cmake.define.{option.removeprefix('-D')}" for option in QUICK[1:])
    settings = [f"--config-settings={setting}" for setting in (f"build-dir={WORK / name / 'build'}", *settings)]
    run(python, "-m", "pip", "install", "--no-build-isolation", *settings, package, env=env)
    return python


@pytest.fixture(scope="module")
def older_tree():
    return patched_tree("0.3.36")


@pytest.fixture(scope="module")
def older_static_install(older_tree):
    off = [f"-DLLAMA_BUILD_{part}=OFF" for part in ("COMMON", "TOOLS", "TESTS", "EXAMPLES", "APP")]
    off += [f"-DCMAKE_DISABLE_FIND_PACKAGE_{name}=ON" for name in ("Python", "Python3")]
    folder = build(older_tree, "older-plain", "-DBUILD_SHARED_LIBS=OFF", "-DLLAMA_OPENSSL=OFF", *QUICK, *off)
    run("cmake", "--install", folder, "--prefix", WORK / "older-prefix")
    return WORK / "older-prefix"


def test_the_older_tree_builds_static_with_plain_cmake_and_its_own_package_links(older_static_install, tiny_model):
    (WORK / "user").mkdir(exist_ok=True)
    (WORK / "user" / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 3.21)
project(user C CXX)
find_package(llama REQUIRED)
add_executable(batching "{ROOT}/examples/batching.c")
target_link_libraries(batching PRIVATE llama)
set_target_properties(batching PROPERTIES LINKER_LANGUAGE CXX) # as for any static libllama
""")
    folder = build(WORK / "user", "user-build", f"-DCMAKE_PREFIX_PATH={older_static_install}")
    assert "paged attention in 3 of 3 layers" in run(folder / "batching", tiny_model(), "hello").stderr


def test_the_op_alone_builds_and_installs_on_the_older_trees_ggml(older_static_install):
    alone = ["-DGGML_PAGED_LLAMA=OFF", "-DBUILD_SHARED_LIBS=OFF", f"-DCMAKE_PREFIX_PATH={older_static_install}"]
    run("cmake", "--install", build(ROOT, "alone", *QUICK, *alone), "--prefix", WORK / "alone-prefix")
    folder = build(ROOT / "examples", "examples", f"-DCMAKE_PREFIX_PATH={WORK / 'alone-prefix'};{older_static_install}")
    assert run(folder / "attention").stdout == ATTENTION_EXAMPLE_OUTPUT


def test_the_older_tree_passes_verify(older_tree, smollm, tiny_model):
    python = python_with(
        ROOT, "older-ours", f"cmake.define.LLAMA_CPP_DIR={older_tree}", "cmake.define.GGML_PAGED_TOOLS=OFF"
    )
    for arguments in (
        [tiny_model("gemma2")],
        [tiny_model("refact")],
        [tiny_model(), "--exact", "--sequences", 8],
        [smollm, "--sequences", 8, "-n", 24],
    ):
        assert run(python, "-m", "ggml_paged", "verify", "-m", *arguments).stdout.endswith("PASSED\n")
    # The wheel's own copy of the sources must match the copy in the tree.
    checked = run(python, "-m", "ggml_paged", "patch", older_tree, "--check").stdout
    assert ("up to date" in checked, "pass the compiler's syntax check" in checked) == (True, True)


@pytest.mark.parametrize("release", ["0.3.33", PINNED])
def test_with_the_option_off_no_hooked_file_needs_anything_of_ours(release):
    tree, folder = patched_tree(release), WORK / release / "off"
    options = ["-DGGML_PAGED=OFF", *SERVER_ALONE, "-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON"]
    run("cmake", "-S", tree, "-B", folder, "-G", "Ninja", *options)
    generate_headers(folder)
    files = compilations(tree, folder)
    assert {"tools/server/server-context.cpp", "src/llama-graph.cpp"} < {one.name for one in files}
    for one in files:
        run("sh", "-c", f"{one.command} -O0", cwd=one.directory)
    assert "ggml_paged" not in run("nm", "--undefined-only", *folder.rglob("*.o")).stdout


@pytest.fixture(scope="module")
def python():
    """The interpreter of an environment that has a patched llama-cpp-python."""
    source = patched_tree(PINNED).parents[1]
    return python_with(source, "pinned-python", env={"CMAKE_ARGS": "-DLLAVA_BUILD=OFF -DLLAMA_OPENSSL=OFF"})


@pytest.mark.parametrize("imports", ["llama_cpp, ggml_paged", "ggml_paged, llama_cpp"])
def test_llama_cpp_python_and_our_wheel_share_a_process(python, smollm, imports):
    run(python, "-m", "pip", "install", "--force-reinstall", *(ROOT / "dist").glob("*.whl"))
    code = f"""
import {imports}
theirs, ours = llama_cpp.Llama("{smollm}", verbose=False), ggml_paged.Engine("{smollm}", 256)
prompt = "The capital of France is"
print(theirs(prompt, max_tokens=2, temperature=0)["choices"][0]["text"], ours.generate(prompt, 2)[0].text)
assert ours.stats().op_runs > 0
"""
    assert run(python, "-c", code).stdout.split() == ["Paris.", "Paris."]


def test_llama_cpp_python_gives_equivalent_greedy_text(python, smollm, tmp_path):
    def greedy(name, *arguments, env=None):
        run(python, HERE / "greedy.py", smollm, tmp_path / name, *arguments, env=env)
        return np.load(tmp_path / f"{name}.npz")

    stock = greedy("stock", 0)
    flash = greedy("flash", 1, tmp_path / "stock.npz")
    paged = greedy("paged", 0, tmp_path / "stock.npz", env={"LLAMA_KV_PAGED": "1"})
    assert stock["op_runs"] == 0 < paged["op_runs"]
    between_stocks, ours = (np.abs(other["logits"] - stock["logits"]).max() for other in (flash, paged))
    tolerance = max(2 * between_stocks, 1e-4)
    same = paged["tokens"] == stock["tokens"]
    print(f"stock's modes differ by {between_stocks:.3g}, ours by {ours:.3g}; {same.sum()} of {same.size} tokens agree")
    assert ours <= tolerance
    for prompt in np.flatnonzero(~same.all(axis=1)):
        second, first = np.sort(stock["logits"][prompt, same[prompt].argmin()])[-2:]
        assert first - second <= tolerance
