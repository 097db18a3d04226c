"""Compiles the kernels and the patched ggml-cuda with nvcc. Neither test needs a GPU."""

import re
import shutil
import sys

import pytest

from support import BUILD, ROOT, run

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")


def configure(folder, *options, source=ROOT / "cuda"):
    """Returns the architectures for which the kernels would be compiled, with PTX or without."""
    run("cmake", "-S", source, "-B", folder, "-G", "Ninja", "-DCMAKE_BUILD_TYPE=Release", *options)
    return set(re.findall(r"arch=compute_(\w+)", (folder / "build.ninja").read_text()))


def assert_nothing_spills(folder, architectures):
    real = ";".join(f"{number}-real" for number in architectures)
    flags = "--resource-usage --Werror=all-warnings -Wno-deprecated-gpu-targets"
    compiled = configure(folder, f"-DCMAKE_CUDA_ARCHITECTURES={real}", f"-DCMAKE_CUDA_FLAGS={flags}")
    done = run("cmake", "--build", folder)
    report = (
        r"function '(\w+)' for 'sm_(\w+)'\n.*\n *(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) reg"
    )
    functions = re.findall(report, done.stdout + done.stderr)
    assert sorted(architecture for _, architecture, *_ in functions) == sorted([*compiled] * 7)
    assert [
        (name, architecture) for name, architecture, stack, spills, _ in functions if (stack, spills) != ("0", "0")
    ] == []
    for name, architecture, *_, registers in functions:
        if "tensor" in name:  # The tensor-core kernel is empty before sm_80, and only then.
            assert (int(registers) > 100) == (int(architecture.rstrip("a")) >= 80)
    assert not re.search(r" U cu[A-Z]", run("nm", *folder.rglob("runtime.cu.o")).stdout), "this would need libcuda"


def test_the_kernels_compile_for_each_kind_of_tile_and_nothing_spills(tmp_path):
    assert_nothing_spills(tmp_path, ["75", "86", "90"])


@pytest.mark.slow
def test_the_kernels_compile_for_each_default_architecture_and_nothing_spills(tmp_path):
    defaults = configure(tmp_path / "defaults")
    print("Architectures:", *sorted(defaults))
    assert_nothing_spills(tmp_path / "each", defaults)


def test_the_default_architectures_are_those_of_ggml_cuda(tmp_path):
    """CMake runs the lines of ggml-cuda that choose its defaults for this toolkit."""
    theirs = (BUILD / "llama.cpp/ggml/src/ggml-cuda/CMakeLists.txt").read_text()
    choice = theirs[theirs.index("if (NOT DEFINED CMAKE_CUDA_ARCH") : theirs.index("enable_language(CUDA)")]
    (script := tmp_path / "choice.cmake").write_text(f'{choice}\nmessage("${{CMAKE_CUDA_ARCHITECTURES}}")')
    release = re.search(r"release ([\d.]+)", run("nvcc", "--version").stdout)[1]
    expected = re.findall(r"(\w+)-", run("cmake", f"-DCUDAToolkit_VERSION={release}", "-P", script).stderr)
    assert configure(tmp_path / "ours") == {*expected, "90a"}


def test_beside_ggml_cuda_the_kernels_take_its_architectures(tmp_path):
    (tmp_path / "CMakeLists.txt").write_text(f"""
cmake_minimum_required(VERSION 3.21)
project(tree CXX)
add_library(ggml-cuda INTERFACE)
set_property(TARGET ggml-cuda PROPERTY CUDA_ARCHITECTURES 80-virtual 89-real)
add_subdirectory("{ROOT}/cuda" ours)
""")
    assert configure(tmp_path / "build", source=tmp_path) == {"80", "89"}


