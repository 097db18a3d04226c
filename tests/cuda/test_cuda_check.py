"""Rehearses `make cuda-check` on the emulator."""

import re
import sys

import gpus
from support import ROOT, run

MEASURED = (
    "timing",
    "equivalence",
    "attention",
    "batch",
    "server",
    "drafts",
    "window",
    "on-demand",
    "long",
    "shared",
    "offload",
    "cpu",
)

pytestmark = gpus.emulator_only


def check(folder, *arguments, env=None):
    env = {"PYTHONPATH": str(ROOT / "tools")} | (env or {})
    return run(sys.executable, "-m", "cuda_check", "--build-dir", folder, *arguments, env=env, check=False)


def test_stages_that_run_apart_make_one_report(tmp_path):
    for stages in (["attention", "timing", "equivalence"], MEASURED[3:]):
        done = check(tmp_path, "--emulator", *stages)
        assert done.returncode == 0, done.stdout[-3000:]
    report = (tmp_path / "rehearsal" / "report.md").read_text()
    assert "No GPU ran" in report
    assert re.findall(r"\| ([\w-]+) \| passed", report) == list(MEASURED)
    assert "| kernels | not run |" in report
    assert report.count("| drafts | f16 | cuda-tensor |") == 2
    assert "A shared prefix, in times unshared" in report


def test_a_stage_that_fails_says_so_and_the_next_still_runs(tmp_path):
    assert check(tmp_path, "--emulator", "equivalence", "long", env={"EMULATOR_UNHOOKED": "1"}).returncode == 1
    report = (tmp_path / "rehearsal" / "report.md").read_text()
    assert re.findall(r"\| (\w+) \| FAILED", report) == ["equivalence", "long"]
    assert "no layer ran a CUDA kernel" in report


def test_a_stage_that_takes_too_long_fails_and_the_next_still_runs(tmp_path):
    assert check(tmp_path, "--emulator", "--stage-minutes", 0.001, "kernels", "long").returncode == 1
    assert (tmp_path / "rehearsal" / "report.md").read_text().count("minutes of --stage-minutes") == 2


def test_a_stage_before_the_build_names_what_is_missing(tmp_path):
    assert check(tmp_path, "kernels").returncode == 1
    assert "Has the stage `build` run" in (tmp_path / "check" / "report.md").read_text()


def test_a_run_stops_at_its_deadline_with_its_report_saved_and_the_next_goes_on_from_there(tmp_path):
    options = ["--emulator", "--minutes", 0.01, "--copy-to", tmp_path / "saved"]
    first, second = check(tmp_path, *options), check(tmp_path, *options)
    assert (first.returncode, second.returncode) == (3, 3)
    assert [re.findall(r"^== (.*)", done.stdout, re.MULTILINE) for done in (first, second)] == [
        ["build", "timing"],
        ["timing"],
    ]
    statuses = re.findall(
        r"^\| (\w+) \| (passed|out of time) ", (tmp_path / "saved/report.md").read_text(), re.MULTILINE
    )
    assert statuses == [("build", "passed"), ("timing", "out of time")]
