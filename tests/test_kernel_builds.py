"""The kernels in builds other than the installed one. See c/kernels_alone.cpp."""

import os
import platform
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest

import ggml_paged
from support import ROOT, run

SOURCES = [
    "tests/c/kernels_alone.cpp",
    *(
        f"cpp/attention/{name}.cpp"
        for name in ("cpu_plan", "kernels", "layout", "plan", "reference", "sequences", "state")
    ),
    *(f"cpp/common/{name}.cpp" for name in ("error", "threads")),
]
ISA_FLAGS = {"avx2": ["-mavx2", "-mfma", "-mf16c"], "neon": [], "portable": []}


def build(folder, compiler, isas, flags):
    common = [compiler, "-std=c++17", "-pthread", f"-I{ROOT}", *flags]
    units = [[ROOT / source, *(f"-DGGML_PAGED_HAS_{isa.upper()}" for isa in isas)] for source in SOURCES]
    for isa in isas:
        names = [f"-DGGML_PAGED_ISA={isa}", f'-DGGML_PAGED_SIMD_HEADER="cpp/attention/simd/{isa}.h"']
        units.append([ROOT / "cpp/attention/cpu/kernel.cpp", *names, *ISA_FLAGS[isa]])
    objects = [folder / f"{i}.o" for i in range(len(units))]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(pool.map(lambda unit, target: run(*common, "-c", *unit, "-o", target), units, objects))
    run(*common, *objects, "-o", folder / "program")
    return folder / "program"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="on Arm the other tests run NEON itself")
def test_neon_matches_the_reference_under_emulation(tmp_path):
    if not (shutil.which("aarch64-linux-gnu-g++") and shutil.which("qemu-aarch64")):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    program = build(tmp_path, "aarch64-linux-gnu-g++", ["neon", "portable"], ["-O3", "-static"])
    assert run("qemu-aarch64", program).stdout.split() == ["neon", "portable", "reference"]


def test_the_kernels_are_clean_under_the_address_and_undefined_behaviour_sanitizers(tmp_path):
    flags = ["-O1", "-fsanitize=address,undefined", "-fno-sanitize-recover=all"]
    if run("c++", *flags, "-xc++", "-", "-o", tmp_path / "probe", stdin="int main() {}", check=False).returncode:
        pytest.skip("this compiler has no sanitizers")
    assert run(build(tmp_path, "c++", ggml_paged.kernels()[:-1], flags)).stdout.split() == ggml_paged.kernels()
