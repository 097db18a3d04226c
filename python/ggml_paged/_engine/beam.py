"""Beam search, over any source of the next token's probabilities."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._bindings.scheduler import FinishReason
from .._errors import InvalidArgumentError, TooLargeError
from .driver import Driver
from .jobs import Job
from .options import Options
from .prompts import Prompt, Text
from .submitter import Submitter

MAX_BEAMS = 1024


@dataclass(frozen=True)
class Beam:
    """One result of `Engine.beam_search`. `logprob` is the sum over all of its tokens."""

    text: str
    tokens: list[int]
    logprob: float
    finish_reason: FinishReason


@dataclass(frozen=True)
class Hypothesis:
    """A continuation that the search is considering."""

    tokens: list[int]
    logprob: float
    parent: int | None  # The id of the request that holds the KV of all but the last token.


# Computes each hypothesis, and returns the id of its request and the logprobs of its likeliest next tokens.
Expand = Callable[[list[Hypothesis]], list[tuple[int, dict[int, float]]]]


def search(
    expand: Expand, width: int, max_tokens: int, end_tokens: Collection[int], length_penalty: float
) -> list[Hypothesis]:
    """Returns the hypotheses with the best first. Each hypothesis that ends narrows the beam by one."""
    live, ended = [Hypothesis([], 0.0, None)], list[Hypothesis]()
    while live and len(live[0].tokens) < max_tokens:
        longer = [
            Hypothesis([*h.tokens, token], h.logprob + logprob, request)
            for h, (request, top) in zip(live, expand(live), strict=True)
            for token, logprob in top.items()
        ]
        best = sorted(longer, key=lambda h: -h.logprob)[: width - len(ended)]
        ended += [h for h in best if h.tokens[-1] in end_tokens]
        live = [h for h in best if h.tokens[-1] not in end_tokens]
    return sorted(ended + live, key=lambda h: -h.logprob / len(h.tokens) ** length_penalty)


def search_with(
    driver: Driver, submitter: Submitter, prompt: Text, width: int, length_penalty: float, options: Options
) -> list[Beam]:
    """Runs the search on an engine, for `Engine.beam_search`."""
    max_tokens = options.max_tokens or 0
    if not (1 <= width <= MAX_BEAMS and max_tokens >= 1):
        raise InvalidArgumentError(
            f"width is {width} and max_tokens {max_tokens}: each must be at least 1, and width at most {MAX_BEAMS}"
        )
    start = submitter.prompt_tokens(prompt).tolist()
    if len(start) + max_tokens > driver.info.max_length:
        raise TooLargeError(f"{len(start)} tokens and {max_tokens} more exceed the engine's {driver.info.max_length}")
    one_token = Options(1, cache_salt=options.cache_salt, logprobs=width, lora=options.lora)
    kept: list[int] = []

    def expand(hypotheses: list[Hypothesis]) -> list[tuple[int, dict[int, float]]]:
        prompts: list[Prompt] = [start + hypothesis.tokens for hypothesis in hypotheses]

        def as_fork(index: int) -> dict[str, object]:
            return {"keep": True, "parent": hypotheses[index].parent}

        job = Job()
        submit = functools.partial(submitter.submit, job, prompts, one_token, 1, as_fork)
        with submitter.running(job, submit) as events:
            list(events)
        driver.release(kept)
        kept.extend(job.requests)
        return [(key, request.tokens[0].top or {}) for key, request in job.requests.items()]

    ends = () if options.ignore_eos else driver.info.end_tokens
    try:
        hypotheses = search(expand, width, max_tokens, ends, length_penalty)
    finally:
        driver.release(kept)
    return [
        Beam(driver.detokenize(h.tokens), h.tokens, h.logprob, "stop" if h.tokens[-1] in ends else "length")
        for h in hypotheses
    ]
