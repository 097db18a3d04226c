"""Writes answers as JSON Lines. An interrupted run can be resumed, and no run overwrites an unfinished job."""

import fcntl
import json
import os
import sys
import zlib
from pathlib import Path
from typing import BinaryIO

from .._errors import InvalidArgumentError
from .answers import Answer, holds_only_answers, is_failure, starts_of
from .checkpoint import Checkpoint, cannot_resume, draft_path, read_checkpoint, unfinished_path, write_checkpoint

_CHECKSUM_DIGITS = 8


def open_results(path: Path | None, resume: bool) -> "ResultFile | ResultStream":
    """Opens the output before any work is done. None stands for standard output."""
    is_stdout = path is None or is_same_file(path, 1)
    if path is not None and not is_stdout and (path.is_file() or not path.exists()):
        return ResultFile(path, resume)
    if resume:
        raise InvalidArgumentError("--resume needs -o, the file of the results so far")
    return ResultStream(None if is_stdout else path)


def is_same_file(path: Path, other: Path | str | int) -> bool:
    """True if `path` is the same file as `other`, which is a path or a file descriptor."""
    try:
        return os.path.samestat(path.stat(), os.stat(other))  # noqa: PTH116 - pathlib takes no descriptor
    except OSError:
        return False


def _line_of(answer: Answer) -> str:
    # json.dumps escapes all but printable ASCII, so no control character reaches a terminal.
    return json.dumps(answer, default=str) + "\n"


def _checksum_of(line: bytes) -> str:
    return f"{zlib.crc32(line):0{_CHECKSUM_DIGITS}x}"


class ResultStream:
    """Writes to a pipe or a device, or to standard output if `path` is None. None of these can be resumed."""

    is_resumable = False

    def __init__(self, path: Path | None) -> None:
        self.count = 0
        self.errors = 0
        self._file = None if path is None else path.open("w", encoding="utf-8")

    def add(self, answer: Answer, has_failed: bool) -> None:
        print(_line_of(answer), end="", file=self._file or sys.stdout, flush=True)
        self.count += 1
        self.errors += has_failed

    def close(self) -> None:
        if self._file is not None:
            self._file.close()


class ResultFile:
    """Writes to a file, which it keeps locked. The file is not changed until `resume`, or until an answer is added.

    saved: the checkpoint of the answers that the file holds, if they are to be resumed.
    checkpoint: identifies the job. The caller must set it before `resume` and `add`.
    is_resumable: true once that checkpoint has been written beside the file.
    """

    def __init__(self, path: Path, resume: bool) -> None:
        self.count = 0
        self.errors = 0
        self.path = Path(os.path.realpath(path)) if path.is_symlink() else path
        self.saved: Checkpoint | None = None
        self.checkpoint: Checkpoint = {}
        self._checksums = bytearray()
        self._unwritten: list[bytes] = []
        self.is_resumable = False
        self._is_new = not self.path.exists()
        self._file = _locked(self.path)
        self._has_old_answers = os.fstat(self._file.fileno()).st_size > 0
        try:
            self._require_room_for_checkpoint()
            if self._has_old_answers and resume:
                self.saved = read_checkpoint(self.path)
            elif self._has_old_answers and unfinished_path(self.path).exists():
                raise InvalidArgumentError(
                    f"{self.path} holds the answers of an unfinished job: go on with --resume, "
                    "or move or delete it to start again"
                )
            elif self._has_old_answers and not holds_only_answers(self.path):
                raise InvalidArgumentError(
                    f"{self.path} holds something other than answers, which would be lost: "
                    "choose another output, or move or delete it"
                )
        except BaseException:
            self.close()
            raise

    def resume(self, most: int) -> int:
        """Keeps up to `most` complete lines, and removes the rest. Returns how many complete lines it removed."""
        known = (self.saved or {}).get("checksums", "")
        lines = kept_bytes = 0
        with self.path.open("rb") as file:
            for index, line in enumerate(file):
                is_whole = line.endswith(b"\n")
                is_next = any(line.startswith(start) or start.startswith(line) for start in starts_of(index))
                checksum = known[index * _CHECKSUM_DIGITS : (index + 1) * _CHECKSUM_DIGITS]
                is_changed = is_whole and checksum not in ("", _checksum_of(line))
                if index == self.checkpoint["count"] or not is_next or is_changed:
                    cause = f"line {index + 1} is not as this job wrote it"
                    raise cannot_resume(self.path, cause, "remove that line and those after it" if index else "")
                lines += is_whole
                if is_whole and index < most:
                    self._count(line, is_failure(line))
                    kept_bytes += len(line)
        self._begin(kept_bytes)
        return lines - self.count

    def add(self, answer: Answer, has_failed: bool) -> None:
        """Appends an answer. Failures wait in memory until a prompt succeeds, if they would replace older answers."""
        self._unwritten.append(line := _line_of(answer).encode())
        self._count(line, has_failed)
        if not self.is_resumable:
            if has_failed and self._has_old_answers:
                return
            self._begin(0)
        self._file.writelines(self._unwritten)
        self._unwritten.clear()
        self._file.flush()

    def close(self) -> None:
        """Updates the checkpoint, unless the file was moved: another job may then be using its old name."""
        with self._file:
            if not is_same_file(self.path, self._file.fileno()):
                return
            if self.is_resumable:
                self._file.flush()
                self._save_checkpoint(self.count == self.checkpoint["count"] and not self._unwritten)
            elif self._is_new and not self._has_old_answers:
                self.path.unlink()

    def _count(self, line: bytes, has_failed: bool) -> None:
        self._checksums += _checksum_of(line).encode()
        self.count += 1
        self.errors += has_failed

    def _begin(self, kept_bytes: int) -> None:
        """Removes old lines before it writes the checkpoint, so that no crash leaves them under the new checkpoint."""
        if os.fstat(self._file.fileno()).st_size > kept_bytes:
            self._file.truncate(kept_bytes)
        self._save_checkpoint(is_finished=False)
        self.is_resumable = True

    def _save_checkpoint(self, is_finished: bool) -> None:
        os.fsync(self._file.fileno())
        write_checkpoint(self.path, self.checkpoint | {"checksums": self._checksums.decode()}, is_finished)

    def _require_room_for_checkpoint(self) -> None:
        try:
            draft_path(self.path).touch()
            draft_path(self.path).unlink()
        except OSError as error:
            raise InvalidArgumentError(
                f"cannot write a checkpoint beside {self.path}: {error.strerror}: "
                "choose another folder, or leave out -o and redirect standard output"
            ) from None


def _locked(path: Path) -> BinaryIO:
    """Opens the file for appending. The lock ends with the process, however that ends."""
    file = path.open("ab")
    try:
        fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        if is_same_file(path, file.fileno()):  # The run that held the lock may have removed its empty file.
            return file
        cause = "another run was writing it"
    except OSError as error:
        cause = "another run is writing it" if isinstance(error, BlockingIOError) else error.strerror or str(error)
    file.close()
    raise InvalidArgumentError(f"cannot lock {path}: {cause}: choose another output, or wait until it is free")
