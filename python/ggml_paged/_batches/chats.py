"""Reads the chat of a record, in OpenAI's format or ShareGPT's, and drops the reference reply that ends it."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from .._errors import InvalidArgumentError

_ROLES = {"human": "user"} | dict.fromkeys(("gpt", "chatgpt", "bard", "bing", "model"), "assistant")
_ROLES |= {"function_call": "assistant", "observation": "tool"}

# These fields of a turn are passed to the chat template. Others, such as a turn's language, are dropped.
_MESSAGE_FIELDS = ("name", "tool_calls", "tool_call_id", "reasoning_content")


@dataclass(frozen=True)
class Chat:
    messages: Any  # The engine refuses anything but a list of messages.
    dropped_replies: list[Any] = field(default_factory=list)
    is_sharegpt: bool = False


def is_chat(value: object) -> bool:
    """True for a list of turns, in either format."""
    return isinstance(value, list) and any(isinstance(turn, dict) and _role_of(turn) for turn in value)


def chat_of(messages: Any, options: Mapping[str, Any], is_sharegpt: bool = False) -> Chat:
    """Drops the assistant's messages at the end, so that the model gives its own reply.

    They stay if the record's options ask to continue the last message, or to start no reply.
    """
    keeps_reply = options.get("continue_final_message") or options.get("add_generation_prompt") is False
    if keeps_reply or not isinstance(messages, list):
        return Chat(messages, is_sharegpt=is_sharegpt)
    end = len(messages)
    while end > 0 and isinstance(last := messages[end - 1], dict) and _role_of(last) == "assistant":
        end -= 1
    return Chat(messages[:end], messages[end:], is_sharegpt)


def sharegpt_messages(turns: object, system: object) -> list[dict[str, Any]]:
    """Converts turns to OpenAI's format. Each may be in ShareGPT's format or in OpenAI's."""
    if not isinstance(turns, list) or not all(isinstance(turn, dict) for turn in turns):
        raise InvalidArgumentError('a conversation must be a list such as [{"from": "human", "value": "Hello"}]')
    messages: list[dict[str, Any]] = [{"role": "system", "content": system}] if system else []
    for given in turns:
        turn = {name.strip().casefold(): value for name, value in given.items()}
        if (role := _role_of(turn)) not in ("system", "developer", "user", "assistant", "tool"):
            raise InvalidArgumentError(f"a turn is from {role[:40]!r}, which is none of human, gpt, system and tool")
        others = {name: turn[name] for name in _MESSAGE_FIELDS if turn.get(name)}
        message = {"role": role, "content": turn.get("value", turn.get("content")), **others}
        if _speaker_of(turn) == "function_call":
            message |= {"content": None, "tool_calls": _calls_in(message["content"], len(messages))}
        elif _speaker_of(turn) == "observation" and messages and messages[-1].get("tool_calls"):
            message.setdefault("tool_call_id", messages[-1]["tool_calls"][0].get("id"))
        messages.append(message)
    return messages


def _calls_in(text: Any, turn: int) -> list[dict[str, Any]]:
    """Reads LLaMA-Factory's turn "function_call": JSON with a name and arguments, or a list of those."""
    try:
        value = json.loads(text)
        functions = [
            (call["name"], call.get("arguments", {})) for call in (value if isinstance(value, list) else [value])
        ]
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError):
        raise InvalidArgumentError('a function_call must be JSON such as {"name": "add", "arguments": {}}') from None
    return [
        {
            "id": f"c{turn:05}{i:03}",
            "type": "function",
            "function": {"name": name, "arguments": given if isinstance(given, str) else json.dumps(given)},
        }
        for i, (name, given) in enumerate(functions)
    ]


def with_tools_as_text(messages: list[dict[str, Any]], tools: object) -> list[dict[str, Any]]:
    """Writes the tools, their calls and their results into plain messages, for a template that cannot show them."""
    plain = []
    for message in messages:
        calls = [json.dumps(call["function"], ensure_ascii=False) for call in message.get("tool_calls", ())]
        content = "\n".join(filter(None, [message["content"], *calls])) if calls else message["content"]
        plain.append({"role": "user" if message["role"] == "tool" else message["role"], "content": content})
    if tools:
        listed = f"You can call these functions, by answering in JSON: {json.dumps(tools, ensure_ascii=False)}"
        plain[0]["content"] = f"{listed}\n\n{plain[0]['content']}"
    return plain


def has_role(chat: Chat, *roles: str) -> bool:
    return isinstance(chat.messages, list) and any(
        isinstance(message, dict) and message.get("role") in roles for message in chat.messages
    )


def with_system_message(chat: Chat, system: str | None) -> Any:
    """Returns the chat's messages, with `system` in front unless the chat has a system message of its own."""
    if chat.dropped_replies and not chat.messages:
        raise InvalidArgumentError("its chat has only the assistant's reply: add a user's message before it")
    if not system or not chat.messages or not isinstance(chat.messages, list) or has_role(chat, "system", "developer"):
        return chat.messages
    return [{"role": "system", "content": system}, *chat.messages]


def _speaker_of(turn: Mapping[str, Any]) -> str:
    return str(turn.get("from", turn.get("role", ""))).casefold()


def _role_of(turn: Mapping[str, Any]) -> str:
    return _ROLES.get(speaker := _speaker_of(turn), speaker)
