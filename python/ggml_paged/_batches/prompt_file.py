"""Reads a file of prompts, and tells which format it has."""

import collections
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import Any, TypeVar

from .._errors import InvalidArgumentError, TooLargeError
from .._tables.template import Template
from . import containers, tables
from .chats import Chat
from .containers import MAX_PROMPTS, Sheet
from .json_layout import other_prompt_field, wrapped_records
from .names import OPTION_TYPES, OTHER_PROMPT_NAMES, PROMPT_FIELDS, field_name
from .records import BatchCall, Cells, Record, RecordReader, content_of

FORMATS = ("text", "json", "table")
_FORMAT_OF_SUFFIX = dict.fromkeys((".jsonl", ".ndjson", ".json"), "json") | dict.fromkeys(
    (".csv", ".tsv", ".tab"), "table"
)

_RECORD = r'(?i)^\s*\{.*"(' + "|".join([*PROMPT_FIELDS, *OTHER_PROMPT_NAMES, "custom_id", "turns"]) + r')"\s*:'
_RECORD_OF_FORMAT_1 = r'^\s*\{.*"(prompt|messages)"\s*:'

Lines = list[tuple[int, str]]
T = TypeVar("T")


@dataclasses.dataclass(frozen=True)
class PromptFile:
    """A file's records, and what else it holds.

    skipped: how many lines or rows were skipped, by kind, such as "empty rows".
    option_fields: the fields that were taken as options.
    ignored_fields: the fields that are neither prompts, ids nor options.
    arrow: a Parquet file's table, with the types of its columns.
    """

    records: list[Record]
    skipped: collections.Counter[str]
    option_fields: set[str] = dataclasses.field(default_factory=set)
    ignored_fields: set[str] = dataclasses.field(default_factory=set)
    arrow: Any = None

    @property
    def data_named_like_options(self) -> list[str]:
        return sorted(self.ignored_fields & OPTION_TYPES.keys())

    @property
    def dropped_replies(self) -> int:
        return sum(isinstance(r.content, Chat) and bool(r.content.dropped_replies) for r in self.records)


def read_prompts(
    name: str,
    form: str | None = None,
    column: str | None = None,
    option_columns: Collection[str] | None = None,
    *,
    template: Template | None = None,
    sheet: str | None = None,
    keeps_rows: bool = False,
) -> PromptFile:
    """Reads the file `name`, or standard input if that is "-". docs/batches.md has the rules.

    A bad record becomes a `Record` with an error, and only a fault of the whole file is raised.
    """
    is_data_set = template is not None or (column is not None and field_name(column) not in PROMPT_FIELDS)
    column = template.columns[0] if template else column
    reader = RecordReader(
        column, () if option_columns is None and is_data_set else option_columns, template, keeps_rows
    )
    skipped: collections.Counter[str] = collections.Counter()
    arrow = None
    with _naming(name):
        data, ending = containers.read_bytes(name)
        if containers.is_workbook(data):
            records = _worksheet(containers.read_workbook(data, sheet), reader, skipped)
        elif sheet is not None:
            raise InvalidArgumentError("it is no workbook: leave out --sheet")
        elif containers.is_parquet(data):
            records = _parquet(arrow := containers.read_parquet(data), reader)
        else:
            records = _records(*_decoded(data), ending, form or _FORMAT_OF_SUFFIX.get(ending), reader, skipped)
        records = _within_limits(records)
        if template and not any(isinstance(record.content, Cells) for record in records):
            raise InvalidArgumentError(f"{records[0].place}: {records[0].content}")
    if missing := sorted(set(option_columns or ()) - reader.found_options):
        raise InvalidArgumentError(f"{name} has no column or field {missing[0]!r}: take it out of --option-columns")
    if any(record.call for record in records):  # A bad line of a batch file is answered in that format too.
        records = [
            r if r.call or not isinstance(r.content, Exception) else dataclasses.replace(r, call=BatchCall())
            for r in records
        ]
    return PromptFile(records, skipped, reader.found_options, reader.ignored, arrow)


def read_as_format_1(name: str) -> PromptFile:
    """Reads the file as version 0.1.0 did, to resume its jobs: with no tables, ids or per-record options."""

    def read(place: str, value: object) -> Record:
        return Record(place, content_of(value if isinstance(value, dict) else {"prompt": value}, {}))

    with _naming(name):
        data, suffix = containers.read_bytes(name)
        text, lines = _decoded(data)
    if _FORMAT_OF_SUFFIX.get(suffix) != "json" and (suffix == ".txt" or not _are_records(lines, _RECORD_OF_FORMAT_1)):
        return PromptFile(_plain_lines(lines, read), _blank_lines(text, lines))
    return PromptFile(_json_lines(lines, read), _blank_lines(text, lines))


