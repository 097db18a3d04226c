"""Reads worksheets, CSV and TSV as spreadsheets save them: with any usual separator, a title and empty rows."""

import collections
import csv
import dataclasses
import io
import itertools
import json
import re
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgumentError
from .chats import is_chat
from .containers import Sheet
from .known_shapes import prompt_names_among
from .names import IDS, OPTION_TYPES, OTHER_PROMPT_NAMES, field_name

SEPARATORS = ",\t;|"
NO_SEPARATOR = "\x1f"  # A table of one column is read with this, so that a comma stays in its cell.

# The header is sought among this many rows, within this many characters.
HEAD_ROWS, HEAD_CHARACTERS = 30, 1 << 20

PROMPT_NAMES = ("prompt", "messages")

# Excel's line that names the separator, and Markdown's fence around code, are not rows of the table.
_FENCE = "```"
_MARK = re.compile(rf"sep=.?|{_FENCE}\w*")

_TRUTHS = {"true": True, "yes": True, "1": True, "false": False, "no": False, "0": False}


@dataclass(frozen=True)
class Header:
    row: int  # The header's index among the rows that are not empty.
    line: int
    separator: str
    cells: list[str]
    fits_next_rows: bool
    rows_above: int  # Empty rows, and rows that match _MARK, are not counted.
    may_be_data: bool  # A row above it could be the header.

    @property
    def names(self) -> list[str]:
        return [field_name(cell) for cell in self.cells]

    @property
    def titles(self) -> list[str]:
        """The columns' names as they are written. One that is missing or repeated gets the column's number."""
        width = max(index for index, name in enumerate(self.names, 1) if name)
        cells = [cell.strip() for cell in self.cells[:width]]
        return [
            cell if cell and cell not in cells[:i] else f"{cell or 'column'} {i + 1}" for i, cell in enumerate(cells)
        ]

    @property
    def has_several_columns(self) -> bool:
        return sum(map(bool, self.names)) > 1


def _filled(cells: list[str]) -> int:
    return sum(bool(cell.strip()) for cell in cells)


def _rows(text: str | Sheet, separator: str, first_line: int = 1, **dialect: bool) -> Iterator[tuple[int, list[str]]]:
    """Yields each row from `first_line` on, with the number of the line on which it starts."""
    if isinstance(text, Sheet):
        yield from text.texts(first_line)
        return
    csv.field_size_limit(max(csv.field_size_limit(), len(text)))
    lines = (line.removeprefix("\ufeff") for line in io.StringIO(text, newline=None))
    below = itertools.islice(lines, first_line - 1, None)
    reader = csv.reader(below, delimiter=separator, **dialect)  # type: ignore[arg-type]
    number = first_line
    try:
        for cells in reader:
            yield number, cells
            number = first_line + reader.line_num
    except csv.Error as error:
        raise InvalidArgumentError(
            f'line {number}: a quote is out of place ({error}): quote the whole cell, and write a quote in it as ""'
        ) from None


def _headers(text: str | Sheet) -> Iterator[Header]:
    """Yields every row near the top that could be a header, under each separator."""
    is_sheet = isinstance(text, Sheet)
    head = text if isinstance(text, Sheet) else text[:HEAD_CHARACTERS].replace("\0", "")
    for separator in NO_SEPARATOR if is_sheet else SEPARATORS + NO_SEPARATOR:
        rows: list[tuple[int, list[str], int, bool]] = []
        above = widest_above = 0
        for line, cells in _rows(head, separator, skipinitialspace=True):
            if filled := _filled(cells):
                # This row may be data if a row at least as wide stands above it, with no empty row between. A row of
                # one cell may be data after any two rows, since those could be a header and its first record.
                rows.append((line, cells, above, widest_above >= filled or (filled == 1 and above > 1)))
            is_row = filled and not _MARK.fullmatch(cells[0])
            above, widest_above = (above + 1, max(widest_above, filled)) if is_row else (above, 0)
            if len(rows) == HEAD_ROWS:
                break
        for index, (line, cells, rows_above, may_be_data) in enumerate(rows):
            if (len(cells) > 1 or separator == NO_SEPARATOR) and not cells[0].strip().isdecimal():
                fits = [is_sheet or len(later) == len(cells) for _, later, _, _ in rows[index + 1 :]]
                yield Header(index, line, separator, cells, 2 * sum(fits) >= len(fits), rows_above, may_be_data)


