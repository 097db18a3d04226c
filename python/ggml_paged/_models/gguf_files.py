"""Chooses the GGUF files of a model, and not of its drafts or adapters, on Hugging Face or in a local cache."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import platformdirs

from .._errors import ModelError
from .gguf_header import read_header

_PART = r"-(\d{5})-of-(\d{5})(?=\.gguf$)"
DEFAULT_TYPES = ("Q4_K_M", "Q8_0")

# llama.cpp's converter names drafts and projectors in this way.
_SIDECAR_NAME = r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$"
# These words mark a file that goes beside a model. Whole models have them too, as in "Qwen3.5-9B-MTP-Q4_K_M.gguf".
_SIDECAR_WORD = (
    r"(?<![a-z])(mtp|nextn|eagle|dflash|dspark|medusa|imatrix|lora|adapter|vocab|vocoder|draft)(?:er|s)?(?![a-z])"
)
_SIDECAR_ARCHITECTURE = r"clip|eagle\d*|dflash|dspark|.*-assistant|controlvector|wavtokenizer-dec"


def parts_of(name: str) -> list[str]:
    """Returns the names of all parts of a split model, given that of any part. Any other name stands alone."""
    found = re.search(_PART, name)
    count = int(found[2]) if found else 0
    return [re.sub(_PART, f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)] or [name]


def first_part_of(path: Path) -> Path:
    """llama.cpp opens a split model by its first part. A lone file that only has such a name stays as it is."""
    first = path.with_name(parts_of(path.name)[0])
    return first if first.is_file() else path


def _sidecar_words(name: str, repository: str) -> set[str]:
    """A word that is part of the repository's own name says nothing about one of its files."""
    own = re.findall(_SIDECAR_WORD, repository.partition("/")[2].lower())
    return set(re.findall(_SIDECAR_WORD, name.lower())) - set(own)


def _candidates(names: Iterable[str], repository: str, weight_type: str | None) -> list[str]:
    """Returns the files, or the first parts, that may be the model by their names. The best comes first."""
    models = sorted(
        name
        for name in names
        if name.endswith(".gguf")
        and name == parts_of(name)[0]
        and not re.search(_SIDECAR_NAME, name, re.IGNORECASE)
        # A draft may be a small whole model, so only its name tells.
        and "draft" not in _sidecar_words(name, repository)
    )
    models = [name for name in models if not _sidecar_words(name, repository)] or models
    of_the_type = [
        name
        for wanted in ([weight_type] if weight_type else DEFAULT_TYPES)
        for name in models
        if re.search(rf"(^|[-./]){re.escape(wanted)}[.-]", name, re.IGNORECASE)
    ]
    return list(dict.fromkeys(of_the_type if weight_type else of_the_type + models))


def _is_model(path: Path, name: str, repository: str) -> bool:
    """Judges a file by its content. A damaged file with a model's name passes, so that llama.cpp says what is wrong."""
    headers = [header for part in parts_of(path.name) if (header := read_header(path.with_name(part)))]
    if len(headers) < len(parts_of(path.name)):
        return not _sidecar_words(name, repository)
    metadata = headers[0].metadata
    return (
        metadata.get("general.type", "model") == "model"
        and not re.fullmatch(_SIDECAR_ARCHITECTURE, str(metadata.get("general.architecture")))
        # A draft that reads its target's hidden states says which.
        and not any(key.endswith((".target_layers", ".target_hidden_size")) for key in metadata)
        # An MTP head has its model's architecture, but none of its first layers.
        and any("blk.0." in tensor for header in headers for tensor in header.tensors)
    )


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
        for name in whole & {parts_of(file)[0]} if file else _candidates(whole, repository, weight_type):
            if file or _is_model(folder / f"{start}{name}", name, repository):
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
    for name in _candidates(names, repository, weight_type):
        if _is_model(path := download(repository, name), name, repository):
            return path
    raise ModelError(
        f"{repository} has no model in {weight_type or 'GGUF'}, only {', '.join(names)[:1000]}. Drafts, adapters and "
        f"projectors do not count: choose another type, or name a file, as in {repository}/FILE.gguf"
    )
