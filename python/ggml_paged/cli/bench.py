"""Time the paged path beside stock. Every figure is a ratio within one run."""

import argparse
import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .. import Error, resolve_model
from .._models import DEFAULT_MODEL
from .._paths import native_path
from .._progress import progress
from .._stock import STOCK_MODES, room_for
from . import options
from .terminal import console, table

Figures = dict[str, Any]

# Sequences, context, queries of each, heads, KV heads, head size.
ATTENTION_ROWS = {
    "batch": (32, 2048, 1, 32, 8, 128),
    "long": (1, 32768, 1, 32, 8, 128),
    "wide-group": (32, 2048, 1, 32, 4, 128),
    "no-group": (16, 2048, 1, 32, 32, 64),
    "small": (64, 2048, 1, 9, 3, 64),
    "prefill": (1, 4096, 512, 32, 8, 128),
}

# Against quantised keys stock quantises q too, which moves its result by about 1%. A wrong result is near 1.
MOST_DIFFERENCE = 0.1


@dataclass(frozen=True)
class DecodeRow:
    prompt: int
    new: int
    sequences: tuple[int, ...]
    flags: tuple[str, ...] = ()

    def arguments(self) -> list[str]:
        sizes = {
            "-npp": self.prompt,
            "-ntg": self.new,
            "-npl": ",".join(map(str, self.sequences)),
            "-c": room_for(max(self.sequences), self.prompt + self.new),
        }
        return [str(word) for pair in sizes.items() for word in pair] + list(self.flags)


DECODE_ROWS = {
    "short": DecodeRow(32, 64, (1, 2, 16)),
    "long": DecodeRow(6000, 32, (1,)),
    "batch": DecodeRow(1024, 32, (16,)),
    "shared": DecodeRow(2048, 32, (32,), ("-pps",)),
    "q8-kv": DecodeRow(4096, 32, (1,), ("-ctk", "q8_0", "-ctv", "q8_0")),
}


def configure(parser: argparse.ArgumentParser) -> None:
    kinds = parser.add_subparsers(required=True, metavar="KIND")
    attention = kinds.add_parser("attention", help="the op beside ggml_flash_attn_ext")
    attention.add_argument("--kv-type", default="f16", metavar="TYPE", help="default: f16")
    attention.set_defaults(run=_attention)
    decode = kinds.add_parser("decode", help="llama-batched-bench beside stock's best mode")
    options.add_model(decode, f"{DEFAULT_MODEL}:Q8_0")
    decode.set_defaults(run=_decode)
    for kind, rows, rounds in ((attention, ATTENTION_ROWS, 7), (decode, DECODE_ROWS, 3)):
        kind.add_argument("--rows", nargs="+", choices=rows, default=list(rows), help="default: all")
        kind.add_argument("--rounds", type=options.positive, default=rounds, metavar="N", help=f"default: {rounds}")
        options.add_threads(kind)
        options.add_json(kind)


def _run(program: str, arguments: Sequence[object], line_count: int) -> tuple[list[Figures], str]:
    """The JSON lines that the program prints, and its log."""
    environment = {name: value for name, value in os.environ.items() if name != "LLAMA_KV_PAGED"}
    command = [str(word) for word in (native_path("bin") / program, *arguments)]
    for _ in range(3):  # llama.cpp's programs now and then exit before their last lines are out
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode != 0:
            break
        if len(lines) == line_count:
            return lines, done.stderr
    raise Error(f"{' '.join(command)} gave no figures:\n{done.stderr[-2000:]}")


def _ratios(above: Sequence[float], below: Sequence[float]) -> Figures:
    """Round by round, so that a slow spell of the machine falls on both sides."""
    ratios = [a / b for a, b in zip(above, below, strict=True)]
    return {"ratio": statistics.median(ratios), "lowest_ratio": min(ratios), "highest_ratio": max(ratios)}


