"""Times the paged path beside stock, by way of the installed programs."""

import dataclasses
import json
import os
import re
import statistics
import subprocess
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ._errors import Error
from ._paths import native_path
from ._progress import progress
from ._stock import STOCK_MODES, room_for

Figures = dict[str, Any]


@dataclass(frozen=True)
class AttentionRow:
    sequences: int
    context: int
    queries: int  # of each sequence
    heads: int
    kv_heads: int
    dim: int
    shared: int = 0  # tokens with which every sequence starts


ATTENTION_ROWS = {
    "batch": AttentionRow(32, 2048, 1, 32, 8, 128),
    "long": AttentionRow(1, 32768, 1, 32, 8, 128),
    "wide-group": AttentionRow(32, 2048, 1, 32, 4, 128),
    "no-group": AttentionRow(16, 2048, 1, 32, 32, 64),
    "small": AttentionRow(64, 2048, 1, 9, 3, 64),
    "prefill": AttentionRow(1, 4096, 512, 32, 8, 128),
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


def run_program(program: str, arguments: Sequence[object], line_count: int) -> tuple[list[Figures], str]:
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


def time_attention(name: str, row: AttentionRow, kv_type: str, rounds: int, **settings: object) -> Figures:
    """`settings` are those of cpp/bench/attention.cpp."""
    settings |= {**dataclasses.asdict(row), "type": kv_type, "rounds": rounds}
    (timed,), _ = run_program("ggml-paged-bench-attention", [f"{key}={value}" for key, value in settings.items()], 1)
    if not timed["difference"] < MOST_DIFFERENCE:
        raise Error(f"in the {name} row the two results differ by {timed['difference']:.0%}, so the times mean nothing")
    paged, stock = ([times[side] for times in timed["rounds"]] for side in ("paged", "stock"))
    pairs = row.sequences * row.queries * (row.context - (row.queries - 1) / 2)
    return {
        "row": name,
        "kv_type": kv_type,
        "kernel": timed["kernel"],
        "paged_ms": 1e3 * statistics.median(paged),
        "stock_ms": 1e3 * statistics.median(stock),
        "gb_per_second": timed["kv_bytes"] / statistics.median(paged) / 1e9,
        "gflops": 4 * pairs * row.heads * row.dim / statistics.median(paged) / 1e9,
        **_ratios(stock, paged),
    }


def _description_in(log: str) -> str:
    found = re.search(r"ggml-paged: (.* paged attention in [1-9].*)", log)
    if found is None:
        raise Error("no layer of this model runs the paged op, so there is nothing to compare")
    return found[1]


def time_decode(name: str, row: DecodeRow, model: Path, round_count: int, threads: int | None = None) -> list[Figures]:
    common = ["-m", model, *row.arguments(), "--output-format", "jsonl"]
    common += ["-t", threads] if threads else []
    # A quantised V needs flash attention.
    modes = {"paged": ["--kv-paged"]} | {str(m): m.flags for m in STOCK_MODES if m.flash or "-ctv" not in row.flags}
    rounds: dict[str, list[list[Figures]]] = {mode: [] for mode in modes}
    with progress(f"Timing {name}", round_count * len(modes)) as show:
        for turn in range(round_count * len(modes)):
            mode = list(modes)[(turn + turn // len(modes)) % len(modes)]  # each round starts with another
            lines, log = run_program("llama-batched-bench", common + modes[mode], len(row.sequences))
            if mode == "paged":
                description = _description_in(log)
            rounds[mode].append(lines)
            show(turn + 1)

    results = []
    for i, sequences in enumerate(row.sequences):
        for phase, key in {"prefill": "speed_pp", "decode": "speed_tg"}.items():
            speeds = {mode: [lines[i][key] for lines in done] for mode, done in rounds.items()}
            medians = {mode: statistics.median(values) for mode, values in speeds.items()}
            best = max(medians.keys() - {"paged"}, key=medians.__getitem__)
            figures = {"paged": medians["paged"], "stock": medians[best], "best_mode": best, "rounds": speeds}
            figures["description"] = description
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
