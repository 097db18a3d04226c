"""A request's options for sampling, stopping and sharing."""

import dataclasses
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._bindings.native import int32_array, strings
from .._errors import InvalidArgumentError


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
    json_schema: Mapping[str, Any] | str | None = None
    prompt_logprobs: int | None = None
    prediction: str | Sequence[int] | None = None

    def overridden(self, own: Mapping[str, Any]) -> "Options":
        if unknown := own.keys() - {field.name for field in dataclasses.fields(self)}:
            raise InvalidArgumentError(f"there is no option {', '.join(sorted(map(repr, unknown)))}")
        return dataclasses.replace(self, **own)

    def fields(self, index: int) -> dict[str, object]:
        """Returns the fields of ggml_paged_engine_request for completion `index`, except those that need the model."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["stop"], fields["lora"], fields["stop_token_ids"], fields["logit_bias"], fields["prediction"]
        fields["adapter_scale"] = fields.pop("lora_scale")
        fields["ignore_eos"] = bool(self.ignore_eos)
        fields["seed"] = None if self.seed is None else (self.seed + index) % 0xFFFFFFFF
        for name, count in (("logprobs", self.logprobs), ("prompt_logprobs", self.prompt_logprobs)):
            if count is not None and count < 0:
                raise InvalidArgumentError(f"{name} is {count} but must be 0 or more")
        if self.json_schema is not None and not isinstance(self.json_schema, str):
            fields["json_schema"] = as_json(self.json_schema, "json_schema")
        if self.stop_token_ids is not None:
            stop_tokens = int32_array(self.stop_token_ids, "stop_token_ids")
            fields |= {"stop_tokens": stop_tokens, "stop_token_count": len(stop_tokens)}
        if self.logit_bias:
            fields |= _bias_fields(self.logit_bias)
        stops = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if not all(isinstance(stop, str) for stop in stops):
            raise InvalidArgumentError(f"stop must be a string or a list of them, not {self.stop!r}")
        return fields | {"stops": strings("stop", stops), "stop_count": len(stops)}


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
