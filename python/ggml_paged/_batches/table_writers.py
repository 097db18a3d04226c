"""Writes rows as CSV, TSV, JSON, Parquet or xlsx, one batch at a time. No text becomes a formula in a spreadsheet."""

import csv
import datetime
import io
import itertools
import json
import math
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import TooLargeError
from .._tables.template import text_of_cell
from .containers import COMPRESSIONS, library

_BATCH_ROWS = 4096
_MAX_XLSX_CHARACTERS = 32767


@dataclass(frozen=True)
class Rows:
    """A table that can be read more than once, without being held in memory.

    schema: the Arrow types of the columns that came from a Parquet file, or None.
    """

    names: list[str]
    read: Callable[[], Iterator[Mapping[str, Any]]]
    schema: Any = None

    def cells(self) -> Iterator[list[Any]]:
        return ([row.get(name) for name in self.names] for row in self.read())

    def batches(self) -> Iterator[list[list[Any]]]:
        cells = self.cells()
        return iter(lambda: list(itertools.islice(cells, _BATCH_ROWS)), [])


def open_text(path: Path, compression: str, encoding: str = "utf-8") -> io.TextIOWrapper:
    file = COMPRESSIONS[compression](path, "wb") if compression else path.open("wb")
    return io.TextIOWrapper(file, encoding, errors="replace", newline="")


def _not_a_formula(cell: object) -> str:
    """CSV has no types, so text that a spreadsheet would evaluate gets an apostrophe before it. A number needs none."""
    text = text_of_cell(cell)
    is_number = re.fullmatch(r"\s*[+-]?(\d[\d.,]*|[.,]\d+)([eE][+-]?\d+)?%?\s*", text) is not None
    return f"'{text}" if re.match(r"\s*[=+@-]", text) and not is_number else text


def _write_separated(rows: Rows, path: Path, compression: str, separator: str) -> None:
    """The byte-order mark makes Excel read UTF-8. All text is quoted, since Excel splits at ; in many countries."""

    def quoted(cell: object) -> object:
        return cell if isinstance(cell, int | float) and not math.isnan(cell) else _not_a_formula(cell)

    is_ascii = all(
        text_of_cell(cell).isascii() for cells in ([rows.names], rows.cells()) for row in cells for cell in row
    )
    with open_text(path, compression, "utf-8" if is_ascii else "utf-8-sig") as file:
        writer = csv.writer(file, delimiter=separator, quoting=csv.QUOTE_NONNUMERIC, escapechar=None)
        writer.writerow(map(_not_a_formula, rows.names))
        writer.writerows(map(quoted, cells) for cells in rows.cells())


def _write_json(rows: Rows, path: Path, compression: str) -> None:
    with open_text(path, compression) as file:
        file.write("[")
        for index, row in enumerate(rows.read()):
            file.write(f"{',' if index else ''}\n{json.dumps(row, default=str)}")
        file.write("\n]\n")


def _write_json_lines(rows: Rows, path: Path, compression: str) -> None:
    with open_text(path, compression) as file:
        file.writelines(json.dumps(row, default=str) + "\n" for row in rows.read())


def _write_parquet(rows: Rows, path: Path, _: str) -> None:
    """A first pass finds each column's type. A column whose cells have no common type becomes text."""
    pyarrow = library("pyarrow")
    given = {} if rows.schema is None else dict(zip(rows.schema.names, rows.schema.types, strict=True))
    types = {name: given.get(name, pyarrow.null()) for name in rows.names}
    as_text: set[str] = set()
    for batch in rows.batches():
        for name, cells in zip(rows.names, zip(*batch, strict=True), strict=True):
            try:
                if name not in given and name not in as_text:
                    both = [pyarrow.schema([(name, kind)]) for kind in (types[name], pyarrow.array(cells).type)]
                    types[name] = pyarrow.unify_schemas(both, promote_options="permissive").types[0]
            except (pyarrow.ArrowException, OverflowError, UnicodeError):
                as_text.add(name)
    as_text |= {name for name in types if "struct<>" in str(types[name])}  # Parquet has no struct without fields.
    schema = pyarrow.schema([(name, pyarrow.string() if name in as_text else types[name]) for name in rows.names])
    with library("pyarrow.parquet").ParquetWriter(
        path, schema.with_metadata(getattr(rows.schema, "metadata", None) or {})
    ) as writer:
        for batch in rows.batches():
            columns = [
                [None if cell is None else _valid(text_of_cell(cell)) for cell in cells] if name in as_text else cells
                for name, cells in zip(rows.names, zip(*batch, strict=True), strict=True)
            ]
            writer.write_batch(pyarrow.record_batch(list(map(pyarrow.array, columns, schema.types)), schema=schema))


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _write_xlsx(rows: Rows, path: Path, _: str) -> None:
    with library("xlsxwriter").Workbook(
        path, {"constant_memory": True, "remove_timezone": True, "use_zip64": True}
    ) as workbook:
        sheet = workbook.add_worksheet()
        dates = {
            kind: workbook.add_format({"num_format": layout})
            for kind, layout in {datetime.date: "yyyy-mm-dd", datetime.datetime: "yyyy-mm-dd hh:mm:ss"}.items()
        }
        for row, cells in enumerate(itertools.chain([rows.names], rows.cells())):
            for column, cell in enumerate(cells):
                if isinstance(cell, bool):
                    sheet.write_boolean(row, column, cell)
                elif isinstance(cell, int | float) and abs(cell) < 1e15:  # Excel would round a longer id.
                    sheet.write_number(row, column, cell)
                elif type(cell) in dates:
                    sheet.write_datetime(row, column, cell, dates[type(cell)])
                elif (text := _valid(text_of_cell(cell))) and _write_text(sheet, row, column, text) != 0:
                    raise TooLargeError(
                        f"row {row:,} does not fit a workbook, whose cells hold {_MAX_XLSX_CHARACTERS:,} characters in "
                        "16,384 columns"
                    )


def _write_text(sheet: Any, row: int, column: int, text: str) -> int:
    """XlsxWriter takes a text between <r> and </r> for its own markup, so such a text is written in three runs."""
    if text.startswith("<r>") and text.endswith("</r>"):
        return int(sheet.write_rich_string(row, column, text[0], text[1], text[2:]))
    return int(sheet.write_string(row, column, text))


WRITERS: dict[str, Callable[[Rows, Path, str], None]] = {
    ".csv": lambda rows, path, compression: _write_separated(rows, path, compression, ","),
    ".tsv": lambda rows, path, compression: _write_separated(rows, path, compression, "\t"),
    ".json": _write_json,
    ".jsonl": _write_json_lines,
    ".parquet": _write_parquet,
    ".xlsx": _write_xlsx,
}

# These formats hold the table with the answer's columns. The others hold the lines of output as they are.
TABLE_ENDINGS = (".csv", ".tsv", ".parquet", ".xlsx")
LIBRARIES = {".parquet": "pyarrow.parquet", ".zst": "pyarrow", ".xlsx": "xlsxwriter"}
