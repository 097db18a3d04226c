"""Runs each test of c/test_cuda.cpp."""

import pytest

import cards
from support import BUILD, names_of_c_tests, run

PROGRAM = BUILD / "bin" / "ggml-paged-test-cuda"


@pytest.mark.parametrize("name", names_of_c_tests(PROGRAM))
def test_c(name):
    if cards.REAL and "large_card" in name:
        pytest.skip("it counts on the twin's 132 multiprocessors")
    run(PROGRAM, name, env={} if cards.REAL else cards.on_twin(f"{cards.LARGE}"))
