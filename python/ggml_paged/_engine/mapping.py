"""Answers a prompt for each row of a table, for `Engine.map`."""

import json
import warnings
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from typing import Any

from .._errors import Error, InvalidArgumentError
from .._progress import progress
from .._tables.answer_columns import CUT_OFF, AnswerColumns
from .._tables.frames import frame_of
from .._tables.order import prefix_order
from .._tables.template import Template, text_of_cell
from .options import Options, parse_json, schema_text
from .prompts import CheckedPrompt, Prompt
from .results import Completion

Run = Callable[[Iterable[Prompt]], Generator[Completion | Error, None, None]]


def map_table(
    run: Run, table: Any, text: str, prompt_of: Callable[[str], Mapping[str, Any]], options: Options, shows: bool | None
) -> Any:
    """`prompt_of` makes a filled template into a prompt's fields, and `run` generates with `options`."""
    frame, template = frame_of(table), Template(text)
    if not frame.names:
        return frame.with_columns({})
    names = template.columns_among(frame.names)
    if repeated := [name for name in names if frame.names.count(name) > 1]:
        raise InvalidArgumentError(f"two columns are named {repeated[0]!r}: rename one")
    rows = list(zip(*(map(text_of_cell, frame.column(name)) for name in names), strict=True))
    order = prefix_order(["\0".join(row) for row in rows])
    columns = AnswerColumns(None if options.json_schema is None else schema_text(options.json_schema), frame.names)

    def prompts() -> Iterator[Prompt]:
        for index in order:
            seed = None if options.seed is None else options.seed + index
            yield CheckedPrompt(prompt_of(template.fill(rows[index])), seed=seed)

    added: dict[str, list[Any]] = {name: [None] * len(rows) for name in (*columns.names, columns.error)}
    refusals, cut_off = 0, 0
    with closing(run(prompts())) as outcomes, progress("Answering", len(rows), shows) as show:
        for done, (outcome, index) in enumerate(zip(outcomes, order, strict=True), 1):
            if isinstance(outcome, Error) and (refusals := refusals + 1) == len(rows):
                raise outcome
            cut_off += isinstance(outcome, Completion) and outcome.finish_reason == "length"
            value, added[columns.error][index] = _value_or_cause(outcome, options.json_schema)
            for name, cell in zip(columns.names, columns.cells(value), strict=True):
                added[name][index] = cell
            show(done)

    notes = [columns.note()] if columns.renamed else []
    if failed := sum(cause is not None for cause in added[columns.error]):
        notes.append(f"{failed:,} of {len(rows):,} rows have no answer: the column {columns.error!r} says why")
    else:
        del added[columns.error]
    if cut_off and options.json_schema is None:
        notes.append(f"{cut_off:,} of {len(rows):,} answers were cut off: raise max_tokens")
    for note in notes:
        warnings.warn(note, stacklevel=4)
    return frame.with_columns(added)


def _value_or_cause(outcome: Completion | Error, schema: object) -> tuple[object, str | None]:
    """Returns the answer as plain data, or else why there is none."""
    if isinstance(outcome, Error):
        return None, str(outcome)
    if schema is None:
        return outcome.text, None
    if outcome.finish_reason == "length":
        return None, CUT_OFF
    try:
        value: Any = parse_json(outcome.text, schema) if outcome.parsed is None else outcome.parsed
    except ValueError as error:
        return None, str(error)
    return (json.loads(value.model_dump_json(by_alias=True)) if isinstance(schema, type) else value), None
