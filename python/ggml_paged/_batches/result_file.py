"""Writes results as JSON Lines, in such a way that a run which is cut short can be resumed.

Until the last result is written, the note OUT.unfinished describes the task, so that a different task cannot resume it.
"""

import json
import os
import sys
from contextlib import suppress
from pathlib import Path
from typing import Literal, TextIO

from .._errors import InvalidArgumentError
from .answers import Answer, is_failure, starts_of

NOTE_FORMAT = 2


def read_note(output: Path) -> dict[str, object] | None:
    """Returns None if the output has no note, or one that was cut short."""
    try:
        return dict(json.loads(Path(f"{output}.unfinished").read_bytes()))
    except (FileNotFoundError, ValueError, TypeError):
        return None


class ResultFile:
    """Writes to `path`, or to standard output if that is None. `task` is the content of the note."""

    def __init__(self, path: Path | None, task: dict[str, object]) -> None:
        self.count = 0
        self.errors = 0
        self._path = path
        self._task = task
        self._note = Path(f"{path}.unfinished")
        self._file: TextIO | None = None
        self._unwritten: list[str] = []
        self._keeps_old_file = path is not None and path.is_file() and path.stat().st_size > 0
        if path is not None:
            _require_writable(path)

    @property
    def is_resumable(self) -> bool:
        return self._file is not None and self._path is not None and self._path.is_file()

    def resume(self, prompts: int) -> None:
        """Counts the complete lines of an earlier run, and removes a last line that was only partly written."""
        if self._path is None or not self._path.is_file():
            return
        self._require_same_task(read_note(self._path))
        whole_bytes = 0
        with self._path.open("rb") as file:
            for line in file:
                is_next = any(line.startswith(start) or start.startswith(line) for start in starts_of(self.count))
                if self.count == prompts or not is_next:
                    raise InvalidArgumentError(
                        f"cannot resume: line {self.count + 1} of {self._path} is no result of these prompts"
                    )
                if line.endswith(b"\n"):
                    self.count += 1
                    self.errors += is_failure(line)
                    whole_bytes += len(line)
        os.truncate(self._path, whole_bytes)
        self._open(self._path, "a")

    def add(self, answer: Answer) -> None:
        self._keeps_old_file = False
        self._write(answer)

    def add_failure(self, answer: Answer) -> None:
        """Records a prompt that failed. An earlier run's file is not overwritten until some prompt succeeds."""
        self.errors += 1
        self._write(answer)

    def finish(self) -> None:
        if self.is_resumable:
            self._note.unlink(missing_ok=True)

    def close(self) -> None:
        if self._file is not None:
            self._file.close()

    def _write(self, record: dict[str, object]) -> None:
        # json.dumps escapes all but printable ASCII, so no control character reaches a terminal.
        self._unwritten.append(json.dumps(record) + "\n")
        self.count += 1
        if self._keeps_old_file:
            return
        if self._file is None and self._path is not None:
            self._open(self._path, "w")
        print("".join(self._unwritten), end="", file=self._file or sys.stdout, flush=True)
        self._unwritten.clear()

    def _open(self, path: Path, mode: Literal["a", "w"]) -> None:
        self._file = path.open(mode, encoding="utf-8")
        self._keeps_old_file = False
        if path.is_file() and not path.is_symlink():  # /dev/stdout is a symlink, and gets no note.
            with suppress(PermissionError):  # The folder may not allow a new file.
                self._note.write_text(json.dumps(self._task), encoding="utf-8")

    def _require_same_task(self, before: dict[str, object] | None) -> None:
        if before is None:
            return
        if changed := [name for name, value in self._task.items() if before.get(name) != value]:
            raise InvalidArgumentError(
                f"cannot resume: {self._path} was begun with other {' and '.join(changed)}: use the same, start again "
                f"without --resume, or delete {self._note} to go on regardless"
            )


def _require_writable(path: Path) -> None:
    """Checks before any work that the output can be written, and leaves no trace.

    A pipe is not opened, because its reader would take the close for the end of the output.
    """
    existed = os.path.lexists(path)
    if not path.is_fifo():
        path.open("a").close()
    if not existed:
        path.unlink()
