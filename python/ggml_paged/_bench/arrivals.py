"""Finds the highest rate of Poisson arrivals at which a server keeps its requests' latencies within limits."""

import functools
import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from .._errors import Error
from .._progress import progress
from .._server import local_server
from . import NO_PAGED_LAYER, Figures, genai, interleaved, ratios, thread_flags
from .load import Answer, Request, send, send_at, summary
from .serve import OPENVINO, PAGED, Prompts, vocabulary_of

REQUESTS = 40
RATES = 4  # Each side is tried at this many rates in a round.

# A rate is sustained if SHARE of the requests keep their limits. A request's limits are its TTFT and its time between
# tokens when stock runs it alone, multiplied by these factors.
SHARE, FIRST_TOKEN_FACTOR, LATER_TOKEN_FACTOR = 0.9, 5, 25

POOL, SLOTS = 8192, 32
SERVERS: dict[str, list[object]] = {
    PAGED: ["--kv-paged", "-np", SLOTS],
    "stock's defaults": [],
    "stock -b 64": ["-b", 64],
    "stock -np 1": ["-np", 1],
}


@dataclass(frozen=True)
class Limits:
    """The most seconds that a request may wait for its first token, and for each later one."""

    first_token: float
    later_token: float

    @classmethod
    def from_answer_alone(cls, alone: Answer) -> "Limits":
        between = (alone.times[-1] - alone.times[0]) / (len(alone.times) - 1)
        return cls(FIRST_TOKEN_FACTOR * (alone.times[0] - alone.sent), LATER_TOKEN_FACTOR * between)

    def hold_for(self, answer: Answer) -> bool:
        gaps = (after - before for before, after in itertools.pairwise(answer.times))
        return (
            answer.is_complete
            and answer.times[0] - answer.sent <= self.first_token
            and max(gaps, default=0) <= self.later_token
        )


def make_requests(prompts: Prompts) -> list[Request]:
    requests = prompts.requests(REQUESTS, (16, 255), (8, 47))
    return [Request(prompts.tokens(1000), r.new) if i % 20 == 10 else r for i, r in enumerate(requests)]


def search(first_rate: float, is_sustained: Callable[[float], bool]) -> float:
    """Returns the highest sustained rate of those tried, or 0. The rate doubles or halves, and then is bisected."""
    highest, failed, rate = 0.0, math.inf, first_rate
    for _ in range(RATES):
        if is_sustained(rate):
            highest = rate
        else:
            failed = rate
        rate = rate * 2 if failed == math.inf else rate / 2 if highest == 0 else math.sqrt(highest * failed)
    return highest


class Workload:
    """Holds the requests, their arrivals and their limits, which are the same for every side."""

    def __init__(self, model: Path, threads: int | None) -> None:
        self._model, self._threads = model, threads
        self._flags: list[object] = ["-m", model, "-c", POOL, *thread_flags(threads)]
        with local_server(*self._flags) as server:
            prompts = Prompts(vocabulary_of(server))
            self._requests = make_requests(prompts)
            alone = send(server, self._requests, 1)
        if not all(answer.is_complete and len(answer.times) > 1 for answer in alone):
            raise Error("stock does not complete these requests even one at a time, so there are no limits to keep")
        self._limits = [Limits.from_answer_alone(answer) for answer in alone]
        self.serial_rate = len(alone) / (alone[-1].times[-1] - alone[0].sent)
        gaps = [prompts.expovariate(1) for _ in alone]
        self._unit_gaps = [gap / statistics.mean(gaps) for gap in gaps]

    def _answers(self, side: str, rate: float) -> list[Answer]:
        gaps = [gap / rate for gap in self._unit_gaps]
        if side == OPENVINO:
            return genai.send(self._model, self._requests, POOL, SLOTS, None, self._threads, gaps)
        with local_server(*self._flags, *SERVERS[side]) as server:
            answers = send_at(server, self._requests, gaps)
            if side == PAGED and not server.metrics()["op_runs_total"]:
                raise Error(NO_PAGED_LAYER)
        return answers

    def try_rate(self, side: str, trials: list[Figures], rate: float) -> bool:
        """Appends the figures of one run to `trials`, and returns whether the side sustained the rate."""
        answers = self._answers(side, rate)
        kept = sum(limits.hold_for(answer) for limits, answer in zip(self._limits, answers, strict=True))
        trials.append({"rate": rate, "within_limits": kept / len(answers), **summary(self._requests, answers)})
        return kept >= SHARE * len(answers)


def _medians_by_rate(trials: Sequence[Figures]) -> list[Figures]:
    ordered = sorted(trials, key=lambda trial: trial["rate"])
    groups = [list(group) for _, group in itertools.groupby(ordered, lambda trial: trial["rate"])]
    return [{key: float(np.median([t[key] for t in group if key in t])) for key in group[0]} for group in groups]


def time_arrivals(model: Path, round_count: int, threads: int | None, *, finalists: bool = False) -> list[Figures]:
    """Returns a result for each side, with the paged side first. Its result also has the ratio to stock's best setting.

    With `finalists`, only the paged side and stock's best setting go on after the first round.
    """
    workload = Workload(model, threads)
    sides = [*SERVERS, *([OPENVINO] if genai.is_installed() else [])]
    rates: dict[str, list[float]] = {side: [] for side in sides}
    trials: dict[str, list[Figures]] = {side: [] for side in sides}

    def best_stock() -> str:
        stock = [side for side in SERVERS if side != PAGED and len(rates[side]) == len(rates[PAGED])]
        return max(stock, key=lambda side: statistics.median(rates[side]))

    with progress("Timing arrivals", round_count) as show:
        go_on = (lambda: {PAGED, best_stock()}) if finalists else None
        for side in interleaved(sides, round_count, go_on, show):
            rates[side].append(search(workload.serial_rate, functools.partial(workload.try_rate, side, trials[side])))

    results = [
        {
            "row": "arrivals",
            "side": side,
            "sustained_rate": statistics.median(rates[side]),
            "rounds": rates[side],
            "trials": _medians_by_rate(trials[side]),
        }
        for side in sides
    ]
    if min(rates[best_stock()]) > 0:
        results[0] |= {"best_stock": best_stock(), **ratios(rates[PAGED], rates[best_stock()])}
    return results
