"""Refuses a keyword that a method does not take, and names the nearest one that it does."""

import difflib
import functools
import inspect
from collections.abc import Callable, Collection, Iterable
from typing import ParamSpec, TypeVar

from .._errors import InvalidArgumentError

P = ParamSpec("P")
R = TypeVar("R")

# These are other libraries' names for our keywords, where the spelling alone would not lead to ours.
_OUR_NAMES = {
    **dict.fromkeys(("n_ctx", "max_model_len", "context_length"), "kv_tokens"),
    **dict.fromkeys(("schema", "response_format", "response_model", "guided_json", "format"), "json_schema"),
    **dict.fromkeys(("n_predict", "num_predict", "max_length"), "max_tokens"),
    "max_num_seqs": "max_sequences",
    "use_tqdm": "progress",
}


def nearest(name: str, known: Collection[str]) -> str | None:
    return next(iter(difflib.get_close_matches(name, known, 1, 0.5)), None)


def refuse_unknown(names: Iterable[object], known: Collection[str]) -> None:
    for name in (str(name) for name in names if name not in known):
        meant = _OUR_NAMES[name] if _OUR_NAMES.get(name) in known else nearest(name, known)
        advice = f"did you mean {meant!r}?" if meant else f"there are {', '.join(known)}"
        raise InvalidArgumentError(f"there is no option {name[:80]!r}: {advice}")


def parameters_of(function: Callable[..., object]) -> list[str]:
    parameters = inspect.signature(function).parameters.values()
    return [each.name for each in parameters if each.kind != each.VAR_KEYWORD and each.name != "self"]


def takes(*options: str) -> Callable[[Callable[P, R]], Callable[P, R]]:
    """Decorates a method that takes its own parameters, and `options` through its ** parameter."""

    def decorate(method: Callable[P, R]) -> Callable[P, R]:
        known = dict.fromkeys([*parameters_of(method), *options])

        @functools.wraps(method)
        def checked(*args: P.args, **keywords: P.kwargs) -> R:
            refuse_unknown(keywords, known)
            return method(*args, **keywords)

        return checked

    return decorate
