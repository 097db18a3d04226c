"""Times any model beside stock in a given time, by sizing the prompts and answers for its speed."""

import os
import platform
import re
import time
from pathlib import Path

from . import Figures, run_program, thread_flags
from .decode import DecodeRow, time_decode

SEQUENCES = 4
ROUNDS = 3

# All five sides run in the first round, and after it ours and at most two of stock's modes.
_RUNS_IN_FIRST_ROUND = 5
_RUNS_IN_LATER_ROUNDS = 3
_PROBE = DecodeRow(32, 4, (1,))
_SMALLEST = DecodeRow(16, 4, (1, SEQUENCES))
_LARGEST = DecodeRow(1024, 128, (1, SEQUENCES))

# A step for all the sequences costs about this many steps for one, on a CPU.
_COST_OF_A_BATCH = 2


def sized(probe: Figures, load_seconds: float, seconds: float) -> tuple[DecodeRow, int]:
    """Returns the row and the number of rounds that take about `seconds`, given stock's speeds in `probe`.

    A run spends half of its time on its prompts. A model too slow for the smallest row gets fewer rounds.
    """
    for rounds in range(ROUNDS, 0, -1):
        half = (seconds / (_RUNS_IN_FIRST_ROUND + _RUNS_IN_LATER_ROUNDS * (rounds - 1)) - load_seconds) / 2
        prompt = min(int(half * probe["speed_pp"] / (1 + SEQUENCES)) // 8 * 8, _LARGEST.prompt)
        new = min(int(half * probe["speed_tg"] / (1 + _COST_OF_A_BATCH)), _LARGEST.new)
        if prompt >= _SMALLEST.prompt and new >= _SMALLEST.new:
            return DecodeRow(prompt, new, _SMALLEST.sequences), rounds
    return _SMALLEST, 1


def _processor() -> str:
    found = re.search(r"^model name\s*: (.*)", Path("/proc/cpuinfo").read_text(encoding="utf-8"), re.MULTILINE)
    return found[1] if found else platform.machine()


def time_summary(model: Path, seconds: float, threads: int | None) -> Figures:
    """Times prompts, one answer, and SEQUENCES answers at once. The result names no path of the machine."""
    start = time.monotonic()
    arguments = ["-m", model, *_PROBE.arguments(), *thread_flags(threads), "--output-format", "jsonl"]
    (probe,), _ = run_program("llama-batched-bench", arguments, 1)
    spent = time.monotonic() - start
    row, rounds = sized(probe, max(0, spent - probe["t"]), seconds - spent)

    # Without -t the flag may choose fewer threads than stock, and that choice is part of what it gains.
    _, one, prefill, batch = time_decode("the model", row, model, rounds, threads, finalists=True, needs_op=False)
    return {
        "model": model.name,
        "processor": _processor(),
        "cpus": len(os.sched_getaffinity(0)),
        "threads": threads,
        "system": f"{platform.system()} {platform.release()}",
        "description": prefill["description"],
        "rounds": rounds,
        "rows": [
            prefill | {"row": f"Prefill of {SEQUENCES} prompts of {row.prompt} tokens"},
            one | {"row": f"Decode of {row.new} tokens, 1 sequence"},
            batch | {"row": f"Decode of {row.new} tokens, {SEQUENCES} sequences"},
        ],
    }
