"""The libggml-cpu of a build for every processor, over stand-ins for its variants. tests/release has real ones."""

import platform
import sys

import pytest

from support import BUILD, ROOT, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="the build for every processor is for x86-64")

SCORES = {"old": 1, "best": 7, "middle": 3, "too-new": 0}
VARIANT = """
int ggml_init(void);
int ggml_backend_score(void) { return SCORE; }
int ggml_cpu_has_avx2(void) { return 10 * SCORE + ggml_init(); }
double ggml_graph_plan(long a, long b, long c, long d, long e, long f, long g, double h) { return a + f * g + h; }
"""
PROJECT = f"""
cmake_minimum_required(VERSION 3.21)
project(variants C CXX)
add_library(ggml-base SHARED base.c)
target_include_directories(ggml-base PUBLIC {BUILD}/llama.cpp/ggml/include)
set(names {" ".join(SCORES)})
set(scores {" ".join(map(str, SCORES.values()))})
foreach(name score IN ZIP_LISTS names scores)
    add_library(${{name}} MODULE variant.c)
    target_compile_definitions(${{name}} PRIVATE SCORE=${{score}})
    target_link_libraries(${{name}} ggml-base)
endforeach()
add_library(other SHARED other.c)
include({ROOT}/cmake/cpu-variants.cmake)
ggml_paged_add_cpu_chooser(ggml-cpu {BUILD}/llama.cpp/ggml/include/ggml-cpu.h ${{names}})
"""


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    folder = tmp_path_factory.mktemp("variants")
    (folder / "CMakeLists.txt").write_text(PROJECT)
    (folder / "variant.c").write_text(VARIANT)
    (folder / "base.c").write_text("int ggml_init(void) { return 1; }")
    (folder / "other.c").write_text("int ggml_init(void) { return 2; }")
    run("cmake", "-S", folder, "-B", folder, "-G", "Ninja")
    run("cmake", "--build", folder)
    return folder


def python(code):
    return run(sys.executable, "-c", f"import ctypes, os; {code}")


def test_calls_reach_the_best_variant_with_all_their_arguments(built):
    done = python(
        f"cpu = ctypes.CDLL('{built}/libggml-cpu.so'); cpu.ggml_graph_plan.restype = ctypes.c_double; "
        "print(cpu.ggml_cpu_has_avx2(), cpu.ggml_graph_plan(*map(ctypes.c_long, range(1, 8)), ctypes.c_double(0.5)))"
    )
    assert done.stdout == "71 43.5\n"


def test_every_function_of_the_header_is_there(built):
    exported = run("nm", "--dynamic", "--defined-only", built / "libggml-cpu.so").stdout.count(" T ggml_")
    assert exported == (BUILD / "llama.cpp/ggml/include/ggml-cpu.h").read_text().count("GGML_BACKEND_API") > 40


def test_the_variant_calls_our_ggml_though_another_is_global(built):
    done = python(
        f"ctypes.CDLL('{built}/libother.so', os.RTLD_GLOBAL); "
        f"print(ctypes.CDLL('{built}/libggml-cpu.so', os.RTLD_DEEPBIND).ggml_cpu_has_avx2())"
    )
    assert done.stdout == "71\n"


def test_missing_variants_are_named_and_abort_nothing(built, tmp_path):
    run("cp", built / "libggml-cpu.so", tmp_path)
    done = python(f"print(ctypes.CDLL('{tmp_path}/libggml-cpu.so').ggml_backend_cpu_reg())")
    assert (done.stdout, "libbest.so" in done.stderr) == ("0\n", True)