def test_the_hooked_ggml_cuda_compiles(tmp_path):
    headers = "#include <cublas_v2.h>\n#include <nvml.h>\n"
    (tmp_path / "probe.cu").write_text(headers)
    if run("nvcc", "-E", tmp_path / "probe.cu", check=False).returncode != 0:
        pytest.skip("needs the headers of cuBLAS and NVML, as .ci/run installs them")
    ggml = BUILD / "llama.cpp" / "ggml"
    includes = [f"-I{folder}" for folder in (ggml / "include", ggml / "src", ROOT / "cuda" / "hooks")]
    defines = ["-DGGML_CUDA_NO_VMM", "-DGGML_CUDA_USE_GRAPHS"]
    source = ggml / "src" / "ggml-cuda" / "ggml-cuda.cu"
    run(
        "nvcc",
        "-std=c++17",
        "-arch=sm_90",
        "--extended-lambda",
        *includes,
        *defines,
        "-c",
        source,
        "-o",
        tmp_path / "o",
    )
    symbols = run("nm", "--demangle", tmp_path / "o").stdout
    assert "ggml_paged::hooks::is_cuda_attention" in symbols
    assert "ggml_paged::hooks::launch_cuda_attention" in symbols
    assert not re.search(r" U .*ggml_paged", symbols)


@pytest.mark.parametrize(("release", "newest"), [("11.7", "86"), ("11.8", "90"), ("12.0", "90a")])
def test_an_older_toolkit_is_asked_for_no_architecture_that_it_lacks(tmp_path, release, newest):
    """The toolkit here only claims that version. The compiler's own check would refuse its oldest architectures."""
    (tmp_path / "FindCUDAToolkit.cmake").write_text(f"""
enable_language(CUDA)
unset(CMAKE_CUDA_ARCHITECTURES CACHE)
include(${{CMAKE_ROOT}}/Modules/FindCUDAToolkit.cmake)
set(CUDAToolkit_VERSION {release})
""")
    assert max(configure(tmp_path / "build", f"-DCMAKE_MODULE_PATH={tmp_path}")) == newest


def test_the_launches_need_nothing_that_cuda_11_3_lacks(tmp_path):
    (tmp_path / "old.cu").write_text("""
#include <cuda.h>
#include <cuda_runtime.h>
#undef CUDART_VERSION
#define CUDART_VERSION 11030
#include "cuda/device.h"
""")
    ours = run("nvcc", "-E", f"-I{ROOT}", tmp_path / "old.cu").stdout.rpartition("namespace ggml_paged::gpu")[2]
    assert re.findall(r"cudaLaunch\w+|L2::128B", ours) == ["cudaLaunchKernel"]


def test_the_fragments_panels_and_descriptors_are_those_of_cute(tmp_path):
    run(
        sys.executable,
        "-m",
        "pip",
        "install",
        "--no-deps",
        "--no-compile",
        "--target",
        tmp_path,
        "nvidia-cutlass==4.2.0.0",
    )
    emulator = ROOT / "tests/cuda/emulator"
    folders = [emulator, ROOT, tmp_path / "cutlass_library/source/include", BUILD / "llama.cpp/ggml/include"]
    (tmp_path / "tiling.cpp").write_text("""
#include "cuda/kernels/tiling.h"
using namespace ggml_paged::gpu::tensor;
int our_chunk_at(int key, int chunk) { return Tiling<128, TaskKind::prefill_wgmma>::chunk_at(64, key, chunk); }
""")
    sources = [ROOT / "tests/cuda/cute_layouts.cu", emulator / "warp.cpp", tmp_path / "tiling.cpp"]
    linking = [f"-L{BUILD}/bin", f"-Xlinker=-rpath={BUILD}/bin", "-lggml-base", "-o", tmp_path / "compare"]
    run("nvcc", "-std=c++17", "-x", "c++", *(f"-I{folder}" for folder in folders), *sources, *linking)

    def results(**variables):
        return dict(
            re.findall(r"^(.*): (agrees|differs)$", run(tmp_path / "compare", env=variables).stdout, re.MULTILINE)
        )

    assert list(results().values()) == ["agrees"] * 9, results()
    assert results(EMULATOR_WRONG_LAYOUT="1")["mma"] == "differs"