def _is_name(cell: str) -> bool:
    return re.fullmatch(r"\s*(?!\d+\s*$)(?:[\w#.:()/-]+\s*){0,3}", cell[:41]) is not None and len(cell) <= 40


def find_header(text: str | Sheet, column: str | None, is_named_as_a_table: bool) -> Header | None:
    """Returns the row that names the column of prompts. The rows above it are a title.

    A line of prose can hold the word "prompt" between commas. So in a file that is not known to be a table, a header
    must consist of short names and fit the rows below it. It must also name "prompt" or be the first row.
    """
    wanted = {field_name(column)} if column else {*PROMPT_NAMES, *OTHER_PROMPT_NAMES}
    found = [header for header in _headers(text) if wanted & set(header.names)]
    if not is_named_as_a_table and not column:
        found = [header for header in found if _is_surely_a_header(header)]

    def order(header: Header) -> tuple[object, ...]:
        if header.has_several_columns:
            return not header.fits_next_rows, False, header.row
        is_other_name = header.names[0] not in PROMPT_NAMES
        return False, True, header.rows_above > 0, is_other_name, header.row, header.separator == NO_SEPARATOR

    best = min(found, key=order, default=None)
    if best and not best.has_several_columns and best.rows_above == 0 and best.names[0] not in PROMPT_NAMES:
        # A first row such as "Input" may as well be a title, if an empty row and "prompt" come next.
        for header in found:
            if header.rows_above == 1 and not header.may_be_data and header.names == ["prompt"]:
                return dataclasses.replace(header, may_be_data=True)
    return best


def _is_surely_a_header(header: Header) -> bool:
    if not header.has_several_columns:
        return header.row == 0 and header.names[0] == "prompt"
    is_expected = header.row == 0 or "prompt" in header.names
    return is_expected and header.fits_next_rows and all(map(_is_name, header.cells))


def looks_like_a_table(text: str) -> bool:
    """True if the first row is a header of short names. Unlike prose, it must have no space after its commas."""
    first_rows = (header for header in _headers(text) if header.row == 0 and header.has_several_columns)
    return any(h.fits_next_rows and all(map(_is_name, h.cells)) and not _is_padded(text, h) for h in first_rows)


def _is_padded(text: str | Sheet, header: Header) -> bool:
    _, cells = next(_rows(text, header.separator, header.line))
    return any(cell.startswith(" ") for cell in cells[1:])


def prompt_column(header: Header, column: str | None, option_columns: Collection[str]) -> str:
    """Returns the name of the column that holds the prompts. Raises an error if that is ambiguous."""
    choices = [(field_name(column),)] if column else [PROMPT_NAMES, OTHER_PROMPT_NAMES]
    candidates = next(found for names in choices if (found := [name for name in header.names if name in names]))
    if header.may_be_data and not column:
        raise InvalidArgumentError(
            f"line {header.line} has the cell {candidates[0]!r}, but a row above it could be the header: "
            "name the column of prompts with --column"
        )
    used = (*candidates, *IDS, *option_columns)
    if repeated := [name for name in header.names if header.names.count(name) > 1 and name in used]:
        raise InvalidArgumentError(f"two columns are named {repeated[0]!r}: rename one")
    if len(candidates := prompt_names_among(candidates)) > 1:
        raise InvalidArgumentError(
            f"the prompts could be in {' or '.join(map(repr, candidates))}: choose with --column"
        )
    return candidates[0]


