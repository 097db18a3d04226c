"""A prompt with the cells of a row in it, such as "Classify: {title}\\n{body}"."""

import json
import math
import re
from collections.abc import Collection, Iterable, Sequence
from difflib import get_close_matches

from .._errors import InvalidArgumentError


def plain_name(name: str) -> str:
    """Returns a column's name without the differences that do not count: letter case, and spaces or hyphens for _."""
    return re.sub(r"[\s-]+", "_", name.strip().casefold())


def text_of_cell(cell: object) -> str:
    """Returns a missing value as empty text, and a list or a mapping as JSON."""
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    return json.dumps(cell, ensure_ascii=False, default=str) if isinstance(cell, list | dict) else str(cell)


class Template:
    """All that stands between two braces is a column's name, and {{ and }} are braces. A cell is never a template."""

    def __init__(self, text: object) -> None:
        if not isinstance(text, str):
            raise InvalidArgumentError(f"the template must be a string such as 'Classify: {{text}}', not {text!r:.80}")
        self.text = text
        self.columns: list[str] = []
        self._between = [""]
        for found in re.finditer(r"\{\{|\}\}|\{([^{}]+)\}|[{}]|[^{}]+", text):
            if found[1]:
                self.columns.append(found[1])
                self._between.append("")
            elif found[0] in ("{", "}"):
                raise InvalidArgumentError(f"the template has a lone {found[0]}: write a brace as {found[0] * 2}")
            else:
                self._between[-1] += found[0][0] if found[0] in ("{{", "}}") else found[0]
        if not self.columns:
            raise InvalidArgumentError("the template names no column: write one in braces, as in 'Classify: {text}'")

    def columns_among(self, names: Collection[str]) -> list[str]:
        """Returns the table's own name for each of the template's columns, in order."""
        return [column if column in names else _only_match(column, names) for column in self.columns]

    def fill(self, cells: Sequence[object]) -> str:
        """`cells` has a value for each of `columns`."""
        texts: Iterable[str] = map(text_of_cell, [None, *cells])
        return "".join(cell + between for cell, between in zip(texts, self._between, strict=True))


def _only_match(column: str, names: Collection[str]) -> str:
    matches = [name for name in names if plain_name(name) == plain_name(column)]
    if len(matches) == 1:
        return matches[0]
    listed = ", ".join(map(repr, names))[:300]
    near = matches or get_close_matches(column, names, 1)
    advice = f"did you mean {' or '.join(map(repr, near))}?" if near else "write a brace that is text as {{ or }}"
    raise InvalidArgumentError(f"the template names the column {column[:80]!r}, but there are only {listed}: {advice}")
