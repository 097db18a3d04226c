"""Compiles the kernels and the patched ggml-cuda with nvcc. Neither test needs a GPU."""

import re
import shutil

import pytest

from support import BUILD, ROOT, run

pytestmark = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

ARCHITECTURES = ["75", "80", "89", "90"]


def test_the_kernels_compile_for_each_architecture_and_nothing_spills(tmp_path):
    architectures = ";".join(f"{number}-real" for number in ARCHITECTURES)
    flags = "-DCMAKE_CUDA_FLAGS=--resource-usage --Werror=all-warnings"
    run(
        "cmake",
        "-S",
        ROOT / "cuda",
        "-B",
        tmp_path,
        "-DCMAKE_BUILD_TYPE=Release",
        f"-DCMAKE_CUDA_ARCHITECTURES={architectures}",
        flags,
    )
    done = run("cmake", "--build", tmp_path)
    report = (
        r"function '(\w+)' for 'sm_(\w+)'\n.*\n *(\d+) bytes stack frame, (\d+) bytes spill stores.*\n.*Used (\d+) reg"
    )
    functions = re.findall(report, done.stdout + done.stderr)
    assert sorted(architecture for _, architecture, *_ in functions) == sorted(["75", "80", "89", "90a"] * 7)
    for name, architecture, stack, spills, registers in functions:
        assert (stack, spills) == ("0", "0"), f"{name} for sm_{architecture}"
        if "tensor" in name:  # The tensor-core kernel is empty for sm_75, and only for sm_75.
            assert (int(registers) > 100) == (architecture != "75")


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
