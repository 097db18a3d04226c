"""A model's own chat template."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template, TemplateError
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ._errors import InvalidArgumentError, ModelError

Messages = Sequence[Mapping[str, Any]]


def _refuse(message: str) -> NoReturn:
    raise InvalidArgumentError(f"the model's chat template refuses these messages: {message}")


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    """With the helpers that Hugging Face's templates count on."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(
        template, {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    )


def render(template: str, messages: Messages, start: str = "", end: str = "") -> str:
    """Up to where the assistant's next turn begins. `start` and `end` are the texts of those special tokens."""
    if isinstance(messages, str) or not messages or not all(isinstance(m, Mapping) and "role" in m for m in messages):
        raise InvalidArgumentError('messages must be a list such as [{"role": "user", "content": "Hello"}]')
    try:
        return _compiled(template).render(messages=messages, add_generation_prompt=True, bos_token=start, eos_token=end)
    except (TemplateError, TypeError) as error:
        raise ModelError(f"cannot apply the model's chat template: {error}") from error
