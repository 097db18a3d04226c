"""Runs the stages that are named, or else all of them, and brings the report up to date after each.

This process needs only the standard library. Anything else runs in the environment that the `build` stage makes.
"""

import argparse
import dataclasses
import math
import shlex
import sys
import time
from pathlib import Path

from .report import Outcome, Report
from .stages import STAGES
from .workspace import ROOT, OutOfTimeError, StageError, Workspace

OUT_OF_TIME = "out of time"
STAGE_MINUTES = 3


def _arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="make cuda-check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=" ".join(STAGES))
    parser.add_argument("--emulator", action="store_true", help="rehearse on the CUDA emulator, with tiny inputs")
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build-cuda")
    parser.add_argument(
        "--llama-cpp", default="", help="a source tree; default: the tree in cuda-kit, or else download llama.cpp"
    )
    parser.add_argument("--cmake-args", type=shlex.split, default=[])
    parser.add_argument("--minutes", type=float, help="stop after this long; the next run with it goes on from there")
    parser.add_argument(
        "--stage-minutes",
        type=float,
        default=STAGE_MINUTES,
        help=f"a stage other than a build fails after this long (default: {STAGE_MINUTES})",
    )
    parser.add_argument("--copy-to", type=Path, help="a folder that gets a copy of the report after each stage")
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}: the stages are {' '.join(STAGES)}")
    for option, minutes in {"--minutes": args.minutes, "--stage-minutes": args.stage_minutes}.items():
        if minutes is not None and not 0 < minutes <= 10_000:
            parser.error(f"{option} is {minutes} but must be above 0, and at most 10,000")
    return args


def _is_settled(name: str, report: Report) -> bool:
    """True if the stage need not run again. A failed build does run again, because the later stages need it."""
    status = report.status_of(name)
    return status == "passed" or (status == "FAILED" and not name.startswith("build"))


def main() -> int:
    args = _arguments()
    deadline = time.monotonic() + 60 * (args.minutes or math.inf)
    space = Workspace(args.build_dir.resolve(), args.emulator, args.llama_cpp, args.cmake_args, deadline)
    report = Report(space.results, list(STAGES), args.emulator, args.copy_to)
    failed = []
    for name in args.stages or [name for name in STAGES if not (args.minutes and _is_settled(name, report))]:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        limit = math.inf if name.startswith("build") else start + 60 * args.stage_minutes
        try:
            status, text = "passed", STAGES[name](dataclasses.replace(space, deadline=min(deadline, limit)))
        except OutOfTimeError as error:
            status, text = OUT_OF_TIME, str(error)
            if limit < deadline:
                status, text = (
                    "FAILED",
                    f"It took over the {args.stage_minutes:g} minutes of --stage-minutes.\n\n{text}",
                )
                failed.append(name)
        except StageError as error:
            status, text = "FAILED", str(error)
            failed.append(name)
        report.add(name, Outcome(status, time.monotonic() - start, text))
        if status == OUT_OF_TIME:
            print(f"Out of time in {name}: run the same command again. The report is {report.path}")
            return 1 if failed else 3
        if status != "passed" and name.startswith("build"):
            break
    print(f"{'Failed: ' + ' '.join(failed) if failed else 'Passed'}. The report is {report.path}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
