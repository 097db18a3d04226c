"""Runs the C++ tests of the matmul and the fused ops on every instruction set: natively, or else through SIMDe."""

import pytest

from support import BUILD, CPU_FLAGS, ROOT, names_of_c_tests, run, simde_flags

TESTS = {"cpp/matmul/cpu/kernel.cpp": ["matmul", "fusion"], "cpp/fused/kernel.cpp": ["fused"]}
NEEDED_FLAGS = {
    "avx512-vnni": {"avx512bw", "avx512_vnni"},
    "avx512": {"avx512bw"},
    "avx-vnni": {"avx_vnni"},
    "avx2": {"avx2", "fma", "f16c"},
}
NATIVE = [isa for isa, flags in NEEDED_FLAGS.items() if flags <= CPU_FLAGS]


def program(name):
    return BUILD / "bin" / f"ggml-paged-test-{name}"


@pytest.mark.parametrize(
    ("kind", "name"),
    [(kind, name) for kinds in TESTS.values() for kind in kinds for name in names_of_c_tests(program(kind))],
)
def test_natively(kind, name):
    assert run(program(kind), name).stdout.split() == NATIVE


@pytest.mark.parametrize("name", names_of_c_tests(program("tasks")))
def test_the_division_of_work(name):
    run(program("tasks"), name)


@pytest.mark.parametrize("source", TESTS)
@pytest.mark.parametrize("isa", [isa for isa in NEEDED_FLAGS if isa not in NATIVE])
def test_through_simde(isa, source, tmp_path):
    namespace = isa.replace("-", "_")
    common = ["c++", "-std=c++17", "-O0", f"-I{ROOT}", f"-I{BUILD}/llama.cpp/ggml/include"]
    names = [f"-DGGML_PAGED_ISA={namespace}", f'-DGGML_PAGED_SIMD_HEADER="cpp/simd/int8/{namespace}.h"']
    kernel = [*simde_flags(), *names, "-ffp-contract=off", ROOT / source]
    run(*common, *kernel, "-c", "-o", tmp_path / "kernel.o")
    libraries = [BUILD / "bin" / f"lib{name}.so" for name in ("ggml-paged", "ggml", "ggml-base")]
    for kind in TESTS[source]:
        test = [f"-DEMULATED_ISA={namespace}", ROOT / f"tests/matmul/test_{kind}.cpp"]
        run(*common, *test, tmp_path / "kernel.o", *libraries, f"-Wl,-rpath,{BUILD}/bin", "-o", tmp_path / "program")
        for name in names_of_c_tests(tmp_path / "program"):
            assert run(tmp_path / "program", name).stdout.split() == [isa]
