"""Runs each test of the programs in c/."""

import pytest

from support import BUILD, run

PROGRAMS = {name: BUILD / "bin" / f"ggml-paged-test-{name}" for name in ("api", "pool", "layout", "llama")}


@pytest.mark.parametrize(
    ("program", "name"), [(program, name) for program, path in PROGRAMS.items() for name in run(path).stdout.split()]
)
def test_c(program, name, tiny_model):
    done = run(PROGRAMS[program], name, env={"TINY_MODEL": str(tiny_model())}, check=False)
    assert done.returncode == 0, done.stderr[-2000:]
