"""Runs each test of test_cuda.cpp."""

import pytest

import gpus
from support import BUILD, names_of_c_tests, run

PROGRAM = BUILD / "bin" / "ggml-paged-test-cuda"


@pytest.mark.parametrize("name", names_of_c_tests(PROGRAM))
def test_c(name):
    if gpus.REAL and "large_gpu" in name:
        pytest.skip("needs the emulated GPU of 132 SMs")
    run(PROGRAM, name, env={} if gpus.REAL else gpus.on_emulator(f"{gpus.LARGE}"))
