"""Checks a chat's form, and writes it as the JSON to which llama-server's code applies the model's chat template."""

import base64
import io
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._bindings.native import ffi
from .._errors import InvalidArgumentError, UnsupportedError
from .options import as_json
from .results import EngineInfo

Messages = Sequence[Mapping[str, Any]]

TEMPLATE_SETTINGS = ("tools", "chat_template_kwargs", "add_generation_prompt", "continue_final_message")
CHAT_SETTINGS = (*TEMPLATE_SETTINGS, "tool_choice", "parallel_tool_calls")

_FORM = 'messages must be a list such as [{"role": "user", "content": "Hello"}]'


@dataclass(frozen=True)
class ChatRequest:
    json: str
    images: list[bytes]

    def fields(self) -> dict[str, object]:
        """Returns the fields of ggml_paged_engine_request. They point into this object."""
        images = ffi.new("struct ggml_paged_image[]", [(ffi.from_buffer(file), len(file)) for file in self.images])
        return {"chat": self.json, "images": images, "image_count": len(self.images)}


def is_list_of_chats(value: object) -> bool:
    """False for one chat, whose items are messages."""
    if isinstance(value, str) or not isinstance(value, Sequence) or not value:
        return False
    return isinstance(value[0], list | tuple) or (isinstance(value[0], Mapping) and "messages" in value[0])


def chat_request(info: EngineInfo, messages: object, settings: Mapping[str, object]) -> ChatRequest:
    if info.chat_template is None:
        raise UnsupportedError("this model has no chat template: pass a plain prompt to generate")
    if isinstance(messages, str) or not isinstance(messages, Sequence) or not messages:
        raise InvalidArgumentError(_FORM)
    images: list[bytes] = []
    checked = [_checked(message, images) for message in messages]
    given = {name: value for name, value in settings.items() if value is not None}
    return ChatRequest(as_json({"messages": checked, **given}, "the chat"), images)


def _checked(message: object, images: list[bytes]) -> dict[str, Any]:
    """Appends the message's images to `images`. A null field is left out, as Arrow gives one to every message."""
    if not isinstance(message, Mapping) or not isinstance(message.get("role"), str):
        raise InvalidArgumentError(_FORM)
    content = message.get("content")
    fields = {name: value for name, value in message.items() if value is not None or name == "content"}
    if isinstance(content, str) or (content is None and message["role"] == "assistant"):
        return fields
    if isinstance(content, list):
        return fields | {"content": [_part(part, images) for part in content]}
    raise InvalidArgumentError(f"a message's content is not text: {_FORM}")


def _part(part: object, images: list[bytes]) -> dict[str, str]:
    fields = part if isinstance(part, Mapping) else {}
    if isinstance(fields.get("text"), str):
        return {"type": "text", "text": fields["text"]}
    image = next((fields[name] for name in ("image_url", "image") if fields.get(name) is not None), None)
    if image is None:
        raise InvalidArgumentError(f"a part of a message is not text or an image: {str(part)[:80]}")
    images.append(_file_of(image.get("url") if isinstance(image, Mapping) else image))
    return {"type": "media_marker", "text": ""}


def _file_of(image: Any) -> bytes:
    """Returns an image file's bytes. A string never names a file or a host, since it may come from anyone's JSON."""
    try:
        if isinstance(image, bytes):
            return image
        if isinstance(image, os.PathLike):
            return Path(image).read_bytes()
        if isinstance(image, str) and (start := re.match(r"data:[\w/+.-]*;base64,", image)):
            return base64.b64decode(image[start.end() :])
        if hasattr(image, "convert"):
            image.convert("RGB").save(file := io.BytesIO(), "PNG", compress_level=1)
            return file.getvalue()
    except (OSError, ValueError) as error:
        raise InvalidArgumentError(f"cannot read an image: {error}") from None
    raise InvalidArgumentError(
        f"an image is a pathlib.Path, a file's bytes, a Pillow image or a data: URL in base64, not {str(image)[:80]!r}"
    )
