"""Works out the changes that add ggml-paged to a tree, or remove it. Nothing here writes to the tree."""

import contextlib
import hashlib
import json
import re
from pathlib import Path, PurePosixPath

from .changes import Changes, content_of, lines_of
from .hooks import FOLDER, HOOKS, LIBRARY_HOOKS, OPTIONAL_FOLDERS, SERVER_FOLDER
from .places import Hook, PatchError, Source
from .server_hooks import SERVER_HOOKS

MANIFEST = f"{FOLDER}/manifest.json"
MANIFEST_FORMAT = 1

# These files of the project are copied into a tree. The engine is left out, since a fork has programs of its own.
SOURCES = (
    "CMakeLists.txt",
    "LICENSE",
    "cmake/core.cmake",
    "cmake/hook-headers.cmake",
    "cmake/hooks.cmake",
    "cmake/isas.cmake",
    "cmake/patched-tree.cmake",
    "cmake/unity.cmake",
    "cmake/stubs/**/*",
    "ggml_paged/*.h",
    "cpp/*/**/*",
    "cuda/*",
    "cuda/hooks/*",
    "cuda/kernels/*",
)
_LEFT_OUT = ("ggml_paged/engine.h", "cpp/engine/*", "cpp/bench/*", "cpp/variants/*")

_MARKED = re.compile(rb"\S.* (//|#) ggml-paged\r?\n")


def _without_hooks(content: bytes) -> bytes:
    return b"".join(line for line in lines_of(content) if not _MARKED.search(line))


def _placed(hook: Hook, sources: dict[str, Source]) -> list[tuple[Hook, int]]:
    """Returns the hook with its place, or else its variants for older trees with theirs. An error names the hook."""
    try:
        return [(hook, sources[hook.file].place_of(hook))]
    except PatchError:
        with contextlib.suppress(PatchError, KeyError):
            if hook.instead:
                return [(other, sources[other.file].place_of(other)) for other in hook.instead]
        raise


def way_out(only_server: bool) -> str:
    """Says what to do about a tree that the patch does not fit."""
    if only_server:
        return "Only llama-server differs: to patch the libraries alone, add --no-server"
    return "Rebase the tree on a version of llama.cpp that docs/forks.md lists"


def left_out(tree: Path, server: bool) -> list[str]:
    """Returns a sentence for each feature that the patched tree goes without."""
    reasons = {folder: f"the tree has no {folder}" for folder in OPTIONAL_FOLDERS if not (tree / folder).exists()}
    if not server:
        reasons.setdefault(SERVER_FOLDER, "of --no-server")
    return [f"Left out, because {reason}: {OPTIONAL_FOLDERS[folder]}." for folder, reason in reasons.items()]


def _hooked_files(tree: Path, hooks: tuple[Hook, ...], missing: list[str]) -> dict[str, bytes]:
    """Removes any hooks from the files and places them afresh.

    That corrects the hooks of an older release, and hooks that a merge has moved. A message is added to `missing` for
    each hook that has no place.
    """
    sources = {
        name: Source(name, _without_hooks(content).decode(errors="surrogateescape"))
        for name in sorted({hook.file for hook in hooks})
        if (content := content_of(tree / name)) is not None
    }
    placed: list[tuple[Hook, int]] = []
    for hook in hooks:
        if hook.file not in sources:
            folder = PurePosixPath(hook.file).parent
            if not hook.only_if and (str(folder) not in OPTIONAL_FOLDERS or (tree / folder).exists()):
                missing.append(f"no place for the hook '{hook.name}': {hook.file} is missing")
        elif sources[hook.file].needs(hook):
            try:
                placed += _placed(hook, sources)
            except PatchError as error:
                missing.append(str(error))
    included = {hook.includes for hook, _ in placed}
    for hook, place in placed:
        if hook.name not in included:
            sources[hook.file].add(place, hook.code)
    return {name: source.with_hooks().encode(errors="surrogateescape") for name, source in sources.items()}


def _our_files(project: Path) -> dict[str, bytes]:
    paths = {path for pattern in SOURCES for path in project.glob(pattern)}
    paths -= {path for pattern in _LEFT_OUT for path in project.glob(pattern)}
    return {
        f"{FOLDER}/{path.relative_to(project).as_posix()}": path.read_bytes()
        for path in sorted(paths)
        if path.is_file() and not path.name.startswith(".")
    }


