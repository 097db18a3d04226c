"""Turns the name that a user gives for a model into the path of a GGUF file."""

import hashlib
import os
import re
import subprocess
import tempfile
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

import platformdirs

from .._errors import ModelError
from .._paths import program_command
from . import gguf_files, llama_converter
from .hub import download_files, downloading
from .llama_converter import NeedsLlamaConverterError

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
CONVERTED_TYPES = ("F16", "Q8_0", "F32")
# llama-quantize makes these from F16. Its other types need an importance matrix.
_QUANTISED_TYPES = (
    "Q2_K Q3_K_S Q3_K_M Q3_K_L IQ3_S IQ3_M Q4_0 Q4_1 IQ4_NL IQ4_XS Q4_K_S Q4_K_M Q5_0 Q5_1 Q5_K_S Q5_K_M Q6_K"
)
WEIGHT_TYPES = (*CONVERTED_TYPES, "BF16", *_QUANTISED_TYPES.split())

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
    - a Hugging Face name, "owner/name", or a folder in that layout. It is converted to F16, or to another type with a
      suffix such as ":Q4_K_M". A model outside the Llama family needs the extra `convert`;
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


def projector_of(model: Path) -> Path | None:
    """Returns the vision projector that `resolve_model` converted or downloaded with this file, if there is one."""
    if (converted := _projector_beside(model)).is_file():
        return converted
    # Hugging Face's cache has each revision of a repository in models--OWNER--NAME/snapshots/REVISION.
    for folder in model.parents:
        if folder.parent.name == "snapshots" and folder.parent.parent.name.startswith("models--"):
            best = gguf_files.best_projector(str(path.relative_to(folder)) for path in folder.rglob("*.gguf"))
            return None if best is None else folder / best
    return None


def _projector_beside(model: Path) -> Path:
    return model.with_name(f"mmproj-{model.name}")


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


def _downloaded_file(repository: str, file: str) -> Path:
    try:
        with downloading(f"{repository}/{file}"):
            return gguf_files.download(repository, file)
    except ModelError:
        if cached := gguf_files.find_cached(repository, None, file):
            return cached
        raise


def _from_repository(name: str, weight_type: str | None) -> Path:
    """Tries our own converter, then the repository's GGUF files, and then llama.cpp's converter.

    A repository whose name ends in GGUF is taken to have no checkpoint, so its cached files need no network.
    """
    has_only_gguf = name.upper().endswith("GGUF")
    if has_only_gguf and (cached := gguf_files.find_cached(name, weight_type)):
        return cached
    try:
        return _converted_repository(name, _convertible(name, weight_type))
    except ModelError as error:
        conversion_error = error
    if not has_only_gguf and (cached := gguf_files.find_cached(name, weight_type)):
        return cached
    can_convert = isinstance(conversion_error, NeedsLlamaConverterError) and llama_converter.is_installed()
    try:
        with downloading(name):
            if downloaded := gguf_files.download_by_type(name, weight_type):
                return downloaded
    except ModelError as download_error:
        if has_only_gguf or (download_error.__cause__ is None and not can_convert):
            raise download_error from None
    if not can_convert:
        raise conversion_error
    return _repository_by_llama_cpp(name, _convertible(name, weight_type))


def _repository_by_llama_cpp(name: str, weight_type: str) -> Path:
    small_files = llama_converter.small_file_patterns()
    has_projector = llama_converter.has_projector(download_files(name, small_files), name)
    for patterns in llama_converter.WEIGHT_PATTERNS:
        if any((folder := download_files(name, [*small_files, *patterns])).glob(patterns[0])):
            target = _target(name.replace("/", "--"), weight_type)
            _convert_into(target, folder, name, weight_type, llama_converter.convert, has_projector)
            return target
    raise ModelError(f"cannot convert the model {name}, because it has no model.safetensors or pytorch_model.bin")


def _converted_repository(name: str, weight_type: str) -> Path:
    target = _target(name.replace("/", "--"), weight_type)
    if target.is_file():
        return _followed(target)
    from huggingface_hub import hf_hub_download

    from . import migration
    from .convert import SMALL_FILES, check_small_files, convert, explaining
    from .weights import weight_patterns

    old = _first_version(target)
    if old.is_file() and migration.is_known_right(old, name):
        return _keep(old, target)
    try:
        with downloading(name):
            hf_hub_download(name, "config.json")  # A repository of GGUF files fails here.
        folder = download_files(name, SMALL_FILES)
        # Refuse an unsupported model before downloading gigabytes of weights.
        check_small_files(folder, name)
        if old.is_file() and migration.is_right(old, folder, name, has_weights=False):
            return _keep(old, target)
        with explaining(name):
            weights = weight_patterns(folder)
        _convert_into(target, download_files(name, [*SMALL_FILES, *weights]), name, weight_type, convert)
    except ModelError as error:
        if not old.is_file():
            raise
        raise type(error)(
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
    from .convert import convert

    name, old = str(folder), _first_version(_target(_stem(folder, folder.iterdir()), weight_type))
    try:
        if old.is_file() and migration.is_right(old, folder, name, has_weights=True):
            return _keep(old, target)
        _convert_into(target, folder, name, weight_type, convert)
    except NeedsLlamaConverterError:
        if not llama_converter.is_installed():
            raise
        has_projector = llama_converter.has_projector(folder, name)
        _convert_into(target, folder, name, weight_type, llama_converter.convert, has_projector)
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


def _convert_into(
    target: Path,
    folder: Path,
    name: str,
    weight_type: str,
    convert: Callable[[Path, Path, str, str], None],
    has_projector: bool = False,
) -> None:
    """Converts in a temporary folder, so that `target` appears whole, after its projector, or not at all."""
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=target.parent, prefix="converting-") as scratch:
            if weight_type in CONVERTED_TYPES:
                convert(folder, Path(scratch, target.name), name, weight_type)
            else:
                # F16 would lose the range of BF16.
                convert(folder, Path(scratch, "floats.gguf"), name, "F32" if weight_type == "BF16" else "F16")
                _quantise(Path(scratch, "floats.gguf"), Path(scratch, target.name), name, weight_type)
            if has_projector and (projector := llama_converter.convert_projector(folder, Path(scratch), name)):
                projector.replace(_projector_beside(target))
            Path(scratch, target.name).replace(target)
    except OSError as error:
        raise ModelError(f"cannot convert the model {name} into {target.parent}: {error}") from error
