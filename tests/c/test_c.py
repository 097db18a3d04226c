"""Runs each test of the C and C++ test programs, and runs the targets in tests/fuzz on seeded noise."""

import pytest

from support import BUILD, names_of_c_tests, run

NAMES = ("api", "pool", "budget", "drafts", "layout", "threads", "llama")
PROGRAMS = {name: BUILD / "bin" / f"ggml-paged-test-{name}" for name in NAMES}


@pytest.mark.parametrize(
    ("program", "name"), [(program, name) for program, path in PROGRAMS.items() for name in names_of_c_tests(path)]
)
def test_c(program, name, tiny_model, tmp_path):
    done = run(PROGRAMS[program], name, env={"TINY_MODEL": str(tiny_model()), "TMPDIR": str(tmp_path)}, check=False)
    assert done.returncode == 0, done.stderr[-2000:]


@pytest.mark.parametrize("target", ["calls", "store"])
def test_a_fuzz_target_finds_nothing(target):
    assert run(BUILD / "bin" / f"ggml-paged-fuzz-{target}", 2000).stdout == "2000 inputs\n"
