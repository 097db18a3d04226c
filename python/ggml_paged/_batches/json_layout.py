"""Finds the records in a JSON object, and the field of the records that holds the prompts."""

from collections.abc import Iterable, Mapping
from typing import Any

from .._errors import InvalidArgumentError
from .chats import is_chat
from .known_shapes import prompt_names_among
from .names import OTHER_PROMPT_NAMES, PROMPT_FIELDS, field_name

_REQUEST_FIELDS = {*PROMPT_FIELDS, "custom_id", "turns"}

# A list under one of these keys is the file's prompts, even if its items are not objects.
_LIST_KEYS = {*OTHER_PROMPT_NAMES, "texts", "inputs", "questions", "instructions", "queries"}
_LIST_KEYS |= {"data", "records", "rows", "items", "examples", "requests"}


def wrapped_records(document: Mapping[str, Any], column: str | None) -> list[object] | None:
    """Returns the list in an object such as {"data": [...]}, or None if the object is itself a record."""
    lists = [key for key, value in document.items() if isinstance(value, list) and not is_chat(value)]
    others = {field_name(key) for key in document if key not in lists}
    wanted = field_name(column) if column else None
    if len(lists) != 1 or wanted in others or _REQUEST_FIELDS & set(map(field_name, document)):
        return None
    key = lists[0]
    items: list[object] = document[key]
    if own := [name for name in OTHER_PROMPT_NAMES if name in others and column is None]:
        raise InvalidArgumentError(
            f"the prompts could be in {own[0]!r} or in the list {key[:40]!r}: "
            f"add --column {own[0]} if the file is one record, or save the list alone"
        )
    if field_name(key) in {*_LIST_KEYS, wanted} or any(isinstance(item, dict) for item in items):
        return items
    raise InvalidArgumentError(
        f"its list {key[:40]!r} may not be the prompts: name the list or the field that holds them with --column"
    )


def other_prompt_field(values: Iterable[object]) -> str | None:
    """Returns the field that holds the prompts of a data set, or None if the records are requests or have none."""
    records = [value for value in values if isinstance(value, dict)]
    names = {field_name(name) for record in records for name in record}
    # The messages of one chat each have a "content", but they are not prompts.
    if names & set(PROMPT_FIELDS) or {"role", "content"} <= names or any(map(_has_request_body, records)):
        return None
    candidates = prompt_names_among([name for name in OTHER_PROMPT_NAMES if name in names])
    if len(candidates) > 1:
        raise InvalidArgumentError(
            f"the prompts could be in {' or '.join(map(repr, candidates))}: choose with --column"
        )
    return candidates[0] if candidates else "turns" if "turns" in names else None


def _has_request_body(record: Mapping[str, Any]) -> bool:
    return isinstance(record.get("body"), dict)