@contextmanager
def _naming(name: str) -> Iterator[None]:
    try:
        yield
    except InvalidArgumentError as error:
        raise type(error)(f"{name}: {error}") from None


def _worksheet(sheets: list[Sheet], reader: RecordReader, skipped: collections.Counter[str]) -> list[Record]:
    found = [(sheet, header) for sheet in sheets if (header := tables.find_header(sheet, reader.column, True))]
    if len(found) > 1:
        names = " or ".join(repr(sheet.name) for sheet, _ in found)
        raise InvalidArgumentError(f"the prompts could be in the sheet {names[:200]}: choose with --sheet")
    if sheets and not found:
        raise _no_header_error(reader, ", ".join(next(cells for _, cells in sheets[0].texts(1) if cells)))
    return _table(*found[0], reader, skipped) if found else []


def _parquet(table: Any, reader: RecordReader) -> list[Record]:
    """Its rows are read as JSON's records are, except that a column is data unless --option-columns names it."""
    reader.option_fields = reader.option_fields or ()
    rows = table.to_pylist()
    _choose_field(reader, rows)
    wanted = {field_name(reader.column)} if reader.column else {*PROMPT_FIELDS, "body"}
    if rows and wanted.isdisjoint(map(field_name, table.column_names)):
        raise _no_header_error(reader, ", ".join(table.column_names))
    return [reader.read(f"row {number}", row) for number, row in enumerate(rows, 1)]


def _no_header_error(reader: RecordReader, first_row: str) -> InvalidArgumentError:
    remedy = "Name the column with --column, or take each line as a prompt with --format text"
    return InvalidArgumentError(
        f"no header has a column named {reader.column or 'prompt'!r}; the first row is {first_row[:100]!r}. "
        + ("Mend the name in --template, or write a brace that is text as {{ or }}" if reader.template else remedy)
    )


def _blank_lines(text: str, lines: Lines) -> collections.Counter[str]:
    return +collections.Counter({"blank lines": sum(1 for _ in io.StringIO(text, newline=None)) - len(lines)})


def _records(
    text: str, lines: Lines, ending: str, form: str | None, reader: RecordReader, skipped: collections.Counter[str]
) -> list[Record]:
    column = reader.column
    if form == "text":
        skipped += _blank_lines(text, lines)
        return _plain_lines(lines, reader.read)
    is_named_text = form is None and ending == ".txt"
    starts_as_json = lines[0][1].lstrip()[0] in "[{"
    if form != "table" and not is_named_text:
        if starts_as_json and (items := _items_of_document(text, lines, form == "json", column)) is not None:
            _choose_field(reader, items)
            return [reader.read(f"item {number}", item) for number, item in enumerate(items[: MAX_PROMPTS + 1], 1)]
        if form == "json" or _are_records(lines, _RECORD) or (column and starts_as_json):
            skipped += _blank_lines(text, lines)
            _choose_field(reader, _values_of(lines))
            return _json_lines(lines, reader.read)
    if header := tables.find_header(text, column, form == "table"):
        return _table(text, header, reader, skipped)
    if form == "table" or column:
        raise _no_header_error(reader, lines[0][1])
    if _are_records(lines, _RECORD):
        raise InvalidArgumentError("it is named as text, but looks like JSON Lines: add --format json or --format text")
    if len(lines) > 2 and tables.looks_like_a_table(text):
        raise InvalidArgumentError(
            f"it looks like a table with the header {lines[0][1][:100]!r}: "
            "name the column of prompts with --column, or take each line as a prompt with --format text"
        )
    skipped += _blank_lines(text, lines)
    return _plain_lines(lines, reader.read)


def _choose_field(reader: RecordReader, values: Iterable[object]) -> None:
    """Takes a field such as "text" for the prompts, as if --column had named it. The first 1,000 records decide."""
    if reader.column is None and (field := other_prompt_field(itertools.islice(values, 1000))):
        reader.column, reader.option_fields = field, reader.option_fields or ()


def _values_of(lines: Lines) -> Iterator[object]:
    for _, line in lines:
        with suppress(ValueError, RecursionError):
            yield json.loads(line, strict=False)


