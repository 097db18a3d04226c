"""Time the paged path beside stock. Every figure is a ratio within one run."""

import argparse
import json

from .. import resolve_model
from .._bench import ATTENTION_ROWS, DECODE_ROWS, Figures, time_attention, time_decode
from .._bench_schedule import SCHEDULE_ROWS, time_schedule
from .._models import DEFAULT_MODEL
from .._progress import progress
from . import options
from .terminal import console, table


def configure(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, metavar="KIND")
    attention = kinds.add_parser("attention", help="the op beside ggml_flash_attn_ext")
    attention.add_argument("--kv-type", default="f16", metavar="TYPE", help="default: f16")
    attention.set_defaults(run=_attention)
    decode = kinds.add_parser("decode", help="llama-batched-bench beside stock's best mode")
    options.add_model(decode, f"{DEFAULT_MODEL}:Q8_0")
    decode.set_defaults(run=_decode)
    schedule = kinds.add_parser("schedule", help="scheduling and planning as a share of the engine's steps")
    options.add_model(schedule, f"{DEFAULT_MODEL}:Q8_0")
    schedule.set_defaults(run=_schedule)
    for kind, rows, rounds in ((attention, ATTENTION_ROWS, 7), (decode, DECODE_ROWS, 3), (schedule, SCHEDULE_ROWS, 5)):
        kind.add_argument("--rows", nargs="+", choices=rows, default=list(rows), help="default: all")
        kind.add_argument("--rounds", type=options.positive, default=rounds, metavar="N", help=f"default: {rounds}")
        options.add_threads(kind)
        options.add_json(kind)


def _report(results: list[Figures], columns: dict[str, str], as_json: bool, ratio: str = "Times stock") -> int:
    if as_json:
        print(json.dumps(results))
        return 0
    columns |= {ratio: "{ratio:.2f}", "Range": "{lowest_ratio:.2f} to {highest_ratio:.2f}"}
    figures = table(*columns)
    for result in results:
        figures.add_row(*(cell.format(**result) for cell in columns.values()))
    console().print(figures)
    return 0


def _attention(args: argparse.Namespace) -> int:
    results = []
    with progress("Timing", len(args.rows)) as show:
        for name in args.rows:
            results.append(
                time_attention(name, ATTENTION_ROWS[name], args.kv_type, args.rounds, threads=args.threads or 0)
            )
            show(len(results))
    columns = {
        "Row": "{row}",
        "Kernel": "{kernel}",
        "Stock ms": "{stock_ms:.1f}",
        "Paged ms": "{paged_ms:.1f}",
        "GB/s": "{gb_per_second:.1f}",
        "GFLOP/s": "{gflops:.0f}",
    }
    return _report(results, columns, args.json)


def _decode(args: argparse.Namespace) -> int:
    columns = {
        "Row": "{row}",
        "Sequences": "{sequences}",
        "Phase": "{phase}",
        "Best stock mode": "{best_mode}",
        "Stock tokens/s": "{stock:.1f}",
        "Paged tokens/s": "{paged:.1f}",
    }
    model = resolve_model(args.model)
    rows = [time_decode(name, DECODE_ROWS[name], model, args.rounds, args.threads) for name in args.rows]
    return _report([result for row in rows for result in row], columns, args.json)


def _schedule(args: argparse.Namespace) -> int:
    model = resolve_model(args.model)
    columns = {
        "Sequences": "{sequences}",
        "Pool": "{kv_tokens}",
        "Microseconds a step": "{microseconds:.0f}",
        "Share": "{share:.2%}",
    }
    results = [time_schedule(name, model, args.rounds, args.threads) for name in args.rows]
    return _report(results, columns, args.json, "In ten times the pool")
