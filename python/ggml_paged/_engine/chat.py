"""Renders messages with a model's own chat template."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .._errors import InvalidArgumentError, ModelError

Messages = Sequence[Mapping[str, Any]]

_FORM = 'messages must be a list such as [{"role": "user", "content": "Hello"}]'


def _refuse(message: str) -> NoReturn:
    raise InvalidArgumentError(f"the model's chat template refuses these messages: {message}")


@functools.lru_cache(maxsize=8)
def _compiled(template: str) -> Template:
    """Compiles the template in a sandbox, with the helpers that Hugging Face's templates rely on."""
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    return environment.from_string(
        template, {"raise_exception": _refuse, "strftime_now": lambda form: datetime.now().strftime(form)}
    )


def _with_plain_content(message: object) -> Mapping[str, Any]:
    """Joins content that is a list of text parts. OpenAI's format allows that, but many templates print its repr."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgumentError(_FORM)
    content = message.get("content")
    if isinstance(content, str) or (content is None and "tool_calls" in message):
        return message
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return {**message, "content": "\n".join(part["text"] for part in content)}
    raise InvalidArgumentError(f"a message's content is not text: {_FORM}")


def render(template: str, messages: Messages, start: str = "", end: str = "") -> str:
    """Returns the prompt up to the assistant's reply. `start` and `end` are the texts of the BOS and EOS tokens."""
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgumentError(_FORM)
    plain = [_with_plain_content(message) for message in messages]
    try:
        return _compiled(template).render(messages=plain, add_generation_prompt=True, bos_token=start, eos_token=end)
    except InvalidArgumentError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ModelError(f"cannot apply the model's chat template: {error}") from error


def as_chat(question: str, template: str | None) -> str:
    """Renders the question as the first message of a chat. The start token is left out, because tokenizing adds it."""
    return question if template is None else render(template, [{"role": "user", "content": question}])