def _decoded(data: bytes) -> tuple[str, Lines]:
    """Returns the text, and its lines that are not blank with their numbers.

    splitlines() would also split at a form feed or U+2028. Files that were concatenated may have a byte-order mark at
    the start of any line.
    """
    encoding = json.detect_encoding(data)
    try:
        # Both error handlers leave surrogates where the bytes are wrong, so that only those lines are lost.
        text = data.decode(encoding, "surrogateescape" if encoding.startswith("utf-8") else "surrogatepass")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidArgumentError(f"line {line}: not valid {error.encoding}: save the file as UTF-8") from None
    every = (line.removesuffix("\n").removeprefix("\ufeff") for line in io.StringIO(text, newline=None))
    lines = _within_limits(((number, line) for number, line in enumerate(every, 1) if line.strip()))
    if _holds_for_most(lines, "\0"):
        raise InvalidArgumentError("it holds NUL characters, so it is not text in UTF-8: save the file as UTF-8")
    return text, lines


def _within_limits(items: Iterable[T]) -> list[T]:
    listed = list(itertools.islice(items, MAX_PROMPTS + 1))
    if not listed:
        raise InvalidArgumentError("it holds no prompts")
    if len(listed) > MAX_PROMPTS:
        raise TooLargeError(f"it is past the limit of {MAX_PROMPTS:,} prompts: split it")
    return listed


def _holds_for_most(lines: Lines, pattern: str) -> bool:
    return 2 * sum(re.search(pattern, line) is not None for _, line in lines[:100]) > len(lines[:100])


def _are_records(lines: Lines, pattern: str) -> bool:
    return re.search(pattern, lines[0][1]) is not None or _holds_for_most(lines, pattern)


def _fault_of(text: str) -> InvalidArgumentError | None:
    if "\0" in text:
        return InvalidArgumentError("it holds a NUL character")
    if re.search("[\ud800-\udfff]", text):
        return InvalidArgumentError("not valid utf-8 text: save the file as UTF-8")
    return None


def _plain_lines(lines: Lines, read: Callable[[str, object], Record]) -> list[Record]:
    return [_with_fault(read(f"line {number}", line), _fault_of(line)) for number, line in lines]


def _with_fault(record: Record, fault: InvalidArgumentError | None) -> Record:
    return dataclasses.replace(record, content=fault) if fault else record


def _json_lines(lines: Lines, read: Callable[[str, object], Record]) -> list[Record]:
    def record_of(place: str, line: str) -> Record:
        try:
            record = read(place, json.loads(line, strict=False))  # Strict parsing would refuse a tab in a string.
        except (ValueError, RecursionError) as error:
            record = Record(place, InvalidArgumentError(f"not JSON: {getattr(error, 'msg', error)}"))
        return _with_fault(record, _fault_of(line))

    return [record_of(f"line {number}", line) for number, line in lines]


def _items_of_document(text: str, lines: Lines, is_named_json: bool, column: str | None) -> list[object] | None:
    """Returns the records of a file that is one JSON document, or None if it is not.

    A file of one line counts as JSON Lines if that line is an object or a list of token ids. So does a list of strings,
    unless the file's name or --format says that it is JSON.
    """
    try:
        document = json.loads(text, strict=False)
    except json.JSONDecodeError as error:
        if lines[0][1].strip() in ("[", "[{") or (is_named_json and lines[0][1].strip() == "{"):
            raise InvalidArgumentError(f"line {error.lineno}: not JSON: {error.msg}") from None
        return None
    except (ValueError, RecursionError):
        return None
    if isinstance(document, dict):
        if len(lines) == 1 and not (is_named_json or column or _are_records(lines, _RECORD)):
            return None
        if (items := wrapped_records(document, column)) is not None:
            return items
        return None if len(lines) == 1 else [document]
    if document and all(type(item) is int for item in document):
        return None if len(lines) == 1 else [document]
    return document if is_named_json or len(lines) > 1 or any(isinstance(item, dict) for item in document) else None


def _table(
    text: str | Sheet, header: tables.Header, reader: RecordReader, skipped: collections.Counter[str]
) -> list[Record]:
    options = reader.option_fields = [name for name in reader.option_fields or () if name in header.names]
    column = tables.prompt_column(header, reader.column, options)
    reader.column = None if column == "messages" else column
    used = {column, "id", *(map(field_name, reader.template.columns) if reader.template else ())}
    used |= {"input", "context"} if column == "instruction" else set()
    if repeated := [name for name in used if header.names.count(name) > 1]:
        raise InvalidArgumentError(f"two columns are named {repeated[0]!r}: rename one")
    records = []
    for number, fields, row, fault in tables.read_rows(text, header, column, options, skipped):
        if column == "messages":
            fields.pop("prompt", None)
        error = InvalidArgumentError(fault) if fault else _fault_of("".join(str(fields.get(name)) for name in used))
        place = f"{'row' if isinstance(text, Sheet) else 'line'} {number}"
        records.append(_with_fault(reader.read(place, fields, row), error))
    return records
