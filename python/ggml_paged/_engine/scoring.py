"""Scores continuations of contexts, for `Engine.score`."""

import itertools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from .._bindings.native import int32_array
from .._errors import Error, InvalidArgumentError, with_prompt_index
from .driver import Driver
from .jobs import Event, Job, Request
from .options import Options
from .prompts import Text, is_table
from .results import Score
from .submitter import Submitter


def _tokens_of(pair: tuple[Text, Text], driver: Driver, submitter: Submitter) -> tuple[list[int], list[int]]:
    """Tokenizes a pair. Two strings are joined first, and a token across the join belongs to the continuation."""
    if not isinstance(pair, tuple | list) or len(pair) != 2:
        raise InvalidArgumentError("score takes a list of (context, continuation) pairs")
    before, after = pair
    context: list[int] = submitter.prompt_tokens(before).tolist()
    if isinstance(after, str) and after:
        text = before if isinstance(before, str) else ""
        alone, whole = submitter.tokenize_prompt(text), submitter.tokenize_prompt(text + after)
        common = len(list(itertools.takewhile(bool, map(int.__eq__, alone, whole))))
        context, continuation = whole[:common] if text else context, whole[common:]
    else:
        continuation = submitter.prompt_tokens(after).tolist()
    if not context:
        start = driver.info.end_token if driver.info.start_token is None else driver.info.start_token
        if start is None:
            raise InvalidArgumentError("the context is empty, and this model has no token that starts a text")
        context = [start]
    return context, continuation


def _score_of(request: Request) -> Score:
    tokens = [*(request.prompt_tokens or ()), *request.tokens]
    logprobs = [token.logprob or 0.0 for token in tokens]
    return Score(math.fsum(logprobs), logprobs, all(token.token in (token.top or ()) for token in tokens))


def score(
    driver: Driver,
    submitter: Submitter,
    pairs: Iterable[tuple[Text, Text]],
    options: Mapping[str, Any],
    on_score: Callable[[int, Score], None] = lambda *_: None,
) -> list[Score]:
    """Returns a score for each pair.

    A continuation's last token needs no KV. So it is left out of the prompt, and forced as the one generated token.

    on_score: is called with each pair's index and score soon after the pair is done, even if the call then fails.
    """
    if is_table(pairs) or isinstance(pairs, Mapping):
        raise InvalidArgumentError(
            f"score takes (context, continuation) pairs, not a {type(pairs).__name__}: "
            'pass zip(table["context"], table["continuation"]), or mapping.items()'
        )
    chosen = Options(1, ignore_eos=True, logprobs=1, prompt_logprobs=1, **options)
    by_context: dict[tuple[int, ...], list[tuple[int, list[int]]]] = {}
    scores: list[Score] = []
    for index, pair in enumerate(pairs):
        try:
            context, continuation = _tokens_of(pair, driver, submitter)
        except Error as error:
            raise with_prompt_index(error, index) from None
        scores.append(Score(0.0, [], True))
        if continuation:
            by_context.setdefault(tuple(context), []).append((index, continuation))
        else:
            on_score(index, scores[index])

    job = Job()
    kept: list[int] = []

    # In sorted order, contexts that begin alike run while their common blocks are still cached. The first request of a
    # context keeps its KV for the others to fork from.
    def submit() -> None:
        for context, continuations in sorted(by_context.items()):
            parent = None
            for index, (*known, last) in continuations:
                keeps = parent is None and len(continuations) > 1
                fields = {"first_scored": len(context), "forced_tokens": int32_array([last], "the continuation")}
                try:
                    submitter.submit_prompt(
                        job, index, [*context, *known], chosen, 1, fields | {"parent": parent, "keep": keeps}
                    )
                except Error as error:
                    raise with_prompt_index(error, index) from None
                if keeps:
                    parent = next(reversed(job.requests))
                    kept.append(parent)

    reported: set[int] = set()

    def report(request: Event) -> None:
        if isinstance(request, Request) and request.result is not None and request.prompt_index not in reported:
            scores[request.prompt_index] = _score_of(request)
            on_score(request.prompt_index, scores[request.prompt_index])
            reported.add(request.prompt_index)

    try:
        with submitter.running(job, submit) as events:
            for event in events:
                report(event)
    finally:
        driver.release(kept)
        for request in job.requests.values():  # After Ctrl-C, some events may be unread.
            report(request)
    return scores
