"""Rehearses `make cuda-check` on the emulator."""

import re
import sys

import gpus
from support import ROOT, run

pytestmark = gpus.emulator_only


def check(folder, *arguments, env=None):
    env = {"PYTHONPATH": str(ROOT / "tools")} | (env or {})
    return run(sys.executable, "-m", "cuda_check", "--build-dir", folder, *arguments, env=env, check=False)


def test_stages_that_run_apart_make_one_report(tmp_path):
    for stages in (["attention", "equivalence"], ["batch", "long", "shared"]):
        done = check(tmp_path, "--emulator", *stages)
        assert done.returncode == 0, done.stdout[-3000:]
    report = (tmp_path / "rehearsal" / "report.md").read_text()
    assert "No GPU ran" in report
    assert re.findall(r"\| ([\w-]+) \| passed", report) == ["attention", "equivalence", "batch", "long", "shared"]
    assert "| kernels | not run |" in report
    assert "| shared | f16 | cuda-tensor |" in report
    assert "A shared prefix, in times unshared" in report


def test_a_stage_that_fails_says_so_and_the_next_still_runs(tmp_path):
    assert check(tmp_path, "--emulator", "equivalence", "long", env={"EMULATOR_UNHOOKED": "1"}).returncode == 1
    report = (tmp_path / "rehearsal" / "report.md").read_text()
    assert re.findall(r"\| (\w+) \| FAILED", report) == ["equivalence", "long"]
    assert "no layer ran a CUDA kernel" in report


def test_a_stage_before_the_build_names_what_is_missing(tmp_path):
    assert check(tmp_path, "kernels").returncode == 1
    assert "Has the stage `build` run" in (tmp_path / "check" / "report.md").read_text()
