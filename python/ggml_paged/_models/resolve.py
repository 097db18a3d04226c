"""Turns the name that a user gives for a model into the path of a GGUF file."""

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import platformdirs

from .._errors import ModelError
from .._paths import program_command
from . import gguf_files

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTED_TYPES = ("F16", "Q8_0", "F32")
WEIGHT_TYPES = (*CONVERTED_TYPES, "Q4_K_M")  # llama-quantize makes the others from F16.

# This is part of a converted file's path. Raise it when the converter's output changes, and let migration.py keep
# the older files that are still right.
CONVERSION_VERSION = 2

_REPOSITORY = r"\w[\w.-]*/\w[\w.-]*"


def cache_folder() -> Path:
    return Path(os.environ.get("GGML_PAGED_CACHE") or platformdirs.user_cache_dir("ggml-paged")).expanduser()


def resolve_model(model: str | os.PathLike[str]) -> Path:
    """Returns the path of the GGUF file for `model`, after downloading and converting it if that is needed.

    `model` is one of these:

    - a GGUF file, or any part of a split one;
    - a Hugging Face name, "owner/name", or a folder in that layout, of the Llama family. It is converted to F16, or to
      Q8_0, Q4_K_M or F32 with a suffix such as ":Q8_0";
    - a repository of GGUF files on Hugging Face, "owner/name" or "owner/name:Q5_K_M", as in llama.cpp's -hf;
    - a GGUF file on Hugging Face, "owner/name/file.gguf".

    Converted files are kept in $GGML_PAGED_CACHE, or else in the user's cache folder. Raises ModelError if the model
    cannot be found or converted.
    """
    given = os.fspath(model)
    if not given:
        raise ModelError("the model's name is empty")
    if os.path.isfile(path := os.path.expanduser(given)):  # noqa: PTH111, PTH113 - pathlib raises on odd names
        return gguf_files.first_part_of(Path(path))
    name, weight_type = _split_weight_type(path)
    if os.path.isdir(name):  # noqa: PTH112
        return _converted_folder(Path(name), _convertible(name, weight_type))
    if isinstance(model, str) and not os.path.isdir(name.partition("/")[0]):  # noqa: PTH112
        if in_repository := re.fullmatch(rf"({_REPOSITORY})/(.+\.gguf)", given):
            return _downloaded_file(in_repository[1], in_repository[2])
        if re.fullmatch(_REPOSITORY, name) and not name.lower().endswith(".gguf"):
            return _from_repository(name, weight_type)
    raise ModelError(
        f"cannot load the model {given}: there is no such file, and it is no Hugging Face name like {DEFAULT_MODEL}"
    )


def _split_weight_type(model: str) -> tuple[str, str | None]:
    found = re.fullmatch(r"(.+):([\w-]+)", model)
    return (model, None) if found is None else (found[1], found[2])


def _convertible(name: str, weight_type: str | None) -> str:
    chosen = (weight_type or WEIGHT_TYPES[0]).upper()
    if chosen not in WEIGHT_TYPES:
        raise ModelError(
            f"cannot convert {name} to {weight_type}: choose among {', '.join(WEIGHT_TYPES)}, or use llama-quantize"
        )
    return chosen


@contextmanager
def _downloading(name: str) -> Iterator[None]:
    try:
        yield
    except ModelError:
        raise
    except Exception as error:  # huggingface_hub passes on the errors of whichever HTTP library it uses.
        cause = str(error).strip().partition("\n")[0]
        raise ModelError(f"cannot download the model {name} from Hugging Face: {cause}") from error


def _downloaded_file(repository: str, file: str) -> Path:
    try:
        with _downloading(f"{repository}/{file}"):
            return gguf_files.download(repository, file)
    except ModelError:
        if cached := gguf_files.find_cached(repository, None, file):
            return cached
        raise


def _from_repository(name: str, weight_type: str | None) -> Path:
    """Converts the repository's checkpoint if it can, and otherwise takes one of the repository's GGUF files.

    A repository whose name ends in GGUF is taken to have no checkpoint, so its cached files need no network.
    """
    has_only_gguf = name.upper().endswith("GGUF")
    if has_only_gguf and (cached := gguf_files.find_cached(name, weight_type)):
        return cached
    try:
        return _converted_repository(name, _convertible(name, weight_type))
    except ModelError as conversion_error:
        if not has_only_gguf and (cached := gguf_files.find_cached(name, weight_type)):
            return cached
        try:
            with _downloading(name):
                downloaded = gguf_files.download_by_type(name, weight_type)
        except ModelError as download_error:
            is_unreachable = download_error.__cause__ is not None and not has_only_gguf
            raise (conversion_error if is_unreachable else download_error) from None
        if downloaded is None:
            raise
        return downloaded


