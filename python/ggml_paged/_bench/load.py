"""Sends requests to a server, and times each token."""

import contextlib
import http.client
import itertools
import time
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field

import numpy as np

from .._server import Client, ServerError
from . import Figures


@dataclass(frozen=True)
class Request:
    prompt: list[int]
    new: int
    hangs_up: bool = False  # The client disconnects after the first token.
    adapter: int | None = None  # This is an index into the server's --lora.


@dataclass
class Answer:
    sent: float = field(default_factory=time.perf_counter)
    times: list[float] = field(default_factory=list)  # These say when each token arrived.
    tokens: list[int] = field(default_factory=list)
    is_complete: bool = False


def _answer(server: Client, request: Request) -> Answer:
    body = {"prompt": request.prompt, "n_predict": request.new, "temperature": 0, "ignore_eos": True}
    if request.adapter is not None:
        body["lora"] = [{"id": request.adapter, "scale": 1}]
    answer = Answer()
    with contextlib.suppress(OSError, http.client.HTTPException, ServerError):
        for event in server.stream("/completion", body):
            if event["stop"]:
                answer.is_complete = event["tokens_predicted"] == request.new
                continue
            answer.times.append(time.perf_counter())
            answer.tokens += event["tokens"]
            if request.hangs_up:
                break
    return answer


def send(server: Client, requests: Sequence[Request], clients: int) -> list[Answer]:
    """Sends the requests from `clients` threads. Each client sends its next request once its last is answered."""
    with ThreadPoolExecutor(clients) as pool:
        return list(pool.map(lambda request: _answer(server, request), requests))


def send_at(server: Client, requests: Sequence[Request], gaps: Sequence[float]) -> list[Answer]:
    """Sends request i `gaps[i]` seconds after the previous request, or sooner if the server has become idle."""
    answers: list[Future[Answer]] = []
    due = time.perf_counter()
    with ThreadPoolExecutor(len(requests)) as pool:
        for request, gap in zip(requests, gaps, strict=True):
            wait(answers, max(due + gap - time.perf_counter(), 0))
            due = min(due + gap, time.perf_counter())
            answers.append(pool.submit(_answer, server, request))
    return [answer.result() for answer in answers]


def _percentiles(name: str, values: Sequence[float]) -> Figures:
    return {f"{name}_{p}": float(np.percentile(values, p)) for p in (50, 99)} if values else {}


def summary(requests: Sequence[Request], answers: Sequence[Answer]) -> Figures:
    """Returns throughput, TTFT (`first_token_s_*`) and time between tokens (`token_ms_*`).

    A request that did not complete adds to the elapsed time, and to no other figure.
    """
    complete = [answer for answer in answers if answer.is_complete and answer.times]
    figures: Figures = {"requests": len(requests), "completed": len(complete)}
    if complete:
        seconds = max(a.times[-1] for a in answers if a.times) - min(a.sent for a in answers)
        tokens = sum(request.new for request, answer in zip(requests, answers, strict=True) if answer.is_complete)
        edges = sorted(edge for a in complete for edge in ((a.times[0], 1), (a.times[-1], -1)))
        figures |= {"seconds": seconds, "tokens_per_second": tokens / seconds}
        figures["peak_concurrency"] = max(itertools.accumulate(change for _, change in edges))
    figures |= _percentiles("first_token_s", [a.times[0] - a.sent for a in complete])
    gaps = [1000 * (after - before) for a in complete for before, after in itertools.pairwise(a.times)]
    return figures | _percentiles("token_ms", gaps)
