"""Rewrites the records of well-known data sets into the usual fields: Alpaca's, MT-Bench's and LLaMA-Factory's."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from .names import field_name

# Alpaca has an instruction's material in "input", and Dolly in "context".
_MATERIAL = ("input", "context")


def prompt_names_among(names: Sequence[str]) -> list[str]:
    """Leaves out a name whose field is a part of another field's prompt."""
    return [name for name in names if name not in _MATERIAL or "instruction" not in names]


def mt_bench_turns(fields: Mapping[str, Any], column: str | None) -> list[str]:
    """Returns the user's turns if the record's prompts are a list of them under "turns"."""
    turns = fields.get("turns") if field_name(column or "") == "turns" else None
    return turns if isinstance(turns, list) and all(isinstance(turn, str) for turn in turns) else []


def in_usual_shape(fields: dict[str, Any], column: str | None) -> dict[str, Any]:
    """`column` is the field that holds the prompt, if that is not one of the usual fields."""
    if turns := mt_bench_turns(fields, column):
        return fields | {"turns": [{"role": "user", "content": turns[0]}]}
    if field_name(column or "") == "instruction" and isinstance(fields.get("instruction"), str):
        return _with_whole_instruction(fields)
    if isinstance(fields.get("tools"), str | list):
        return fields | {"tools": _tools_of(fields["tools"])}
    return fields


def _with_whole_instruction(fields: dict[str, Any]) -> dict[str, Any]:
    """LLaMA-Factory adds "system", and a "history" of pairs of an instruction and its answer."""
    parts = [fields["instruction"], *(fields.get(name) for name in _MATERIAL)]
    prompt = "\n\n".join(str(part) for part in parts if part not in (None, ""))
    history = fields.get("history")
    pairs = history if isinstance(history, list) and all(isinstance(p, list) and len(p) == 2 for p in history) else []
    if prompt == fields["instruction"] and not pairs and not fields.get("system"):
        return fields
    others = {name: value for name, value in fields.items() if name not in _MATERIAL}
    if not pairs and not fields.get("system"):
        return others | {"instruction": prompt}
    texts = [*(text for pair in pairs for text in pair), prompt]
    others.pop("history", None)
    return others | {"instruction": [{"role": ("user", "assistant")[i % 2], "content": t} for i, t in enumerate(texts)]}


def _tools_of(tools: Any) -> Any:
    """LLaMA-Factory writes the list as a string of JSON, and each function without OpenAI's wrapper."""
    if isinstance(tools, str):
        with suppress(ValueError, RecursionError):
            tools = (json.loads(tools) if tools.strip() else None) or None
    if not isinstance(tools, list):
        return tools
    return [
        {"type": "function", "function": {key: value for key, value in tool.items() if key != "type"}}
        if isinstance(tool, dict) and "name" in tool and "function" not in tool
        else tool
        for tool in tools
    ]