def _download_checkpoint(name: str, weights: Sequence[str] = ()) -> Path:
    """Returns a folder with the repository's small files, and with the files that match the patterns in `weights`."""
    from huggingface_hub import snapshot_download

    from .convert import SMALL_FILES

    with _downloading(name):
        return Path(snapshot_download(name, allow_patterns=[*SMALL_FILES, *weights]))


def _converted_repository(name: str, weight_type: str) -> Path:
    target = _target(name.replace("/", "--"), weight_type)
    if target.is_file():
        return _followed(target)
    from huggingface_hub import hf_hub_download

    from . import migration
    from .convert import check_small_files, explaining
    from .weights import weight_patterns

    old = _first_version(target)
    if old.is_file() and migration.is_known_right(old, name):
        return _keep(old, target)
    try:
        with _downloading(name):
            hf_hub_download(name, "config.json")  # A repository of GGUF files fails here.
        folder = _download_checkpoint(name)
        # Refuse an unsupported model before downloading gigabytes of weights.
        check_small_files(folder, name)
        if old.is_file() and migration.is_right(old, folder, name, has_weights=False):
            return _keep(old, target)
        with explaining(name):
            weights = weight_patterns(folder)
        _convert_into(target, _download_checkpoint(name, weights), name, weight_type)
    except ModelError as error:
        if not old.is_file():
            raise
        raise ModelError(
            f"{error}. A version before 0.3.0 converted it into {old}, which could give wrong tokens, and so is used "
            "only once it has been checked against the repository's files"
        ) from error
    return target


def _converted_folder(folder: Path, weight_type: str) -> Path:
    folder = folder.resolve()
    target = _target(_stem(folder, [*folder.iterdir(), *folder.glob("additional_chat_templates/*")]), weight_type)
    if target.is_file():
        return _followed(target)
    from . import migration

    old = _first_version(_target(_stem(folder, folder.iterdir()), weight_type))
    if old.is_file() and migration.is_right(old, folder, str(folder), has_weights=True):
        return _keep(old, target)
    _convert_into(target, folder, str(folder), weight_type)
    return target


def _stem(folder: Path, paths: Iterable[Path]) -> str:
    """Returns a name for the folder's conversion that changes with any of the files in `paths`."""
    files = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in paths if file.is_file())
    return f"{folder.name}-{hashlib.sha256(repr((folder, files)).encode()).hexdigest()[:12]}"


def _target(stem: str, weight_type: str) -> Path:
    return cache_folder() / f"models-v{CONVERSION_VERSION}" / f"{stem}-{weight_type}.gguf"


def _first_version(target: Path) -> Path:
    return cache_folder() / "models-v1" / target.name


def _keep(old: Path, target: Path) -> Path:
    """Links `target` to an older conversion that has passed its check, so that the check runs only once."""
    with suppress(OSError):
        target.parent.mkdir(exist_ok=True)
        target.symlink_to(os.path.relpath(old, target.parent))
    return old


def _followed(target: Path) -> Path:
    """Returns the older conversion that `target` links to, or `target` itself if it is no link."""
    return Path(os.path.normpath(target.parent / target.readlink())) if target.is_symlink() else target


def _quantise(source: Path, target: Path, name: str, weight_type: str) -> None:
    command = program_command("llama-quantize", [source, target, weight_type])
    done = subprocess.run(command, capture_output=True, text=True, errors="replace", check=False)
    if done.returncode != 0:
        raise ModelError(f"cannot quantise the model {name} to {weight_type}:\n{done.stderr[-500:]}")


def _convert_into(target: Path, folder: Path, name: str, weight_type: str) -> None:
    """Converts in a temporary folder, so that `target` appears whole or not at all."""
    from .convert import convert

    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix="converting-") as scratch:
            if weight_type in CONVERTED_TYPES:
                convert(folder, Path(scratch, target.name), name, weight_type)
            else:
                convert(folder, Path(scratch, "F16.gguf"), name, "F16")
                _quantise(Path(scratch, "F16.gguf"), Path(scratch, target.name), name, weight_type)
            Path(scratch, target.name).replace(target)
    except OSError as error:
        raise ModelError(f"cannot convert the model {name} into {target.parent}: {error}") from error