def _report(results: list[Figures], columns: dict[str, str], as_json: bool) -> int:
    if as_json:
        print(json.dumps(results))
        return 0
    columns |= {"Times stock": "{ratio:.2f}", "Range": "{lowest_ratio:.2f} to {highest_ratio:.2f}"}
    figures = table(*columns)
    for result in results:
        figures.add_row(*(cell.format(**result) for cell in columns.values()))
    console().print(figures)
    return 0


def _attention_row(name: str, args: argparse.Namespace) -> Figures:
    sequences, context, queries, heads, _, dim = shape = ATTENTION_ROWS[name]
    (timed,), _ = _run("ggml-paged-bench-attention", [*shape, args.kv_type, args.threads or 0, args.rounds], 1)
    if not timed["difference"] < MOST_DIFFERENCE:
        raise Error(f"in the {name} row the two results differ by {timed['difference']:.0%}, so the times mean nothing")
    paged, stock = ([times[side] for times in timed["rounds"]] for side in ("paged", "stock"))
    pairs = sequences * queries * (context - (queries - 1) / 2)
    return {
        "row": name,
        "kv_type": args.kv_type,
        "kernel": timed["kernel"],
        "paged_ms": 1e3 * statistics.median(paged),
        "stock_ms": 1e3 * statistics.median(stock),
        "gb_per_second": timed["kv_bytes"] / statistics.median(paged) / 1e9,
        "gflops": 4 * pairs * heads * dim / statistics.median(paged) / 1e9,
        **_ratios(stock, paged),
    }


def _attention(args: argparse.Namespace) -> int:
    results = []
    with progress("Timing", len(args.rows)) as show:
        for name in args.rows:
            results.append(_attention_row(name, args))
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


def _decode_row(name: str, args: argparse.Namespace) -> list[Figures]:
    row = DECODE_ROWS[name]
    common = ["-m", resolve_model(args.model), *row.arguments(), "--output-format", "jsonl"]
    common += ["-t", args.threads] if args.threads else []
    # A quantised V needs flash attention.
    modes = {"paged": ["--kv-paged"]} | {str(m): m.flags for m in STOCK_MODES if m.flash or "-ctv" not in row.flags}
    rounds: dict[str, list[list[Figures]]] = {mode: [] for mode in modes}
    with progress(f"Timing {name}", args.rounds * len(modes)) as show:
        for turn in range(args.rounds * len(modes)):
            mode = list(modes)[(turn + turn // len(modes)) % len(modes)]  # each round starts with another
            lines, log = _run("llama-batched-bench", common + modes[mode], len(row.sequences))
            if mode == "paged" and " kernel" not in log.partition("ggml-paged:")[2].partition("\n")[0]:
                raise Error("no layer of this model runs the paged op, so there is nothing to compare")
            rounds[mode].append(lines)
            show(turn + 1)

    results = []
    for i, sequences in enumerate(row.sequences):
        for phase, key in {"prefill": "speed_pp", "decode": "speed_tg"}.items():
            speeds = {mode: [lines[i][key] for lines in done] for mode, done in rounds.items()}
            medians = {mode: statistics.median(values) for mode, values in speeds.items()}
            best = max(medians.keys() - {"paged"}, key=medians.__getitem__)
            figures = {"paged": medians["paged"], "stock": medians[best], "best_mode": best, "rounds": speeds}
            results.append(
                {
                    "row": name,
                    "sequences": sequences,
                    "phase": phase,
                    **figures,
                    **_ratios(speeds["paged"], speeds[best]),
                }
            )
    return results


def _decode(args: argparse.Namespace) -> int:
    columns = {
        "Row": "{row}",
        "Sequences": "{sequences}",
        "Phase": "{phase}",
        "Best stock mode": "{best_mode}",
        "Stock tokens/s": "{stock:.1f}",
        "Paged tokens/s": "{paged:.1f}",
    }
    return _report([result for name in args.rows for result in _decode_row(name, args)], columns, args.json)
