"""Chooses the GGUF files of a model, and not of its drafts or adapters, on Hugging Face or in a local cache."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from .._errors import ModelError
from .gguf_header import read_header

_PART = r"-(\d{5})-of-(\d{5})(?=\.gguf$)"
DEFAULT_TYPES = ("Q4_K_M", "Q8_0")

# llama.cpp's converter names drafts and projectors in this way.
_SIDECAR_NAME = r"mmproj|(^|/)(mtp|eagle3|dflash|dspark)-[^/]*$"
# These words suggest a sidecar: a file that is loaded beside a model, such as a draft or an adapter. Whole models can
# have them too, as in "Qwen3.5-9B-MTP-Q4_K_M.gguf".
_SIDECAR_WORD = (
    r"(?<![a-z])(mtp|nextn|eagle|dflash|dspark|medusa|imatrix|lora|adapter|vocab|vocoder|draft)(?:er|s)?(?![a-z])"
)
_SIDECAR_ARCHITECTURE = r"clip|eagle\d*|dflash|dspark|.*-assistant|controlvector|wavtokenizer-dec"


def parts_of(name: str) -> list[str]:
    """Returns the names of all parts of a split model, given any part's name. For another file, returns [name]."""
    found = re.search(_PART, name)
    count = int(found[2]) if found else 0
    return [re.sub(_PART, f"-{part:05}-of-{count:05}", name) for part in range(1, count + 1)] or [name]


def first_part_of(path: Path) -> Path:
    """Returns the first part of a split model, by which llama.cpp opens it, or `path` if there is no such file."""
    first = path.with_name(parts_of(path.name)[0])
    return first if first.is_file() else path


def _sidecar_words(name: str, repository: str) -> set[str]:
    """Returns the words in a file's name that suggest a draft or an adapter, except those in the repository's name."""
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
        # A draft model can be an ordinary small model, so only its name shows that it is a draft.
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
    """True if the file's content is a model's. A damaged file is judged by its name, for llama.cpp to report."""
    headers = [header for part in parts_of(path.name) if (header := read_header(path.with_name(part)))]
    if len(headers) < len(parts_of(path.name)):
        return not _sidecar_words(name, repository)
    metadata = headers[0].metadata
    return (
        metadata.get("general.type", "model") == "model"
        and not re.fullmatch(_SIDECAR_ARCHITECTURE, str(metadata.get("general.architecture")))
        # These keys belong to a draft model that reads the hidden states of its target model.
        and not any(key.endswith((".target_layers", ".target_hidden_size")) for key in metadata)
        # An MTP head has its model's architecture, but none of its first layers.
        and any("blk.0." in tensor for header in headers for tensor in header.tensors)
    )


def _cached_revisions(repository: str) -> Iterator[dict[str, Path]]:
    """Yields the files of each cached revision of the repository by name, with the newest revision first.

    llama.cpp downloads into Hugging Face's cache, or into one of the same layout at $LLAMA_CACHE.
    """
    from huggingface_hub import constants, scan_cache_dir

    for cache in filter(os.path.isdir, (os.environ.get("LLAMA_CACHE", ""), constants.HF_HUB_CACHE)):
        found = [
            repo for repo in scan_cache_dir(cache).repos if (repo.repo_type, repo.repo_id) == ("model", repository)
        ]
        for revision in sorted((r for repo in found for r in repo.revisions), key=lambda r: -r.last_modified):
            yield {f.file_path.relative_to(revision.snapshot_path).as_posix(): f.file_path for f in revision.files}


def find_cached(repository: str, weight_type: str | None, file: str | None = None) -> Path | None:
    """Returns the cached `file`, or with no `file` a cached model of `weight_type`. All its parts must be cached."""
    for paths in _cached_revisions(repository):
        whole = {name for name in paths if paths.keys() >= set(parts_of(name))}
        for name in whole & {parts_of(file)[0]} if file else _candidates(whole, repository, weight_type):
            if file or _is_model(paths[name], name, repository):
                return paths[name]
    return None


def best_projector(names: Iterable[str]) -> str | None:
    """Returns the name of the vision projector among a repository's files, in F16 if there is a choice."""
    projectors = [name for name in names if re.search(r"mmproj.*\.gguf$", name, re.IGNORECASE)]
    return min(projectors, key=lambda name: (not re.search(r"(?i)\bfp?16\b", name), name), default=None)


def download(repository: str, file: str) -> Path:
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(repository, part)) for part in parts_of(file)]
    return paths[0]


def download_by_type(repository: str, weight_type: str | None) -> Path | None:
    """Downloads the repository's model of this type. Returns None if the repository has no GGUF file at all."""
    from huggingface_hub import list_repo_files

    names = [name for name in list_repo_files(repository) if name.endswith(".gguf")]
    if not names:
        return None
    for name in _candidates(names, repository, weight_type):
        if _is_model(path := download(repository, name), name, repository):
            if projector := best_projector(names):
                download(repository, projector)
            return path
    raise ModelError(
        f"{repository} has no model in {weight_type or 'GGUF'}, only {', '.join(names)[:1000]}. Drafts, adapters and "
        f"projectors do not count: choose another type, or name a file, as in {repository}/FILE.gguf"
    )
