"""Makes the line of output for a record."""

import dataclasses
import json
import re
from pathlib import Path
from typing import Any

from .._engine.results import Completion
from .._tables.answer_columns import CUT_OFF, AnswerColumns
from .openai_output import batch_line
from .records import Record

Answer = dict[str, Any]

_ANSWER = re.compile(
    rb'\{"index": \d+, .*"tokens": \[[\d, ]*\], "finish_reason": "|\{"id": "batch_req_\d{1,7}", .*"response": '
)

# A line has these fields of a completion only where they have a value.
_OPTIONAL_FIELDS = ("reasoning", "tool_calls")

# A row's column of one of these names gets "input_" before it in a line.
_OWN_FIELDS = {"index", "text", "tokens", "finish_reason", "cached_tokens", "logprobs", "prompt_logprobs", "error"}
_OWN_FIELDS |= {"turns", *_OPTIONAL_FIELDS}


def starts_of(index: int) -> tuple[bytes, bytes]:
    """Returns how the line for record `index` begins in each format."""
    return b'{"index": %d, ' % index, b'{"id": "batch_req_%d", ' % index


def is_answer(line: bytes) -> bool:
    """True for a line of output that any version of `ggml-paged generate` wrote."""
    return _ANSWER.match(line) is not None


def holds_only_answers(path: Path) -> bool:
    with path.open("rb") as file:
        could_be_json = file.peek(1)[:1] in b"{\r\n"  # A binary file may be one huge line.
        return could_be_json and all(is_answer(line) for line in file if line.strip())


def is_failure(line: bytes) -> bool:
    """True for the line of a failed record. No generated text can match, since JSON escapes the quotes in a string."""
    return (b'"tokens": [], "finish_reason": "error"' if line.startswith(b'{"index"') else b'"response": null') in line


def failure(index: int, record: Record, cause: str) -> Answer:
    if record.call is not None:
        return batch_line(index, record, None, cause)
    empty = {"text": "", "tokens": [], "finish_reason": "error", "cached_tokens": 0}
    return {"index": index, **record.ids, **empty, "error": cause}


def success(index: int, record: Record, completions: list[Completion]) -> Answer:
    """`completions` has the reply to each of the user's turns."""
    fields = dataclasses.asdict(dataclasses.replace(completions[-1], index=index, parsed=None))
    left_out = {"prompt_length", "parsed", *(name for name in _OPTIONAL_FIELDS if not fields[name])}
    turns = {"turns": [completion.text for completion in completions]} if record.later_turns else {}
    return {"index": index, **record.ids} | {name: fields[name] for name in fields if name not in left_out} | turns


def cells_of(answer: Answer, columns: AnswerColumns, has_schema: bool) -> dict[str, object]:
    """Returns the cells that a table gets for a line, with the cause if the line has no answer."""
    value, cause = answer.get("turns") or answer.get("tool_calls") or answer["text"], answer.get("error")
    if cause is None and has_schema:
        try:
            value, cause = (
                (None, CUT_OFF) if answer["finish_reason"] == "length" else (json.loads(answer["text"]), None)
            )
        except (ValueError, RecursionError) as error:
            cause = f"the answer's JSON cannot be read: {error}"
    return dict(zip(columns.names, columns.cells(None if cause else value), strict=True)) | {columns.error: cause}


def with_row(answer: Answer, record: Record, columns: AnswerColumns, has_schema: bool) -> Answer:
    """Adds the record's own columns to its line, and the answer's columns."""
    cells = cells_of(answer, columns, has_schema)
    cause = cells.pop(columns.error)
    line = answer | ({"error": cause} if cause else {})
    for prefix, added in (("input_", record.row or {}), ("model_", cells)):
        for name, cell in added.items():
            while name in _OWN_FIELDS or (name in line and name not in record.ids):
                name = prefix + name
            line[name] = cell
    return line
