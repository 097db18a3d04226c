"""Checks a chat's form, and writes it as the JSON to which llama-server's code applies the model's chat template."""

from collections.abc import Mapping, Sequence
from typing import Any

from .._errors import InvalidArgumentError, UnsupportedError
from .options import as_json
from .results import EngineInfo

Messages = Sequence[Mapping[str, Any]]

TEMPLATE_SETTINGS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")

_FORM = 'messages must be a list such as [{"role": "user", "content": "Hello"}]'


def _checked(message: object) -> dict[str, Any]:
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgumentError(_FORM)
    content = message.get("content")
    if isinstance(content, str) or (content is None and message["role"] == "assistant"):
        return dict(message)
    if isinstance(content, list) and all(isinstance(p, Mapping) and isinstance(p.get("text"), str) for p in content):
        return {**message, "content": [{"type": "text", "text": part["text"]} for part in content]}
    raise InvalidArgumentError(f"a message's content is not text: {_FORM}")


def chat_request(info: EngineInfo, messages: Messages, settings: Mapping[str, object]) -> str:
    if info.chat_template is None:
        raise UnsupportedError("this model has no chat template: pass a plain prompt to generate")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgumentError(_FORM)
    return as_json({"messages": list(map(_checked, messages)), **settings}, "the chat")
