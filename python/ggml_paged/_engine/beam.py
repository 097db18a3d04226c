"""Beam search, over any source of the next token's probabilities."""

from collections.abc import Callable, Collection
from dataclasses import dataclass

from .._bindings.scheduler import FinishReason


@dataclass(frozen=True)
class Beam:
    text: str
    tokens: list[int]
    logprob: float  # of all its tokens
    finish_reason: FinishReason


@dataclass(frozen=True)
class Path:
    tokens: list[int]
    logprob: float
    parent: int | None  # the request that computed all but its last token


# For each path: the request that computed it, and its likeliest next tokens.
Expand = Callable[[list[Path]], list[tuple[int, dict[int, float]]]]


def search(
    expand: Expand, width: int, max_tokens: int, end_tokens: Collection[int], length_penalty: float
) -> list[Path]:
    """The best first. A path that ends keeps its place, so the beam narrows."""
    live, ended = [Path([], 0.0, None)], list[Path]()
    while live and len(live[0].tokens) < max_tokens:
        longer = [
            Path([*path.tokens, token], path.logprob + logprob, request)
            for path, (request, top) in zip(live, expand(live), strict=True)
            for token, logprob in top.items()
        ]
        best = sorted(longer, key=lambda path: -path.logprob)[: width - len(ended)]
        ended += [path for path in best if path.tokens[-1] in end_tokens]
        live = [path for path in best if path.tokens[-1] not in end_tokens]
    return sorted(ended + live, key=lambda path: -path.logprob / len(path.tokens) ** length_penalty)
