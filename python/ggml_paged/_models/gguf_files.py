"""Chooses a model's GGUF files by llama.cpp's rules, in a Hugging Face repository or in a local cache."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from .._errors import ModelError

_PART = r"-(\d{5})-of-(\d{5})(?=\.gguf$)"
_NOT_A_MODEL = r"mmproj|imatrix|(^|/)(mtp|eagle3|dflash)-"
DEFAULT_TYPES = ("Q4_K_M", "Q8_0")


def parts_of(name: str) -> list[str]:
    """Returns the names of all parts of a split model, given that of any part. Any other name stands alone."""
    found = re.search(_PART, name)
    count = int(found[2]) if found else 0
    return [re.sub(_PART, f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)] or [name]


def first_part_of(path: Path) -> Path:
    """llama.cpp opens a split model by its first part. A lone file that only has such a name stays as it is."""
    first = path.with_name(parts_of(path.name)[0])
    return first if first.is_file() else path


def choose(names: Iterable[str], weight_type: str | None) -> str | None:
    """Returns the name of the file, or of the first part, whose name has the type as a word."""
    models = sorted(n for n in names if n.endswith(".gguf") and n == parts_of(n)[0] and not re.search(_NOT_A_MODEL, n))
    for wanted in [weight_type] if weight_type else DEFAULT_TYPES:
        for name in models:
            if re.search(rf"(^|[-./]){re.escape(wanted)}[.-]", name, re.IGNORECASE):
                return name
    return models[0] if models and not weight_type else None


def _cached_folders(repository: str) -> Iterator[tuple[Path, str]]:
    """Yields each folder that may hold the repository's files, with the start that their names have there.

    llama.cpp keeps downloads in Hugging Face's layout. Older versions kept them in one folder, under longer names.
    """
    from huggingface_hub import constants

    llama_cache = Path(os.environ.get("LLAMA_CACHE") or platformdirs.user_cache_dir("llama.cpp"))
    for cache in (llama_cache, Path(constants.HF_HUB_CACHE)):
        snapshots = (cache / f"models--{repository.replace('/', '--')}" / "snapshots").glob("*")
        yield from ((folder, "") for folder in sorted(snapshots, key=lambda path: -path.stat().st_mtime))
    yield llama_cache, f"{repository.replace('/', '_')}_"


def find_cached(repository: str, weight_type: str | None, file: str | None = None) -> Path | None:
    """Returns a model of which a cache holds all parts: `file` if that is given, and otherwise one of the type."""
    for folder, start in _cached_folders(repository):
        paths = folder.glob(f"{start}*.gguf") if start else folder.rglob("*.gguf")
        names = {path.relative_to(folder).as_posix().removeprefix(start) for path in paths if path.is_file()}
        whole = {name for name in names if names.issuperset(parts_of(name))}
        if (name := parts_of(file)[0] if file else choose(whole, weight_type)) in whole:
            return folder / f"{start}{name}"
    return None


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(repository, part)) for part in parts_of(file)]
    return paths[0]


def download_by_type(repository: str, weight_type: str | None) -> Path | None:
    """Returns None if the repository has no GGUF file at all."""
    from huggingface_hub import list_repo_files

    names = [name for name in list_repo_files(repository) if name.endswith(".gguf")]
    if not names:
        return None
    if (name := choose(names, weight_type)) is None:
        raise ModelError(f"{repository} has no model in {weight_type or 'GGUF'}, only {', '.join(names)[:1000]}")
    return download(repository, name)
