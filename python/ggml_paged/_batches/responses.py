"""Turns the body of a call to OpenAI's /v1/responses into that of a chat completion."""

from collections.abc import Mapping
from typing import Any

from .._errors import InvalidArgumentError

_STORED_AT_OPENAI = ("previous_response_id", "conversation", "prompt")


def chat_body_of(body: Mapping[str, Any]) -> dict[str, Any]:
    if stored := [name for name in _STORED_AT_OPENAI if body.get(name)]:
        raise InvalidArgumentError(f'{stored[0]} names something that OpenAI stores: put the whole chat in "input"')
    chat = {name: value for name, value in body.items() if name not in ("input", "instructions", "text")}
    try:
        chat["messages"] = _messages_of(body["input"], body.get("instructions"))
        if (limit := chat.pop("max_output_tokens", None)) is not None:
            chat["max_tokens"] = limit
        if body.get("tools"):
            chat["tools"] = list(map(_function, body["tools"]))
        if isinstance(body.get("tool_choice"), dict):
            chat["tool_choice"] = _function(body["tool_choice"])
        if form := (body.get("text") or {}).get("format"):
            chat["response_format"] = {name: form[name] for name in ("type", "schema") if name in form}
    except (AttributeError, KeyError, TypeError) as error:
        cause = f"an item lacks the field {error}" if isinstance(error, KeyError) else error
        raise InvalidArgumentError(f"its body is not in the form of the Responses API: {cause}") from None
    if "message.output_text.logprobs" in str(body.get("include")) or body.get("top_logprobs"):
        chat["logprobs"] = True
    return chat


def _function(tool: Mapping[str, Any]) -> dict[str, Any]:
    if tool["type"] != "function":
        raise InvalidArgumentError(f"a tool is of the type {str(tool['type'])[:40]!r}, but only functions are served")
    return {"type": "function", "function": {name: value for name, value in tool.items() if name != "type"}}


def _messages_of(items: Any, instructions: object) -> list[dict[str, Any]]:
    messages: list[dict[str, Any]] = [{"role": "system", "content": instructions}] if instructions else []
    for item in [{"role": "user", "content": items}] if isinstance(items, str) else items:
        kind = item.get("type", "message")
        if kind == "message":
            messages.append({"role": item["role"], "content": item["content"]})
        elif kind == "function_call":
            if not messages or messages[-1]["role"] != "assistant":
                messages.append({"role": "assistant", "content": None})
            function = {"name": item["name"], "arguments": item["arguments"]}
            messages[-1].setdefault("tool_calls", []).append(
                {"id": item["call_id"], "type": "function", "function": function}
            )
        elif kind == "function_call_output":
            messages.append({"role": "tool", "tool_call_id": item["call_id"], "content": item["output"]})
        elif kind != "reasoning":
            raise InvalidArgumentError(f"an item of the input is of the type {str(kind)[:40]!r}, which is not served")
    return messages
