"""Runs kernels_alone.cpp for instruction sets that this CPU lacks: NEON under QEMU, and AVX-512 through SIMDe."""

import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import ggml_paged
from support import BUILD, ROOT, run, simde_flags

INCLUDES = [f"-I{ROOT}", f"-I{BUILD}/llama.cpp/ggml/include"]
PER_ISA_SOURCES = ["cpp/attention/cpu/kernel.cpp", "cpp/matmul/float_kernel.cpp"]
SOURCES = [
    "tests/attention/kernels_alone.cpp",
    *(f"cpp/attention/{name}.cpp" for name in ("reference", "segments", "sequences")),
    *(f"cpp/attention/cpu/{name}.cpp" for name in ("kernels", "layout", "runner", "state")),
    "cpp/common/error.cpp",
    "cpp/matmul/float_matmul.cpp",
    "cpp/simd/isa.cpp",
]


def build(folder, compiler, kernels, flags):
    """`kernels` maps each instruction set to its own compiler flags."""
    common = [compiler, "-std=c++17", "-pthread", *INCLUDES, *flags]
    units = []
    for isa, isa_flags in kernels.items():
        names = [f"-DGGML_PAGED_ISA={isa}", f'-DGGML_PAGED_SIMD_HEADER="cpp/simd/{isa}.h"']
        units += [[ROOT / source, *names, "-ffp-contract=off", *isa_flags] for source in PER_ISA_SOURCES]
    units += [[ROOT / source, f'-DGGML_PAGED_FLOAT_ISAS=",{",".join(kernels)},"'] for source in SOURCES]
    objects = [folder / f"{i}.o" for i in range(len(units))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda unit, target: run(*common, "-c", *unit, "-o", target), units, objects))
    run(*common, *objects, "-o", folder / "program")
    return folder / "program"


def assert_each_test_passes(command, kernels):
    names = run(*command).stdout.split()
    assert names
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        ran = dict(zip(names, pool.map(lambda name: set(run(*command, name).stdout.split()), names), strict=True))
    assert ran == {name: set(kernels) for name in names}


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the other tests run NEON itself")
def test_neon_matches_the_reference_under_emulation(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    kernels = {"neon": [], "portable": []}
    program = build(tmp_path, "aarch64-linux-gnu-g++", kernels, ["-O2", "-static"])
    assert_each_test_passes(["qemu-aarch64", program], kernels)


@pytest.mark.skipif("avx512" in ggml_paged.kernels(), reason="the other tests run AVX-512 itself")
def test_avx512_matches_the_reference_through_simde(tmp_path):
    kernels = {"avx512": [*simde_flags(), "-O0"], "portable": ["-O0"]}
    assert_each_test_passes([build(tmp_path, "c++", kernels, ["-O1"])], kernels)


def test_the_portable_kernel_in_standard_cpp_matches_the_reference(tmp_path):
    """MSVC gets this form."""
    kernels = {"portable": ["-O1"]}
    assert_each_test_passes([build(tmp_path, "c++", kernels, ["-O1", "-DGGML_PAGED_GNU=0"])], kernels)


@pytest.mark.parametrize("isa", ["avx2", "avx512"])
def test_the_x86_kernels_compile_where_vectors_have_no_operators(isa):
    """SIMDE_NO_VECTOR makes the vectors unions, as MSVC's are."""
    flags = [*INCLUDES, *simde_flags(), "-DSIMDE_NO_VECTOR"]
    flags += ["-DGGML_PAGED_GNU=0", f"-DGGML_PAGED_ISA={isa}", f'-DGGML_PAGED_SIMD_HEADER="cpp/simd/int8/{isa}.h"']
    sources = [ROOT / source for source in (*PER_ISA_SOURCES, "cpp/matmul/cpu/kernel.cpp", "cpp/fused/kernel.cpp")]
    run("c++", "-std=c++17", "-fsyntax-only", *flags, *sources)
