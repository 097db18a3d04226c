"""Runs each test of test_policy.cpp, with an index of blocks and with one of whole sequences."""

import pytest

from support import BUILD, names_of_c_tests, run

PROGRAM = BUILD / "bin" / "ggml-paged-test-server"


@pytest.mark.parametrize("sharing", [{}, {"WHY_OPAQUE": "the test asks"}], ids=["blocks", "whole sequences"])
@pytest.mark.parametrize("name", names_of_c_tests(PROGRAM))
def test_the_policy_on_fake_slots(name, sharing, tiny_model):
    done = run(PROGRAM, name, env={"TINY_MODEL": str(tiny_model())} | sharing, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
