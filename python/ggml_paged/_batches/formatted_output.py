"""An output in a format other than plain JSON Lines, which is written once every answer is there.

Meanwhile the answers go to OUT.jsonl, from which an interrupted job resumes.
"""

import json
import os
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from .._errors import InvalidArgumentError, TooLargeError
from .._tables.answer_columns import AnswerColumns
from . import answers
from .checkpoint import digest_of_files, draft_path, finished_path, unfinished_path
from .containers import endings_of, library
from .records import Record
from .table_writers import LIBRARIES, TABLE_ENDINGS, WRITERS, Rows

_UNWRITTEN_ENDINGS = (".xls", ".xlsm", ".ods", ".zip", ".feather", ".arrow")


def columns_of(records: Sequence[Record]) -> list[str]:
    return list(dict.fromkeys(name for record in records for name in record.row or ()))


class FormattedOutput:
    def __init__(self, path: Path) -> None:
        """Raises an error now, before any work is done, if the file cannot or must not be written."""
        self.path = Path(os.path.realpath(path))
        self.lines_path = path.with_name(f"{path.name}.jsonl")
        self._ending, self._compression = endings_of(path)
        self.is_table = self._ending in TABLE_ENDINGS
        if self._ending in _UNWRITTEN_ENDINGS or (self._compression and self._ending in LIBRARIES):
            raise InvalidArgumentError(f"cannot write the format of {path}: end its name in {', '.join(WRITERS)}")
        for ending in {self._ending, self._compression} & LIBRARIES.keys():
            library(LIBRARIES[ending])
        self._require_replaceable()

    @staticmethod
    def is_named_by(path: Path, resume: bool) -> bool:
        """Versions before 0.3.0 wrote JSON Lines under any name, and a job that they began goes on in that file."""
        ending, compression = endings_of(path)
        has_lines = path.exists() and (unfinished_path(path).exists() or (resume and finished_path(path).exists()))
        is_device = path.exists() and not path.is_file()
        return bool(compression or ending in {*WRITERS, *_UNWRITTEN_ENDINGS} - {".jsonl"}) and not (
            has_lines or is_device
        )

    def write(self, records: Sequence[Record], columns: AnswerColumns, has_schema: bool, arrow: Any) -> None:
        """Writes the file under another name first, so that it appears whole or not at all."""

        def lines() -> Iterator[dict[str, Any]]:
            with self.lines_path.open("rb") as file:
                yield from map(json.loads, file)

        def table() -> Iterator[Mapping[str, Any]]:
            for record, line in zip(records, lines(), strict=True):
                yield {**(record.row or {}), **answers.cells_of(line, columns, has_schema)}

        rows = Rows([], lines)
        if self.is_table:
            errors = [columns.error] if any(row[columns.error] for row in table()) else []
            rows = Rows([*columns_of(records), *columns.names, *errors], table, None if arrow is None else arrow.schema)
        self._require_replaceable()
        draft = draft_path(self.path)
        try:
            WRITERS.get(self._ending, WRITERS[".jsonl"])(rows, draft, self._compression)
            digests = [digest_of_files(path) for path in (draft, self.path) if path.exists()]
            self._digest_path().write_text(" ".join(digests), encoding="ascii")
            draft.replace(self.path)
        except TooLargeError as error:
            raise TooLargeError(f"cannot write {self.path}: {error}. The answers are in {self.lines_path}") from None
        finally:
            draft.unlink(missing_ok=True)

    def _digest_path(self) -> Path:
        return self.path.with_name(f".{self.path.name}.sha256")

    def _require_replaceable(self) -> None:
        """A file may be replaced only if this command wrote it, and nobody has changed it since."""
        if not self.path.exists() or self.path.stat().st_size == 0 or answers.holds_only_answers(self.path):
            return
        known = self._digest_path().read_bytes() if self._digest_path().exists() else b""
        if digest_of_files(self.path).encode() not in known:
            raise InvalidArgumentError(
                f"{self.path} holds something other than answers, or has been edited, and would be lost: "
                "choose another output, or move or delete it"
            )
