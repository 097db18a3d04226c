"""Embeds texts, for `Engine.embed`."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import closing

import numpy as np
from numpy.typing import NDArray

from .._errors import Error, InvalidArgumentError, TooLargeError, with_prompt_index
from .driver import Driver
from .options import Options
from .pipeline import outcomes
from .prompts import Prompt
from .submitter import Submitter


def embed(
    driver: Driver,
    submitter: Submitter,
    texts: Sequence[Prompt],
    options: Options,
    pooling: str | None,
    truncate: bool,
    show: Callable[[float], None],
) -> NDArray[np.float32]:
    """Returns a row for each text, not normalised. Every text is checked before any is computed."""
    if pooling not in (None, "mean", "cls", "last"):
        raise InvalidArgumentError(f"pooling is {pooling!r} but must be 'mean', 'cls' or 'last'")
    prompts = list(_tokens_of_each(driver, submitter, texts, truncate))
    rows = np.empty((len(prompts), driver.info.embedding_size), np.float32)
    with closing(outcomes(driver, submitter, prompts, options, {"pooling": pooling or "default"})) as finished:
        for index, outcome in enumerate(finished):
            if isinstance(outcome, Error):
                raise outcome if str(outcome).startswith("prompt ") else with_prompt_index(outcome, index)
            rows[index] = outcome.answer.embedding
            show(index + 1)
    return rows


def normalised(rows: NDArray[np.float32]) -> NDArray[np.float32]:
    rows /= np.maximum(np.linalg.norm(rows, axis=1, keepdims=True), np.finfo(np.float32).tiny)
    return rows


def _tokens_of_each(
    driver: Driver, submitter: Submitter, texts: Sequence[Prompt], truncate: bool
) -> Iterator[NDArray[np.int32]]:
    """A truncated text keeps the token that the tokenizer ends every text with, such as BERT's [SEP]."""
    limit = driver.info.max_embedding_length
    ending = driver.tokenize("")[-1:] if driver.info.has_tokenizer else []
    for index, text in enumerate(texts):
        try:
            tokens = submitter.prompt_tokens(driver.tokenize(text) if isinstance(text, str) else text)
            if len(tokens) > limit and not truncate:
                raise TooLargeError(
                    f"a text of {len(tokens):,} tokens is longer than the {limit:,} that can be embedded: "
                    "split it, or pass truncate=True"
                )
        except Error as error:
            raise with_prompt_index(error, index) from None
        keeps_last = len(tokens) > limit and tokens[-1:].tolist() == ending
        yield np.append(tokens[: limit - 1], tokens[-1]) if keeps_last else tokens[:limit].copy()