def _version_of(project: Path) -> str:
    (version,) = re.findall(r"project\(ggml-paged VERSION ([\d.]+)", (project / "CMakeLists.txt").read_text("utf-8"))
    return str(version)


def _digest(content: bytes) -> str:
    """Hashes a file with its line endings normalised, since git may convert them."""
    return hashlib.sha256(content.replace(b"\r\n", b"\n")).hexdigest()


def _require_llama_cpp(tree: Path) -> None:
    if not (tree / "src").is_dir() or not (tree / "include" / "llama.h").is_file():
        raise PatchError(f"{tree} is no llama.cpp source tree: it lacks src or include/llama.h")


def patched_files(tree: Path, project: Path, server: bool = True) -> dict[str, bytes]:
    """Returns the patched content of every file that the patch touches. `project` holds our sources."""
    _require_llama_cpp(tree)
    missing: list[str] = []
    hooked = _hooked_files(tree, LIBRARY_HOOKS, missing)
    libraries_fit = not missing
    if server:
        hooked |= _hooked_files(tree, SERVER_HOOKS, missing)
    if missing:
        raise PatchError(f"{'; '.join(missing)}. {way_out(only_server=libraries_fit)}")
    ours = _our_files(project)
    manifest = {
        "format": MANIFEST_FORMAT,
        "version": _version_of(project),
        "hooked": list(hooked),
        "added": {name: _digest(content) for name, content in ours.items()},
    }
    return ours | {MANIFEST: f"{json.dumps(manifest, indent=1)}\n".encode()} | hooked


def _read_manifest(tree: Path) -> tuple[list[str], dict[str, str]]:
    """Returns the names of the files that were given hooks, and the digests of the files that were added."""
    if (content := content_of(tree / MANIFEST)) is None:
        return [], {}
    try:
        manifest = json.loads(content)
        if manifest["format"] != MANIFEST_FORMAT:
            raise PatchError(f"{MANIFEST} has format {manifest['format']}: a later release of ggml-paged wrote it")
        hooked, added = list(manifest["hooked"]), dict(manifest["added"])
        paths = [PurePosixPath(name) for name in (*hooked, *added)]
        if any(path.is_absolute() or ".." in path.parts for path in paths):
            raise ValueError("it names a file outside the tree")
        if not all(name.startswith(f"{FOLDER}/") for name in added):
            raise ValueError(f"it claims a file outside {FOLDER}")
    except (ValueError, KeyError, TypeError) as error:
        raise PatchError(f"{MANIFEST} is damaged ({error}): remove the folder {FOLDER} and run this again") from None
    return hooked, added


def _changes(tree: Path, files: dict[str, bytes]) -> Changes:
    """Returns the changes after which the tree has `files`, and no other file or hook of ours."""
    were_hooked, were_added = _read_manifest(tree)
    wanted: dict[str, bytes | None] = {MANIFEST: None, **dict.fromkeys(were_added), **files}
    for name in {*were_hooked, *(hook.file for hook in HOOKS)} - files.keys():
        if (present := content_of(tree / name)) is not None:
            wanted[name] = _without_hooks(present)
    changes = {}
    for name, new in wanted.items():
        present = content_of(tree / name)
        if present is not None and name.startswith(f"{FOLDER}/"):
            if new is not None and _digest(present) == _digest(new):
                continue
            if name != MANIFEST and _digest(present) != were_added.get(name):
                raise PatchError(f"{name} has changes of yours, which would be lost: move it away and run this again")
        if new != present:
            changes[name] = new
    return changes


def to_patch(tree: Path, project: Path, server: bool = True) -> Changes:
    files = patched_files(tree, project, server)
    if not (tree / MANIFEST).exists() and any((tree / FOLDER).glob("*")):
        raise PatchError(f"{tree / FOLDER} is where our sources go, but the patch did not make it: move it away")
    return _changes(tree, files)


def to_revert(tree: Path) -> Changes:
    _require_llama_cpp(tree)
    return _changes(tree, {})
