"""Lists the models that are kept on disk: our conversions, and their downloads in Hugging Face's cache."""

import os
import re
import shutil
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import platformdirs

from .resolve import cache_folder


@dataclass(frozen=True)
class Kept:
    """name: what `resolve_model` takes, such as "owner/name:F16". A folder's conversion has the name of its file."""

    name: str
    is_download: bool
    size: int
    paths: list[Path]

    def is_of(self, model: str) -> bool:
        """True if `model` is this name, or this name without its type."""
        return model.casefold() in (self.name.casefold(), self.name.casefold().partition(":")[0])

    def remove(self) -> None:
        for path in self.paths:
            if self.is_download:
                shutil.rmtree(path)
            else:
                path.unlink()


def kept_models() -> list[Kept]:
    """Other programs share Hugging Face's cache, so a download counts only if it has a GGUF file or was converted."""
    from huggingface_hub import constants, scan_cache_dir

    files: dict[str, list[Path]] = {}
    for path in sorted(cache_folder().glob("models-v*/*.gguf")):
        if found := re.fullmatch(r"(?:mmproj-)?(.+)-(\w+)", path.stem):
            files.setdefault(f"{found[1].replace('--', '/', 1)}:{found[2]}", []).append(path)
    kept = [Kept(name, False, sum(path.lstat().st_size for path in paths), paths) for name, paths in files.items()]
    repositories = scan_cache_dir(constants.HF_HUB_CACHE).repos if Path(constants.HF_HUB_CACHE).is_dir() else ()
    converted = {name.partition(":")[0] for name in files}
    for repository in repositories:
        has_gguf = any(file.file_name.endswith(".gguf") for each in repository.revisions for file in each.files)
        if repository.repo_type == "model" and (has_gguf or repository.repo_id in converted):
            kept.append(Kept(repository.repo_id, True, repository.size_on_disk, [repository.repo_path]))
    return sorted(kept, key=lambda model: model.name)


def _last_model_file() -> Path:
    return platformdirs.user_state_path("ggml-paged") / "last-model"


def remember_last_model(model: Path) -> None:
    """Records the user's own model for `ggml-paged bench`. A folder that cannot be written stops no command."""
    with suppress(OSError):
        _last_model_file().parent.mkdir(parents=True, exist_ok=True)
        _last_model_file().write_bytes(os.fsencode(model.absolute()))


def last_model() -> Path | None:
    """Returns the file that `serve` or `generate` last ran, if it is still there."""
    with suppress(OSError):
        model = Path(os.fsdecode(_last_model_file().read_bytes()))
        return model if model.is_file() else None
    return None
