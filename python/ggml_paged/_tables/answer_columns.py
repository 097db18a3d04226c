"""Chooses the columns that a table gets for its answers, and fills them."""

import json
from collections.abc import Collection, Mapping
from typing import Any

from .._errors import InvalidArgumentError

ANSWER, ERROR = "answer", "error"
CUT_OFF = "the answer was cut off before its JSON was whole: raise max_tokens"


def fields_of(schema: Any) -> list[str]:
    """Returns the properties of a schema for objects, or none for any other schema."""
    if not isinstance(schema, Mapping):
        return []
    reference = schema.get("$ref")  # pydantic defines a recursive class under $defs.
    if isinstance(reference, str) and isinstance(schema.get("$defs"), Mapping):
        schema = schema["$defs"].get(reference.removeprefix("#/$defs/"), schema)
    return list(schema["properties"]) if isinstance(schema.get("properties"), Mapping) else []


class AnswerColumns:
    """A schema of objects gives a column for each field, and any other answer the one column "answer".

    schema: the JSON schema that the answers follow, as JSON, or None.
    taken: the table's own columns. None of them is overwritten: the new column gets "model_" before its name.
    """

    def __init__(self, schema: str | None, taken: Collection[str]) -> None:
        try:
            self._fields = fields_of(json.loads(schema)) if schema else []
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"json_schema is not JSON: {error}") from None
        wanted = self._fields or [ANSWER]
        self._used = {name.casefold() for name in taken}
        self.names = [self._free(name) for name in wanted]
        self.error = self._free(ERROR)
        self.renamed = {old: new for old, new in zip(wanted, self.names, strict=True) if old != new}

    def cells(self, value: Any) -> list[object]:
        """Returns a cell for each of `names`. `value` is the answer's text or JSON value, or None if it has none."""
        if not self._fields:
            return [value]
        return [value.get(field) if isinstance(value, Mapping) else None for field in self._fields]

    def note(self) -> str:
        return "; ".join(
            f"the table has a column {old!r}, so the new one is {new!r}" for old, new in self.renamed.items()
        )

    def _free(self, name: str) -> str:
        free = name
        while free in self._used or free.casefold() in self._used:
            free = f"model_{free}"
        self._used.add(free)
        return free
