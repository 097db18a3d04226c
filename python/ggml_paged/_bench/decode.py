"""Times llama-batched-bench with --kv-paged, in each of stock's modes, and in other builds."""

import re
import shlex
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._engine.stock import STOCK_MODES, kv_tokens_for
from .._errors import Error
from .._progress import progress
from . import (
    LARGE_MODEL,
    NO_PAGED_LAYER,
    SMALL_MODEL,
    Figures,
    interleaved,
    no_figures_error,
    ratios,
    run_for_lines,
    run_program,
    thread_flags,
)
from .random_models import (
    GRANITE_4_H_MICRO_CUT,
    LLAMA_3_8B_CUT,
    QWEN_3_5_4B_CUT,
    QWEN_3_5_35B_A3B_CUT,
    RandomModel,
    WeightTypes,
)

OUR_MODES = {"paged": ["--kv-paged"], "exact": ["--kv-exact"]}
PHASES = {"prefill": "speed_pp", "decode": "speed_tg"}


@dataclass(frozen=True)
class DecodeRow:
    prompt: int
    new: int
    sequences: tuple[int, ...]
    flags: tuple[str, ...] = ()
    models: tuple[str | tuple[RandomModel, WeightTypes], ...] = (SMALL_MODEL,)  # These run unless the user names one.
    phases: tuple[str, ...] = tuple(PHASES)
    batches: tuple[int, ...] = ()

    def runs(self) -> list["DecodeRow"]:
        """Returns this row, and another for the decode of its `batches`, whose prompts are too short to time."""
        return [self, *([DecodeRow(4, 16, self.batches, phases=("decode",))] if self.batches else [])]

    def arguments(self) -> list[str]:
        sizes = {
            "-npp": self.prompt,
            "-ntg": self.new,
            "-npl": ",".join(map(str, self.sequences)),
            "-c": kv_tokens_for(max(self.sequences), self.prompt + self.new),
        }
        return [str(word) for pair in sizes.items() for word in pair] + list(self.flags)

    def stock_modes(self) -> dict[str, list[str]]:
        """Returns the flags of stock's modes that can run this row and differ on it.

        A quantised V needs flash attention. With one sequence, a split cache is the same as a unified one.
        """
        modes = [mode for mode in STOCK_MODES if mode.flash or "-ctv" not in self.flags]
        return {str(mode): mode.flags for mode in modes if not mode.unified or max(self.sequences) > 1}


DECODE_ROWS = {
    "short": DecodeRow(32, 64, (1, 2, 16)),
    "long": DecodeRow(6000, 32, (1,)),
    "batch": DecodeRow(1024, 32, (16,)),
    "shared": DecodeRow(2048, 32, (32,), ("-pps",)),
    "q8-kv": DecodeRow(4096, 32, (1,), ("-ctk", "q8_0", "-ctv", "q8_0")),
}


def _one_and_batches(*models: tuple[RandomModel, WeightTypes]) -> DecodeRow:
    return DecodeRow(512, 32, (1,), models=models, batches=(4, 16))


_A3B_Q4 = (QWEN_3_5_35B_A3B_CUT, WeightTypes("Q4_K", "Q5_K", "Q8_0"))
_LARGE_MODELS = (f"{LARGE_MODEL}:Q4_K_M", f"{LARGE_MODEL}:Q8_0")
LARGE_DECODE_ROWS = {
    "1.7b-short": DecodeRow(128, 32, (1, 4, 16), models=_LARGE_MODELS),
    "1.7b-long": DecodeRow(4096, 32, (1,), models=_LARGE_MODELS),
    "a3b-q4": _one_and_batches(_A3B_Q4),
    "a3b-iq2": _one_and_batches((QWEN_3_5_35B_A3B_CUT, WeightTypes("IQ2_XS", "IQ3_XXS", "Q5_K"))),
    "a3b-deep": DecodeRow(16384, 32, (1,), models=(_A3B_Q4,)),
    "hybrid-q4": _one_and_batches((QWEN_3_5_4B_CUT, WeightTypes("Q4_K", "Q6_K", "Q4_K"))),
    "mamba-q4": _one_and_batches((GRANITE_4_H_MICRO_CUT, WeightTypes("Q4_K", "Q6_K", "Q4_K"))),
    "llama-q3": _one_and_batches((LLAMA_3_8B_CUT, WeightTypes("Q3_K", "Q4_K", "Q3_K"))),
    "llama-iq3": _one_and_batches((LLAMA_3_8B_CUT, WeightTypes("IQ3_S", "IQ3_S", "IQ3_S"))),
    "granite-moe": _one_and_batches(),  # Its model needs llama.cpp's converter, so the user must name the file.
}


