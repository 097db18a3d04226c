"""A request's options for sampling, stopping and sharing."""

import dataclasses
import functools
import json
import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._bindings.native import int32_array, strings
from .._errors import InvalidArgumentError
from .keywords import refuse_unknown


@dataclass(frozen=True)
class Options:
    """The keywords of `Engine.generate` and its variants, which docs/python.md describes. None means the default."""

    max_tokens: int | None = 16
    temperature: float = 0.0
    ignore_eos: bool = False
    cache_salt: str | None = None
    seed: int | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    typical_p: float | None = None
    repeat_penalty: float | None = None
    frequency_penalty: float | None = None
    presence_penalty: float | None = None
    penalty_window: int | None = None
    grammar: str | None = None
    stop: str | Sequence[str] | None = None
    logprobs: int | None = None
    lora: str | os.PathLike[str] | None = None
    lora_scale: float | None = None
    priority: int | None = None
    draft_tokens: int | None = None
    share: bool | None = None
    min_tokens: int | None = None
    stop_token_ids: Sequence[int] | None = None
    logit_bias: Mapping[int, float] | None = None
    json_schema: Mapping[str, Any] | str | type | None = None
    prompt_logprobs: int | None = None
    prediction: str | Sequence[int] | None = None
    regex: str | None = None
    choices: Sequence[str] | None = None

    def overridden(self, own: Mapping[str, Any]) -> "Options":
        refuse_unknown(own, OPTION_NAMES)
        return dataclasses.replace(self, **own)

    def fields(self, index: int) -> dict[str, object]:
        """Returns the fields of ggml_paged_engine_request for completion `index`, except those that need the model."""
        left_out = ("stop", "lora", "stop_token_ids", "logit_bias", "prediction", "choices")
        fields = {name: getattr(self, name) for name in OPTION_NAMES if name not in left_out}
        fields["adapter_scale"] = fields.pop("lora_scale")
        fields["ignore_eos"] = bool(self.ignore_eos)
        fields["seed"] = None if self.seed is None else (self.seed + index) % 0xFFFFFFFF
        for name, count in (("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            if count is not None and count < 0:
                raise InvalidArgumentError(f"{name} is {count} but must be 0 or more")
        fields["json_schema"] = None if self.json_schema is None else schema_text(self.json_schema)
        if self.choices is not None:
            if any(other is not None for other in (self.regex, self.grammar, self.json_schema)):
                raise InvalidArgumentError("give only one of choices, regex, grammar and json_schema")
            fields["regex"] = _regex_of(self.choices)
        if self.stop_token_ids is not None:
            stop_tokens = int32_array(self.stop_token_ids, "stop_token_ids")
            fields |= {"stop_tokens": stop_tokens, "stop_token_count": len(stop_tokens)}
        if self.logit_bias:
            fields |= _bias_fields(self.logit_bias)
        stops = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if not all(isinstance(stop, str) for stop in stops):
            raise InvalidArgumentError(f"stop must be a string or a list of them, not {self.stop!r}")
        return fields | {"stops": strings("stop", stops), "stop_count": len(stops)}


OPTION_NAMES = tuple(field.name for field in dataclasses.fields(Options))


def schema_text(schema: object) -> str:
    """Returns a schema as JSON. It may be JSON already, a mapping or a pydantic class."""
    if isinstance(schema, type):
        return _schema_of_class(schema)
    return schema if isinstance(schema, str) else as_json(schema, "json_schema")


@functools.lru_cache(64)
def _schema_of_class(schema: Any) -> str:
    try:
        return as_json(schema.model_json_schema(), "json_schema")
    except (AttributeError, TypeError, RuntimeError) as error:
        raise InvalidArgumentError(f"json_schema is no pydantic class that has a JSON schema: {error}") from None


def parse_json(text: str, schema: Any) -> object:
    """Returns an answer's value. Raises ValueError if the schema is a pydantic class whose validators refuse it."""
    return schema.model_validate_json(text) if isinstance(schema, type) else json.loads(text)  # type: ignore[attr-defined]


def _regex_of(choices: object) -> str:
    listed = list(choices) if isinstance(choices, Collection) and not isinstance(choices, str) else []
    if not listed or not all(isinstance(choice, str) for choice in listed):
        raise InvalidArgumentError(f"choices must be a list of strings, not {str(choices)[:80]}")
    return "|".join(map(re.escape, listed))


def as_json(value: object, name: str) -> str:
    try:
        return json.dumps(value)
    except (TypeError, ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{name} is not JSON: {error}") from None


def _bias_fields(biases: Mapping[int, float]) -> dict[str, object]:
    """Returns the request's fields for `logit_bias`. A token's id may be a string, as the keys of JSON are."""
    try:
        tokens = [int(token) if isinstance(token, str) else token for token in biases]
        values = np.array([float(bias) for bias in biases.values()], np.float32)
    except (AttributeError, TypeError, ValueError, OverflowError):
        raise InvalidArgumentError("logit_bias must map token ids to numbers, such as {50: -100}") from None
    return {"bias_tokens": int32_array(tokens, "logit_bias"), "biases": values, "bias_count": len(values)}
