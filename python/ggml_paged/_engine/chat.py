"""Renders messages with a model's own chat template."""

import functools
import json
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import Template
from jinja2.sandbox import ImmutableSandboxedEnvironment

from .._bindings.native import text_of
from .._errors import Error, InvalidArgumentError, ModelError, UnsupportedError
from .driver import Driver
from .options import as_json

Messages = Sequence[Mapping[str, Any]]

TEMPLATE_SETTINGS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")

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


def _checked(messages: Messages) -> list[Mapping[str, Any]]:
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgumentError(_FORM)
    return [dict(_with_plain_content(message)) for message in messages]


def chat_text(driver: Driver, messages: Messages, settings: Mapping[str, object]) -> str:
    """Returns the prompt's text, without a start token that tokenizing would add.

    llama-server's renderer always defines `enable_thinking`, and rewrites some messages. So a chat with no `settings`
    goes through Jinja2 first, which keeps the prompts that programs have always had.
    """
    if driver.info.chat_template is None:
        raise UnsupportedError("this model has no chat template: pass a plain prompt to generate")
    checked = _checked(messages)

    def as_the_server_does() -> str:
        return driver.apply_template(as_json({"messages": checked, **settings}, "the chat"))

    if settings:
        return as_the_server_does()
    with driver._locked():
        info = driver._struct("get_info", "engine_info")
        start, end = text_of(info.start_text), text_of(info.end_text)
    try:
        text = render(driver.info.chat_template, checked, start, end)
    except Error as first_error:
        try:
            return as_the_server_does()
        except Error:
            raise first_error from None
    return text.removeprefix(start) if info.adds_start else text


def render(template: str, messages: Messages, start: str = "", end: str = "") -> str:
    """Returns the prompt up to the assistant's reply. `start` and `end` are the texts of the BOS and EOS tokens."""
    try:
        return _compiled(template).render(messages=messages, add_generation_prompt=True, bos_token=start, eos_token=end)
    except InvalidArgumentError:
        raise
    except Exception as error:  # A template is a program, and can fail in any way.
        raise ModelError(f"cannot apply the model's chat template: {error}") from error
