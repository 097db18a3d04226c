"""Check that the paged path gives the non-paged path's results. Exits with 1 if it does not."""

import argparse
import dataclasses
import json
from pathlib import Path

from .. import resolve_model
from .._engine.verify import EXACT_RUNS, REUSE_RUNS, Report, verify
from .._verify_server import verify_server
from . import options
from .terminal import console, printable, table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument("--sequences", type=options.positive, default=32, metavar="N", help="default: 32")
    options.add_tokens(parser, 64)
    options.add_threads(parser)
    parser.add_argument("-ngl", "--gpu-layers", type=int, metavar="N", help="default: all, if there is a GPU")
    parser.add_argument(
        "--exact",
        action="store_true",
        help="use exact mode, and require that every run gives the same bits as each sequence run alone",
    )
    parser.add_argument(
        "--server", type=Path, metavar="PATH", help="check this llama-server, built from a patched tree"
    )
    options.add_json(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    model = resolve_model(args.model)
    settings = (model, args.sequences, args.max_tokens, args.threads, args.gpu_layers, args.exact)
    report = verify(*settings) if args.server is None else verify_server(args.server, *settings)
    if args.json:
        print(json.dumps(dataclasses.asdict(report)))
    elif isinstance(report, Report):
        _show(report)
    else:
        print(report)
    return 0 if report.passed else 1


def _show(report: Report) -> None:
    out = console()
    out.print(f"{printable(report.model)}\n{report.runs[0].description}")
    out.print(
        f"{report.sequences} sequences, {report.new_tokens} new tokens each. Stock's own modes differ by up to "
        f"{report.stock_difference:.3g} in a logit, so ours may by {report.tolerance:.3g}."
    )
    columns = ["Run", "Tokens", "Preemptions", "Op runs", "Largest difference", "Same top token", "Same text"]
    figures = table(*columns, *(["Same bits"] if report.exact else []))
    for run in report.runs:
        same_bits = f"{run.positions - (run.unequal_positions or 0):,} of {run.positions:,}"
        figures.add_row(
            run.name,
            f"{run.kv_tokens:,}",
            f"{run.preemptions:,}",
            f"{run.op_runs:,}",
            f"{run.largest_difference:.3g}",
            f"{run.positions - len(run.flipped):,} of {run.positions:,}",
            ""
            if run.name in (*EXACT_RUNS, *REUSE_RUNS)
            else f"{report.sequences - len(run.diverged)} of {report.sequences}",
            *([same_bits] if report.exact else []),
        )
    out.print(figures)

    differences = table("Run", "Sequence", "Position", "Stock's token", "Ours", "Stock's margin")
    for run in report.runs:
        for kind, found in {"free-running": run.diverged, "teacher-forced": run.flipped}.items():
            for difference in found:
                *numbers, margin = dataclasses.astuple(difference)
                differences.add_row(f"{run.name}, {kind}", *map(str, numbers), f"{margin:.3g}")
    if differences.rows:
        out.print("Every token that differs:", differences)

    for run in report.runs:
        for failure in run.failures:
            out.print(f"{run.name}: {failure}")
    out.print("PASSED" if report.passed else "FAILED", style="bold green" if report.passed else "bold red")
