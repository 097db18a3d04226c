"""Times llama-batched-bench with --kv-paged, and in each of stock's modes."""

import re
import statistics
from dataclasses import dataclass
from pathlib import Path

from .._engine.stock import STOCK_MODES, kv_tokens_for
from .._errors import Error
from .._progress import progress
from . import NO_PAGED_LAYER, Figures, interleaved, ratios, run_program, thread_flags

OUR_MODES = {"paged": ["--kv-paged"], "exact": ["--kv-exact"]}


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
            "-c": kv_tokens_for(max(self.sequences), self.prompt + self.new),
        }
        return [str(word) for pair in sizes.items() for word in pair] + list(self.flags)


DECODE_ROWS = {
    "short": DecodeRow(32, 64, (1, 2, 16)),
    "long": DecodeRow(6000, 32, (1,)),
    "batch": DecodeRow(1024, 32, (16,)),
    "shared": DecodeRow(2048, 32, (32,), ("-pps",)),
    "q8-kv": DecodeRow(4096, 32, (1,), ("-ctk", "q8_0", "-ctv", "q8_0")),
}


def _description_in(log: str) -> str:
    found = re.search(r"ggml-paged: (.* paged attention in [1-9].*)", log)
    if found is None:
        raise Error(NO_PAGED_LAYER)
    return found[1]


def _compared(speeds: dict[str, list[float]]) -> Figures:
    """Compares the modes, given each mode's speed in every round."""
    medians = {mode: statistics.median(values) for mode, values in speeds.items()}
    figures: Figures = {"paged": medians["paged"], "rounds": speeds}
    if "exact" in speeds:
        figures["exact"] = {"speed": medians["exact"], "to_paged": ratios(speeds["exact"], speeds["paged"])}
    if best := max(medians.keys() - OUR_MODES.keys(), key=medians.__getitem__, default=None):
        figures |= {"stock": medians[best], "best_mode": best, **ratios(speeds["paged"], speeds[best])}
        if "exact" in speeds:
            figures["exact"]["to_stock"] = ratios(speeds["exact"], speeds[best])
    return figures


def time_decode(
    name: str,
    row: DecodeRow,
    model: Path,
    round_count: int,
    threads: int | None = None,
    *,
    exact: bool = False,
    stock: bool = True,
) -> list[Figures]:
    """Times the paged path beside exact mode, stock's modes, or both."""
    common = ["-m", model, *row.arguments(), "--output-format", "jsonl", *thread_flags(threads)]
    modes = {mode: flags for mode, flags in OUR_MODES.items() if exact or mode != "exact"}
    # A quantised V needs flash attention.
    modes |= {str(m): m.flags for m in STOCK_MODES if stock and (m.flash or "-ctv" not in row.flags)}
    rounds: dict[str, list[list[Figures]]] = {mode: [] for mode in modes}
    with progress(f"Timing {name}", round_count * len(modes)) as show:
        for finished, mode in enumerate(interleaved(list(modes), round_count), 1):
            lines, log = run_program("llama-batched-bench", common + modes[mode], len(row.sequences))
            if mode == ("exact" if exact else "paged"):
                description = _description_in(log)
            rounds[mode].append(lines)
            show(finished)

    results = []
    for i, sequences in enumerate(row.sequences):
        for phase, key in {"prefill": "speed_pp", "decode": "speed_tg"}.items():
            figures = _compared({mode: [lines[i][key] for lines in done] for mode, done in rounds.items()})
            results.append({"row": name, "sequences": sequences, "phase": phase, "description": description, **figures})
    return results