def _description_in(log: str, needs_op: bool) -> str:
    found = re.search(
        r"ggml-paged: (.* paged attention in [1-9].*)" if needs_op else r"ggml-paged: (.*; version .*)", log
    )
    if found is None:
        raise Error(NO_PAGED_LAYER)
    return found[1]


def _table_rows(output: str) -> list[Figures]:
    """Reads llama-batched-bench's table, which every fork prints alike."""
    rows = [line.split("|")[1:] for line in output.splitlines() if re.fullmatch(r"(\| *[\d.]+ *){10}\|", line)]
    return [{"speed_pp": float(cells[5]), "speed_tg": float(cells[7])} for cells in rows]


def _run_rival(command: Sequence[str], row_count: int) -> list[Figures]:
    """Returns the rows that a rival prints. It may fail on the larger batches, but not on all of them."""
    lines, done = run_for_lines(command, _table_rows, row_count)
    if not lines:
        raise no_figures_error(command, done.stderr)
    return lines


def _fastest(sides: Sequence[str], speeds: Mapping[str, list[float]]) -> str | None:
    """Returns the side with the highest median, among those that ran in every round."""
    complete = [side for side in sides if len(speeds[side]) == len(speeds["paged"])]
    return max(complete, key=lambda side: statistics.median(speeds[side]), default=None)


def _compared(speeds: dict[str, list[float]], stock: Sequence[str], rivals: Sequence[str]) -> Figures:
    """Compares the sides, given each side's speed in every round."""
    medians = {side: statistics.median(values) for side, values in speeds.items() if values}
    figures: Figures = {"paged": medians["paged"], "rounds": speeds}
    if "exact" in speeds:
        figures["exact"] = {"speed": medians["exact"], "to_paged": ratios(speeds["exact"], speeds["paged"])}
    if best := _fastest(stock, speeds):
        figures |= {"stock": medians[best], "best_mode": best, **ratios(speeds["paged"], speeds[best])}
        if "exact" in speeds:
            figures["exact"]["to_stock"] = ratios(speeds["exact"], speeds[best])
    if best := _fastest(rivals, speeds):
        figures["rival"] = {"command": best, "speed": medians[best], **ratios(speeds["paged"], speeds[best])}
    return figures


def _winners(sides: Sequence[str], rounds: Mapping[str, list[list[Figures]]], phases: Sequence[str]) -> set[str]:
    """Returns the sides whose first round was the fastest in a phase, by the geometric mean of its figures."""

    def winner(key: str) -> str:
        return max(sides, key=lambda side: statistics.geometric_mean(line[key] for line in rounds[side][0]))

    return {winner(PHASES[phase]) for phase in phases if sides}


def time_decode(
    name: str,
    row: DecodeRow,
    model: Path,
    round_count: int,
    threads: int | None = None,
    *,
    exact: bool = False,
    stock: bool = True,
    rivals: Sequence[str] = (),
    finalists: bool = False,
    needs_op: bool = True,
) -> list[Figures]:
    """Times the paged path beside exact mode, stock's modes and `rivals`, which are command lines.

    With `finalists`, only the stock modes and the rivals that were fastest in prefill or decode run after round one.
    With `needs_op`, a model in which no layer runs the paged op is refused.
    """
    common = [str(word) for word in ("-m", model, *row.arguments(), *thread_flags(threads))]
    ours = {mode: flags for mode, flags in OUR_MODES.items() if exact or mode != "exact"}
    stock_modes = row.stock_modes() if stock else {}
    modes = ours | stock_modes
    rounds: dict[str, list[list[Figures]]] = {side: [] for side in (*modes, *rivals)}

    def go_on() -> set[str]:
        return {*ours, *_winners(list(stock_modes), rounds, row.phases), *_winners(rivals, rounds, row.phases)}

    with progress(f"Timing {name}", round_count) as show:
        for side in interleaved(list(rounds), round_count, go_on if finalists else None, show):
            if side in modes:
                arguments = [*common, "--output-format", "jsonl", *modes[side]]
                lines, log = run_program("llama-batched-bench", arguments, len(row.sequences))
            else:
                lines = _run_rival([*shlex.split(side), *common], len(row.sequences))
            if side == ("exact" if exact else "paged"):
                description = _description_in(log, needs_op)
            rounds[side].append(lines)

    results = []
    for i, sequences in enumerate(row.sequences):
        for phase in row.phases:
            speeds = {side: [lines[i][PHASES[phase]] for lines in done if lines[i:]] for side, done in rounds.items()}
            place = {"row": name, "sequences": sequences, "phase": phase}
            results.append({**place, "description": description, **_compared(speeds, list(stock_modes), rivals)})
    return results
