"""Runs each test of c/test_cuda.cpp."""

import pytest

import gpus
from support import BUILD, names_of_c_tests, run

PROGRAM = BUILD / "bin" / "ggml-paged-test-cuda"


@pytest.mark.parametrize("name", names_of_c_tests(PROGRAM))
def test_c(name):
    if gpus.REAL and "large_card" in name:
        pytest.skip("it counts on the twin's 132 multiprocessors")
    run(PROGRAM, name, env={} if gpus.REAL else gpus.on_emulator(f"{gpus.LARGE}"))
