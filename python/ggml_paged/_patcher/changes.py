"""Writes a set of changes to a tree, all or not at all, or shows them as a patch."""

import contextlib
import difflib
import os
import re
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from .places import PatchError

# Maps a path within the tree to the file's new content, or to None if the file is to be removed.
Changes = Mapping[str, bytes | None]

_UNFINISHED = ".ggml-paged-new"


def content_of(path: Path) -> bytes | None:
    return path.read_bytes() if path.exists() else None


def lines_of(content: bytes | None) -> list[bytes]:
    """Splits into lines and keeps their endings. As in patch and git, only a line feed ends a line."""
    return re.findall(rb"[^\n]*\n|[^\n]+", content or b"")


def remove(tree: Path, name: str | Path) -> None:
    """Removes a file of the tree, and the folders that this leaves empty."""
    (tree / name).unlink(missing_ok=True)
    with contextlib.suppress(OSError):  # Removal stops at the first folder that is not empty.
        for folder in Path(name).parents[:-1]:
            (tree / folder).rmdir()


def _put(tree: Path, name: str, content: bytes | None) -> None:
    if content is None:
        remove(tree, name)
        return
    path = (tree / name).resolve()
    unfinished = path.with_name(path.name + _UNFINISHED)
    path.parent.mkdir(parents=True, exist_ok=True)
    try:
        unfinished.write_bytes(content)
        if path.exists():
            shutil.copymode(path, unfinished)
        unfinished.replace(path)
    finally:
        unfinished.unlink(missing_ok=True)


def write(tree: Path, changes: Changes) -> None:
    """Applies the changes. If a write fails or is interrupted, the earlier writes are undone."""
    before = {name: content_of(tree / name) for name in changes}
    begun = []
    try:
        for name, content in changes.items():
            begun.append(name)
            _put(tree, name, content)
    except BaseException as error:
        for name in reversed(begun):
            if before[name] is None:
                with contextlib.suppress(NotADirectoryError):
                    remove(tree, name)
            elif content_of(tree / name) != before[name]:
                _put(tree, name, before[name])
        if isinstance(error, OSError):
            raise PatchError(f"cannot write {begun[-1]}, so nothing was changed: {error.strerror}") from error
        raise


def as_patch(tree: Path, changes: Changes) -> Iterator[bytes]:
    """Yields the lines of a unified diff, for `git apply` or `patch -p1`."""
    for name, new in sorted(changes.items()):
        old = content_of(tree / name)
        old_name = os.fsencode("/dev/null" if old is None else f"a/{name}")
        new_name = os.fsencode("/dev/null" if new is None else f"b/{name}")
        for line in difflib.diff_bytes(difflib.unified_diff, lines_of(old), lines_of(new), old_name, new_name):
            yield line if line.endswith(b"\n") else line + b"\n\\ No newline at end of file\n"