def read_rows(
    text: str | Sheet, header: Header, column: str, option_columns: Collection[str], skipped: collections.Counter[str]
) -> Iterator[tuple[int, dict[str, Any], dict[str, Any], str | None]]:
    """Yields each row's line number, fields, cells by title, and fault, if any. Counts the others in `skipped`."""
    titles = header.titles
    names = header.names
    width = max(index for index, name in enumerate(names, 1) if name)
    above = itertools.takewhile(lambda row: row[0] < header.line, _rows(text, header.separator, skipinitialspace=True))
    skipped.update("rows above the header" if _filled(cells) else "empty rows" for _, cells in above)
    first_line = header.line + 1 + (0 if isinstance(text, Sheet) else "".join(header.cells).count("\n"))
    for number, cells in _rows(
        text, header.separator, first_line, strict=True, skipinitialspace=_is_padded(text, header)
    ):
        if not _filled(cells):
            skipped["empty rows"] += 1
            continue
        if cells == [_FENCE] and isinstance(text, str) and text.startswith(_FENCE):
            skipped["Markdown fences"] += 1
            continue
        if header.has_several_columns and _repeats_header(number, cells, names):
            skipped["repeats of the header"] += 1
            continue
        if header.separator == "\t":
            _refuse_merged_rows(number, cells, len(names))
        pairs = itertools.zip_longest(names, cells, fillvalue="")
        fields: dict[str, Any] = {name: cell for name, cell in pairs if name}
        fault = None
        if any(cell.strip() for cell in cells[width:]):
            remedy = "name every column" if isinstance(text, Sheet) else "quote a cell with a separator"
            fault = f"it has {len(cells)} cells but the header has {width}: {remedy}"
        try:
            for name in option_columns:
                fields[name] = _value_of(name, fields[name])
        except InvalidArgumentError as error:
            fault = fault or str(error)
        if column in ("messages", "conversations"):
            fields[column] = _chat_in(column, fields[column])
        own: list[Any] = text.rows[number - 1] if isinstance(text, Sheet) else cells
        yield number, fields, dict(zip(titles, itertools.chain(own, itertools.repeat(None)), strict=False)), fault


def _refuse_merged_rows(line: int, cells: list[str], width: int) -> None:
    """Raises an error if a quoted cell spans lines that each look like a whole row.

    Many programs write TSV with no quoting, so a quote at the start of a cell may be plain text. Lines that all begin
    with a tab are allowed, as indented text in one cell.
    """
    lines = "\t".join(cells).split("\n")
    rows = [text.split("\t") for text in lines if text.strip()]
    if all(len(row) == width for row in rows) and any(row[0] for row in rows[1:]):
        raise InvalidArgumentError(
            f"lines {line} to {line + len(lines) - 1} could each be a row, but a quote joins them into one: "
            'quote each cell that begins with a quote, and write a quote in it as "", '
            "or save the file as CSV or JSON Lines"
        )


def _repeats_header(line: int, cells: list[str], names: list[str]) -> bool:
    """True for the header of a second file that was joined to the first."""
    found = [field_name(cell) for cell in cells]
    if sorted(filter(None, found)) != sorted(filter(None, names)):
        return False
    if any(name != other for name, other in zip(names, found, strict=False)):
        raise InvalidArgumentError(f"line {line} repeats the header in another order: give the columns one order")
    return True


def _chat_in(column: str, cell: str) -> object:
    """Parses the chat in a cell. A column named "conversations" may also hold plain transcripts, which stay text."""
    value = _value_of(column, cell)
    return value if is_chat(value) or column == "messages" else cell


def _value_of(name: str, cell: str) -> object:
    """Parses a cell as the option `name`. A cell of the wrong type stays text, for `RecordReader` to refuse."""
    types, text = OPTION_TYPES.get(name, (list,)), cell.strip()
    if not (cell if str in types else text):
        return None
    if int in types and re.fullmatch(r"[+-]?(\d{1,18}[.,]?\d*|[.,]\d+)([eE][+-]?\d{1,2})?", text):
        if re.fullmatch(r"[+-]?[1-9]\d{0,2}[.,]\d{3}", text) and float not in types:
            raise InvalidArgumentError(f"{name} is {text!r}, which could mean thousands or not: write digits alone")
        return int(text) if text.lstrip("+-").isdecimal() else float(text.replace(",", "."))
    if bool in types:
        return _TRUTHS.get(text.casefold(), cell)
    if (dict in types or list in types) and text[:1] in ("[", "{"):
        try:
            return json.loads(text)
        except (ValueError, RecursionError):
            return cell
    return cell
