"""Benchmarks that time the paged path beside stock llama.cpp. This module has the helpers that they share."""

import json
import os
import statistics
import subprocess
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from .._errors import Error
from .._models.resolve import DEFAULT_MODEL
from .._paths import program_command

Figures = dict[str, Any]

SMALL_MODEL = f"{DEFAULT_MODEL}:Q8_0"
LARGE_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"

NO_PAGED_LAYER = "no layer of this model runs the paged op, so there is nothing to compare"


def no_figures_error(command: Sequence[str], log: str) -> Error:
    return Error(f"{' '.join(command)} gave no figures:\n{log[-2000:]}")


def thread_flags(threads: int | None) -> list[object]:
    return ["-t", threads] if threads else []


def interleaved(
    sides: Sequence[str],
    round_count: int,
    finalists: Callable[[], set[str]] | None = None,
    show: Callable[[float], None] = lambda _: None,
) -> Iterator[str]:
    """Yields the order in which to run the sides. Every round starts with a different side.

    If `finalists` is given, it is called after the first round, and only the sides that it returns go on.
    `show` is called after each run, with the number of rounds that are done.
    """
    for start in range(round_count):
        if start == 1 and finalists is not None:
            sides = list(filter(finalists().__contains__, sides))
        for i in range(len(sides)):
            yield sides[(start + i) % len(sides)]
            show(start + (i + 1) / len(sides))


def _json_lines(output: str) -> list[Figures]:
    return [json.loads(line) for line in output.splitlines() if line.startswith("{")]


def run_without_our_variables(command: Sequence[str]) -> "subprocess.CompletedProcess[str]":
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_KV_")}
    return subprocess.run(command, capture_output=True, text=True, errors="replace", env=environment, check=False)


def run_for_lines(
    command: Sequence[str], parse: Callable[[str], list[Figures]], line_count: int
) -> tuple[list[Figures], "subprocess.CompletedProcess[str]"]:
    """Returns the lines that a program prints, which are fewer than `line_count` only if it keeps failing."""
    for _ in range(3):  # llama.cpp's programs sometimes exit before their last lines are written.
        done = run_without_our_variables(command)
        lines = parse(done.stdout) or parse(done.stderr)
        if done.returncode != 0 or len(lines) == line_count:
            break
    return lines, done


def run_program(program: str, arguments: Sequence[object], line_count: int) -> tuple[list[Figures], str]:
    """Runs an installed program, and returns the `line_count` JSON lines that it prints, and its log."""
    command = program_command(program, arguments)
    lines, done = run_for_lines(command, _json_lines, line_count)
    if done.returncode != 0 or len(lines) != line_count:
        raise no_figures_error(command, done.stderr)
    return lines, done.stderr


def ratios(above: Sequence[float], below: Sequence[float]) -> Figures:
    """Returns the median and range of each round's ratio. A busy machine slows both sides of one round alike."""
    each = [a / b for a, b in zip(above, below, strict=True)]
    return {"ratio": statistics.median(each), "lowest_ratio": min(each), "highest_ratio": max(each)}
