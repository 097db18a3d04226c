"""Beam search, over any source of the next token's probabilities."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._bindings.scheduler import FinishReason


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
