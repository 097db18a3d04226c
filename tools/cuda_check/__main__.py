"""Runs the stages that are named, or else all of them, and brings the report up to date after each.

This process needs only the standard library. Anything else runs in the environment that the `build` stage makes.
"""

import argparse
import shlex
import sys
import time
from pathlib import Path

from .report import Outcome, Report
from .stages import STAGES
from .workspace import ROOT, StageError, Workspace


def main() -> int:
    parser = argparse.ArgumentParser(prog="make cuda-check", description=__doc__)
    parser.add_argument("stages", nargs="*", metavar="STAGE", help=" ".join(STAGES))
    parser.add_argument("--emulator", action="store_true", help="rehearse on the CUDA emulator, with tiny inputs")
    parser.add_argument("--twin", action="store_true", dest="emulator", help=argparse.SUPPRESS)  # the released name
    parser.add_argument("--build-dir", type=Path, default=ROOT / "build-cuda")
    parser.add_argument(
        "--llama-cpp", default="", help="a source tree; default: the tree in cuda-kit, or else download llama.cpp"
    )
    parser.add_argument("--cmake-args", type=shlex.split, default=[])
    args = parser.parse_args()
    if unknown := [name for name in args.stages if name not in STAGES]:
        parser.error(f"there is no stage {unknown[0]}: the stages are {' '.join(STAGES)}")

    space = Workspace(args.build_dir.resolve(), args.emulator, args.llama_cpp, args.cmake_args)
    report = Report(space.results, list(STAGES), args.emulator)
    failed = []
    for name in args.stages or STAGES:
        print(f"== {name}", flush=True)
        start = time.monotonic()
        try:
            status, text = "passed", STAGES[name](space)
        except StageError as error:
            status, text = "FAILED", str(error)
            failed.append(name)
        report.add(name, Outcome(status, time.monotonic() - start, text))
        if status != "passed" and name.startswith("build"):
            break
    print(f"{'Failed: ' + ' '.join(failed) if failed else 'Passed'}. The report is {report.path}")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
