"""Opens what is not plain text: compressed files, Parquet files and xlsx workbooks."""

import bz2
import datetime
import gzip
import importlib
import io
import lzma
import sys
import zipfile
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import Error, InvalidArgumentError, TooLargeError, UnsupportedError
from .._tables.template import text_of_cell

MAX_FILE_BYTES = 256 << 20
MAX_PROMPTS = 1_000_000

# A workbook's XML is several times as large as its cells.
_XML_FACTOR = 4
_MAX_CELLS = 64 * MAX_PROMPTS


def library(name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        raise UnsupportedError(
            f'Parquet, xlsx and zstd files need {name}: run `pip install ".[tables]"` in ggml-paged\'s checkout'
        ) from None


def _open_zstd(path: Path, mode: str) -> Any:
    pyarrow = library("pyarrow")
    return (pyarrow.input_stream if mode == "rb" else pyarrow.output_stream)(str(path), "zstd")


COMPRESSIONS: dict[str, Callable[[Path, str], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _open_zstd,
}


def endings_of(name: str | Path) -> tuple[str, str]:
    """Returns the endings of a file's format and of its compression: ".csv" and ".gz" for "a.CSV.gz"."""
    path = Path(str(name).lower())
    return (Path(path.stem).suffix, path.suffix) if path.suffix in COMPRESSIONS else (path.suffix, "")


@contextmanager
def _reading(kind: str) -> Iterator[None]:
    try:
        yield
    except (Error, FileNotFoundError, PermissionError):
        raise
    except Exception as error:  # Each library has errors of its own for a damaged file.
        raise InvalidArgumentError(f"it cannot be read as {kind}: {str(error)[:200]}") from None


def _require_size(size: int, factor: int = 1) -> None:
    if size > (limit := factor * MAX_FILE_BYTES):
        raise TooLargeError(f"it is past the limit of {limit >> 20} MiB: split it")


def read_bytes(name: str) -> tuple[bytes, str]:
    """Returns what the file holds once it is decompressed, and the ending of its format. "-" is standard input."""
    ending, compression = endings_of(name)
    if compression:
        with _reading(compression), COMPRESSIONS[compression](Path(name), "rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    elif ending == ".zip":
        with _reading(ending), zipfile.ZipFile(name) as archive:
            members = [m for m in archive.namelist() if not m.endswith("/") and not Path(m).name.startswith(".")]
            if len(members) != 1:
                raise InvalidArgumentError(f"it holds {len(members)} files, not one: unpack it")
            with archive.open(members[0]) as file:
                data, ending = file.read(MAX_FILE_BYTES + 1), Path(members[0]).suffix.lower()
    else:
        with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
            data = file.read(MAX_FILE_BYTES + 1)
    _require_size(len(data))
    if data.startswith((b"\x1f\x8b", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")) or data[:3] + data[4:10] == b"BZh1AY&SY":
        raise InvalidArgumentError(f"it is compressed: decompress it, or end its name in {' or '.join(COMPRESSIONS)}")
    if data.startswith(b"\xd0\xcf\x11\xe0"):
        raise InvalidArgumentError("it is an old or encrypted workbook: save it as CSV, or as xlsx with no password")
    return data, ending


def is_parquet(data: bytes) -> bool:
    return data.startswith(b"PAR1")


def is_workbook(data: bytes) -> bool:
    return data.startswith(b"PK\3\4")


def read_parquet(data: bytes) -> Any:
    """Returns an Arrow table. It is read in batches, since a small file can hold a huge table."""
    pyarrow, parquet = library("pyarrow"), library("pyarrow.parquet")
    with _reading("Parquet"):
        file = parquet.ParquetFile(io.BytesIO(data))
        if file.metadata.num_rows > MAX_PROMPTS:
            raise TooLargeError(f"it is past the limit of {MAX_PROMPTS:,} prompts: split it")
        batches, size = [], 0
        for batch in file.iter_batches(1024):
            _require_size(size := size + batch.nbytes)
            batches.append(batch)
        return pyarrow.Table.from_batches(batches, file.schema_arrow)


@dataclass(frozen=True)
class Sheet:
    """A worksheet's cells, which keep their types. An empty cell is None."""

    name: str
    rows: list[list[object]]

    def texts(self, first_line: int) -> Iterator[tuple[int, list[str]]]:
        for number in range(first_line, len(self.rows) + 1):
            yield number, list(map(text_of_cell, self.rows[number - 1]))


def read_workbook(data: bytes, only: str | None) -> list[Sheet]:
    """Returns the sheet named `only`, or else each visible sheet that is not empty."""
    openpyxl = library("openpyxl")
    with _reading("an xlsx workbook, so save it as CSV or xlsx"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            _require_size(sum(member.file_size for member in archive.infolist()), _XML_FACTOR)
        with (
            closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)) as values,
            closing(openpyxl.load_workbook(io.BytesIO(data), read_only=True)) as formulas,
        ):
            names = [sheet.title for sheet in values.worksheets if only or sheet.sheet_state == "visible"]
            chosen = [name for name in names if only is None or name.casefold() == only.casefold()]
            if not chosen:
                raise InvalidArgumentError(f"it has no sheet {only!r}, only {', '.join(map(repr, names))[:200]}")
            sheets = [_sheet(values[name], formulas[name]) for name in chosen]
    return [sheet for sheet in sheets if any(sheet.rows)]


def _sheet(values: Any, formulas: Any) -> Sheet:
    """A formula counts as the value that was saved with it. Some programs save none."""
    for sheet in (values, formulas):
        sheet.reset_dimensions()  # Some programs write a wrong size, at which openpyxl would stop reading.
    unescape, rows, count = library("openpyxl.utils.escape").unescape, [], 0
    for cells, written in zip(values.iter_rows(), formulas.iter_rows(), strict=True):
        if (count := count + len(cells) + 1) > _MAX_CELLS:
            raise TooLargeError(f"it is past the limit of {_MAX_CELLS:,} cells: split it")
        for cell, formula in zip(cells, written, strict=True):
            if formula.data_type == "f" and cell.value is None and cell.data_type != "str":
                raise InvalidArgumentError(
                    f"the cell {formula.coordinate} has a formula with no saved value: open the workbook and save it, "
                    "or write the cell as text"
                )
        row = [unescape(cell.value) if isinstance(cell.value, str) else _as_shown(cell) for cell in cells]
        while row and row[-1] is None:
            row.pop()
        rows.append(row)
    return Sheet(values.title, rows)


def _as_shown(cell: Any) -> object:
    """Excel keeps a date as a time at midnight, and shows 15 digits of a number."""
    value = cell.value
    if isinstance(value, datetime.datetime) and value.time() == datetime.time():
        return value.date()
    if isinstance(value, float):
        return int(value) if value.is_integer() and abs(value) < 1e15 else float(f"{value:.15g}")
    return value
