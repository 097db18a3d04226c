"""A request's options for sampling, stopping and sharing."""

import dataclasses
import os
from collections.abc import Sequence
from dataclasses import dataclass

from .._bindings.native import strings
from .._errors import InvalidArgumentError


@dataclass(frozen=True)
class Options:
    """The keywords of `Engine.generate` and its variants, which docs/python.md describes. None means the default."""

    max_tokens: int = 16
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

    def fields(self, index: int) -> dict[str, object]:
        """Returns the fields of ggml_paged_engine_request for completion `index` of a call, except `adapter`."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}
        del fields["stop"], fields["lora"]
        fields["adapter_scale"] = fields.pop("lora_scale")
        fields["ignore_eos"] = bool(self.ignore_eos)
        fields["seed"] = None if self.seed is None else (self.seed + index) % 0xFFFFFFFF
        if self.logprobs is not None and self.logprobs < 0:
            raise InvalidArgumentError(f"logprobs is {self.logprobs} but must be 0 or more")
        stops = [self.stop] if isinstance(self.stop, str) else list(self.stop or ())
        if not all(isinstance(stop, str) for stop in stops):
            raise InvalidArgumentError(f"stop must be a string or a list of them, not {self.stop!r}")
        return fields | {"stops": strings("stop", stops), "stop_count": len(stops)}
