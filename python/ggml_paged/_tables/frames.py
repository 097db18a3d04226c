"""Reads columns from each kind of table, and adds columns to a copy of it. No table library is imported."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import numpy as np

from .._errors import InvalidArgumentError
from .template import text_of_cell

Columns = Mapping[str, list[Any]]


class Frame(Protocol):
    names: list[str]

    def column(self, name: str) -> list[Any]: ...

    def with_columns(self, columns: Columns) -> Any: ...


class _Pandas:
    def __init__(self, table: Any) -> None:
        self._table, self.names = table, list(map(str, table.columns))

    def column(self, name: str) -> list[Any]:
        cells = self._table.iloc[:, self.names.index(name)]
        return [None if is_missing else _plain(cell) for cell, is_missing in zip(cells, cells.isna(), strict=True)]

    def with_columns(self, columns: Columns) -> Any:
        table = self._table.copy(deep=False)
        for name, cells in columns.items():
            table[name] = cells
        return table


class _Polars:
    def __init__(self, table: Any) -> None:
        self._table, self.names = table, table.columns

    def column(self, name: str) -> list[Any]:
        return list(self._table[name].to_list())

    def with_columns(self, columns: Columns) -> Any:
        series = sys.modules["polars"].Series
        return self._table.with_columns(series(name, cells, strict=False) for name, cells in columns.items())


class _Arrow:
    def __init__(self, table: Any) -> None:
        self._table, self.names = table, table.column_names

    def column(self, name: str) -> list[Any]:
        return list(self._table.column(name).to_pylist())

    def with_columns(self, columns: Columns) -> Any:
        table = self._table
        for name, cells in columns.items():
            table = table.append_column(name, arrow_array(cells))
        return table


class _DataSet(_Arrow):
    """A Hugging Face data set."""

    def column(self, name: str) -> list[Any]:
        return list(self._table[name])

    def with_columns(self, columns: Columns) -> Any:
        table = self._table
        for name, cells in columns.items():
            table = table.add_column(name, arrow_array(cells))
        return table


class _Rows:
    def __init__(self, rows: Sequence[Mapping[str, Any]]) -> None:
        self._rows = rows
        self._keys = {str(key): key for row in rows for key in row}
        self.names = list(self._keys)

    def column(self, name: str) -> list[Any]:
        return [_plain(row.get(self._keys[name])) for row in self._rows]

    def with_columns(self, columns: Columns) -> Any:
        return [{**row, **{name: cells[i] for name, cells in columns.items()}} for i, row in enumerate(self._rows)]


class _ColumnsByName:
    def __init__(self, table: Mapping[str, Any]) -> None:
        self._table, self.names = table, list(table)

    def column(self, name: str) -> list[Any]:
        return list(map(_plain, self._table[name]))

    def with_columns(self, columns: Columns) -> Any:
        return {**self._table, **columns}


_KINDS: dict[tuple[str, str], Callable[[Any], Frame]] = {
    ("pandas", "DataFrame"): _Pandas,
    ("polars", "DataFrame"): _Polars,
    ("pyarrow", "Table"): _Arrow,
    ("pyarrow", "RecordBatch"): _Arrow,
    ("datasets", "Dataset"): _DataSet,
}


def frame_of(table: Any) -> Frame:
    for (module, name), kind in _KINDS.items():
        if isinstance(table, getattr(sys.modules.get(module), name, ())):
            return kind(table)
    if isinstance(table, list | tuple) and all(isinstance(row, Mapping) for row in table):
        return _Rows(table)
    if isinstance(table, Mapping) and all(map(_is_column, table.values())) and len({*map(len, table.values())}) == 1:
        return _ColumnsByName(table)
    raise InvalidArgumentError(
        f"the table is a {type(table).__name__}, but must be one of pandas, polars, Arrow or datasets, a list of "
        "dicts, or a dict of equally long columns"
    )


def arrow_array(cells: list[Any]) -> Any:
    """Returns the cells as an Arrow array. If they have no common type, they become text."""
    import pyarrow

    try:
        return pyarrow.array(cells)
    except (pyarrow.ArrowException, OverflowError):
        return pyarrow.array([None if cell is None else text_of_cell(cell) for cell in cells], pyarrow.string())


def _is_column(value: object) -> bool:
    return hasattr(value, "__len__") and not isinstance(value, str | bytes | Mapping)


def _plain(cell: Any) -> Any:
    """Turns numpy's arrays and numbers into Python's."""
    return cell.tolist() if isinstance(cell, np.ndarray | np.number | np.bool_) else cell
