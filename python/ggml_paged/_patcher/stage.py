"""Makes a patched copy of llama.cpp for our own build or for --check, so that a user's tree is never written to."""

from collections.abc import Iterator
from pathlib import Path

from .changes import remove
from .hooks import FOLDER
from .tree import patched_files

# The build never reads these top-level folders. They are most of the tree, and may hold a user's models.
UNUSED_FOLDERS = {"benches", "docs", "media", "models"}


def _source_files(folder: Path, unused: set[Path]) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry in unused or entry.name.startswith(".") or entry.suffix == ".gguf":
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.is_symlink() and not (entry / "CMakeCache.txt").exists():
            yield from _source_files(entry, unused)


def stage(tree: Path, copy: Path, project: Path, server: bool = True) -> None:
    """Makes `copy` a patched copy of `tree`. Files that are already right keep their times, and are not recompiled."""
    patched = patched_files(tree, project, server)
    stale = {path for path in copy.rglob("*") if path.is_file()}
    # These folders may lie inside `tree`, when this project or its build folder is part of a fork.
    ours = {copy, copy.parent, project} - {tree}
    unused = {tree / name for name in (*UNUSED_FOLDERS, FOLDER)} | ours
    for name in {source.relative_to(tree).as_posix() for source in _source_files(tree, unused)} | patched.keys():
        content = patched[name] if name in patched else (tree / name).read_bytes()
        target = copy / name
        if target not in stale or target.read_bytes() != content:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        stale.discard(target)
    for path in stale:
        remove(copy, path.relative_to(copy))
