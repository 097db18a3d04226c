"""Benchmarks that time the paged path beside stock llama.cpp. This module has the helpers that they share."""

import json
import os
import statistics
import subprocess
from collections.abc import Sequence
from typing import Any

from .._errors import Error
from .._paths import program_command

Figures = dict[str, Any]

NO_PAGED_LAYER = "no layer of this model runs the paged op, so there is nothing to compare"


def no_figures_error(command: Sequence[str], log: str) -> Error:
    return Error(f"{' '.join(command)} gave no figures:\n{log[-2000:]}")


def thread_flags(threads: int | None) -> list[object]:
    return ["-t", threads] if threads else []


def interleaved(sides: Sequence[str], round_count: int) -> list[str]:
    """Returns the order in which to run the sides. Every round runs them all, but starts with a different side."""
    return [sides[(start + i) % len(sides)] for start in range(round_count) for i in range(len(sides))]


def run_program(program: str, arguments: Sequence[object], line_count: int) -> tuple[list[Figures], str]:
    """Runs an installed program, and returns the `line_count` JSON lines that it prints, and its log."""
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_KV_")}
    command = program_command(program, arguments)
    for _ in range(3):  # llama.cpp's programs sometimes exit before their last lines are written.
        done = subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)
        lines = [json.loads(line) for line in done.stdout.splitlines() if line.startswith("{")]
        if done.returncode != 0:
            break
        if len(lines) == line_count:
            return lines, done.stderr
    raise no_figures_error(command, done.stderr)


def ratios(above: Sequence[float], below: Sequence[float]) -> Figures:
    """Returns the median and range of the ratios within rounds, where a slow spell affects both sides alike."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    return {"ratio": statistics.median(each), "lowest_ratio": min(each), "highest_ratio": max(each)}
