"""Checks the prompts of a call, and refuses a table whose columns would be mistaken for prompts or options."""

import numbers
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidArgumentError
from .options import OPTION_NAMES

Text = str | Sequence[int] | NDArray[np.integer]

# A mapping has the text under "prompt" or a chat under "messages", and options for that prompt alone.
Prompt = Text | Mapping[str, Any]

# OpenAI's API takes no higher temperature, so a higher value in a record is more likely a measurement.
HIGHEST_USUAL_TEMPERATURE = 2

_ONE_COLUMN = 'pass one column as a list, such as list(table["text"]), or table["text"].to_pylist() in Arrow'


class CheckedPrompt(dict[str, Any]):
    """A prompt whose fields are known to be options, whatever their values."""


def refuse_data_as_options(prompt: Mapping[str, Any]) -> None:
    """Refuses a prompt whose "temperature" is likely a table's column, as from DataFrame.to_dict("records")."""
    value = prompt.get("temperature")
    is_high = isinstance(value, numbers.Real) and float(value) > HIGHEST_USUAL_TEMPERATURE
    if is_high and not isinstance(prompt, CheckedPrompt):
        raise InvalidArgumentError(
            f"a prompt's own temperature is {value}, which is above {HIGHEST_USUAL_TEMPERATURE} and may be data: "
            "take the field out, and to sample at that temperature, pass it as the call's keyword"
        )


def is_table(value: object) -> bool:
    """True for a table of pandas, polars, Arrow and the like.

    This looks at the class, because a pandas Series with the label "columns" has that attribute too.
    """
    return hasattr(type(value), "columns")


def each_prompt(prompts: Iterable[Prompt] | str) -> Iterable[Prompt]:
    """Takes a lone string or mapping as one prompt, not as a prompt for each character or key. Refuses a table."""
    if isinstance(prompts, str):
        return [prompts]
    if is_table(prompts):
        raise InvalidArgumentError(f"the prompts are a whole table ({type(prompts).__name__}): {_ONE_COLUMN}")
    if isinstance(prompts, Mapping):
        if "prompt" not in prompts and "messages" not in prompts:
            raise InvalidArgumentError(
                f'a mapping is one prompt, such as {{"prompt": "Hello"}}, but its keys are {str(list(prompts))[:100]}: '
                "pass a list of the texts, such as list(mapping.values())"
            )
        if isinstance(prompts.get("prompt"), list) and any(isinstance(item, str) for item in prompts["prompt"]):
            raise InvalidArgumentError(f'a mapping is one prompt, but its "prompt" is a list of texts: {_ONE_COLUMN}')
        return [prompts]
    # A Hugging Face data set gives its rows as mappings, in which a column would pass for an option.
    columns = getattr(prompts, "column_names", None) if hasattr(type(prompts), "column_names") else None
    if clashes := [name for name in OPTION_NAMES if name in (columns or ())]:
        raise InvalidArgumentError(
            f"the table's column {clashes[0]!r} is named like an option: {_ONE_COLUMN}, "
            "or pass list(table) to take its columns as options"
        )
    return prompts
