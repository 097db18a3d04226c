"""Runs test_matmul.cpp on every instruction set: natively where this CPU can, and else through SIMDe."""

import pytest

from support import BUILD, CPU_FLAGS, ROOT, names_of_c_tests, run, simde_flags

PROGRAM = BUILD / "bin" / "ggml-paged-test-matmul"
NEEDED_FLAGS = {
    "avx512-vnni": {"avx512bw", "avx512_vnni"},
    "avx512": {"avx512bw"},
    "avx-vnni": {"avx_vnni"},
    "avx2": {"avx2", "fma", "f16c"},
}
NATIVE = [isa for isa, flags in NEEDED_FLAGS.items() if flags <= CPU_FLAGS]


@pytest.mark.parametrize("name", names_of_c_tests(PROGRAM))
def test_natively(name):
    assert run(PROGRAM, name).stdout.split() == NATIVE


@pytest.mark.parametrize("isa", [isa for isa in NEEDED_FLAGS if isa not in NATIVE])
def test_through_simde(isa, tmp_path):
    namespace = isa.replace("-", "_")
    common = ["c++", "-std=c++17", "-O0", f"-I{ROOT}", f"-I{BUILD}/llama.cpp/ggml/include"]
    names = [f"-DGGML_PAGED_ISA={namespace}", f'-DGGML_PAGED_SIMD_HEADER="cpp/simd/int8/{namespace}.h"']
    kernel = [*simde_flags(), *names, "-ffp-contract=off", ROOT / "cpp/matmul/cpu/kernel.cpp"]
    run(*common, *kernel, "-c", "-o", tmp_path / "kernel.o")
    libraries = [BUILD / "bin" / f"lib{name}.so" for name in ("ggml-paged", "ggml", "ggml-base")]
    test = [f"-DEMULATED_ISA={namespace}", ROOT / "tests/matmul/test_matmul.cpp"]
    run(*common, *test, tmp_path / "kernel.o", *libraries, f"-Wl,-rpath,{BUILD}/bin", "-o", tmp_path / "program")
    for name in names_of_c_tests(tmp_path / "program"):
        assert run(tmp_path / "program", name).stdout.split() == [isa]
