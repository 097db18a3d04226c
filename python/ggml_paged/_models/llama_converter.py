"""Runs the converter of the llama.cpp tree that was built, in a process of its own. It needs the extra `convert`."""

import importlib.util
import os
import subprocess
import sys
import warnings
from pathlib import Path

from .._errors import ModelError
from .._paths import sources_path

TRUST_VARIABLE = "GGML_PAGED_TRUST_REMOTE_CODE"

# A checkpoint's weights are in the first of these sets that it has. The dense layers are sentence-transformers'.
WEIGHT_PATTERNS = (("model*.safetensors", "*_Dense/model.safetensors"), ("pytorch_model*.bin",))


class NeedsLlamaConverterError(ModelError):
    """Our own converter does not take this checkpoint. The message tells the user how to install llama.cpp's."""


def is_installed() -> bool:
    return all(importlib.util.find_spec(name) for name in ("torch", "transformers"))


def small_file_patterns() -> list[str]:
    code = ["*.py"] if os.environ.get(TRUST_VARIABLE) == "1" else []
    return ["*.json", "*.txt", "*.model", "*.jinja", "*.tiktoken", *code]


def has_projector(folder: Path, name: str) -> bool:
    """Raises ModelError if the converter does not know the architecture. This needs none of the weights."""
    return _run(name, "check", folder).split()[-1] == "True"


def convert(folder: Path, target: Path, name: str, weight_type: str) -> None:
    flags = ["--sentence-transformers-dense-modules"] if any(folder.glob("*_Dense")) else []
    _run(
        name,
        "convert",
        folder,
        "--outfile",
        target,
        "--outtype",
        weight_type.lower(),
        "--model-name",
        Path(name).name,
        *flags,
    )


def convert_projector(folder: Path, scratch: Path, name: str) -> Path | None:
    """Returns the projector's file, in a new folder within `scratch`. Without one, the model still takes text."""
    (output := scratch / "projector").mkdir()
    try:
        _run(name, "convert", folder, "--mmproj", "--outfile", output / "mmproj.gguf", "--outtype", "f16")
    except ModelError as error:
        warnings.warn(f"the model will take no images, since its projector failed: {error}", stacklevel=1)
        return None
    return next(output.iterdir())


def _run(name: str, *arguments: object) -> str:
    script = Path(__file__).with_name("llama_converter_main.py")
    trust = "trust" if os.environ.get(TRUST_VARIABLE) == "1" else "distrust"
    command = [sys.executable, "-B", script, sources_path().with_name("llama.cpp"), trust, *arguments]
    done = subprocess.run(
        list(map(str, command)), input="", capture_output=True, text=True, errors="replace", check=False
    )
    if done.returncode == 0:
        return done.stdout
    log = done.stderr.strip()
    if "trust_remote_code" in log.rpartition("Traceback")[2].rpartition("Error: ")[2]:
        raise ModelError(
            f"cannot convert the model {name} without running its own Python code: if you trust that code, set "
            f"{TRUST_VARIABLE}=1, or else use a GGUF file of the model"
        )
    cause = log.splitlines()[-1][:500] if done.returncode > 0 and log else f"it was killed by signal {-done.returncode}"
    raise ModelError(f"llama.cpp's converter cannot convert the model {name}: {cause}")
