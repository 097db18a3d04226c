"""Reads what a finished request has besides its tokens: an embedding, or a parsed reply."""

import hashlib
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._bindings.native import ffi, text_of


@dataclass(frozen=True)
class Answer:
    prompt_length: int = 0
    embedding: NDArray[np.float32] | None = None
    content: str | None = None  # None means that the tokens' text is the whole reply.
    reasoning: str | None = None
    tool_calls: list[dict[str, Any]] = field(default_factory=list)


def read_answer(found: Any, embedding_size: int) -> Answer:
    """Copies a ggml_paged_answer."""
    if found.embedding:
        values = np.frombuffer(ffi.buffer(found.embedding, 4 * embedding_size), dtype=np.float32)
        return Answer(found.prompt_length, values.copy())
    if not found.content:
        return Answer(found.prompt_length)
    content = ffi.unpack(found.content, found.content_bytes).decode(errors="replace")
    reasoning = ffi.unpack(found.reasoning, found.reasoning_bytes).decode(errors="replace")
    calls = [_call(found.tool_calls[i], (found.prompt_length, i)) for i in range(found.tool_call_count)]
    return Answer(found.prompt_length, None, content, reasoning or None, calls)


def _call(call: Any, place: tuple[int, int]) -> dict[str, Any]:
    """A call with no id of its own gets one that is the same in every run. Mistral's templates need 9 characters."""
    function = {"name": text_of(call.name), "arguments": text_of(call.arguments)}
    made_up = hashlib.sha256(repr((place, function)).encode()).hexdigest()[:9]
    return {"id": text_of(call.id) or made_up, "type": "function", "function": function}
