"""Sends requests to a server, and times each token."""

import contextlib
import dataclasses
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
    follows: bool = False  # The prompt is appended to the previous request's whole prompt and its answer.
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


def _answer_chat(server: Client, turns: Sequence[Request]) -> list[Answer]:
    history: list[int] = []
    answers = []
    for turn in turns:
        answers.append(_answer(server, dataclasses.replace(turn, prompt=history + turn.prompt)))
        history += turn.prompt + answers[-1].tokens
    return answers


def send(server: Client, requests: Sequence[Request], clients: int) -> list[Answer]:
    """Sends the requests from `clients` threads. Each client sends its next request once its last is answered."""
    chats: list[list[Request]] = []
    for request in requests:
        if request.follows:
            chats[-1].append(request)
        else:
            chats.append([request])
    with ThreadPoolExecutor(clients) as pool:
        return [answer for chat in pool.map(lambda turns: _answer_chat(server, turns), chats) for answer in chat]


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


def least_prefill(requests: Sequence[Request]) -> int:
    """Returns how many tokens of the chats' prompts a perfect cache would compute.

    It computes what the first prompts have in common once. A later turn also computes the last token of the answer
    before it, which was never fed back.
    """
    first = sorted(request.prompt for request in requests if not request.follows)
    shared = sum(len(list(itertools.takewhile(bool, map(int.__eq__, a, b)))) for a, b in itertools.pairwise(first))
    return sum(len(request.prompt) + request.follows for request in requests) - shared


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
