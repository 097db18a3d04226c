"""Decides whether a model in models-v1, from a version before 0.3.0, matches what today's converter would write.

Such a file is kept as it is, because it needs no download, and because stored prefixes are bound to its bytes.
"""

import hashlib
import math
import tempfile
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

from .config import read_config
from .convert import changes_tokens, convert, explaining
from .gguf_header import Header, read_header
from .weights import gguf_names, indexed_files, open_tensors, tensor_shapes

# The tests compare these conversions with their repositories, so a file with such a digest is kept with no download.
KNOWN_RIGHT = {
    "HuggingFaceTB/SmolLM2-135M-Instruct": "aecd44d293aafe16cd6b9543bfceb1868bec01c20129bd0eb7d34f591d248a55",
    "HuggingFaceTB/SmolLM2-1.7B-Instruct": "ff1b833dcc0ccb35420428eb77cbade8c847e5b93139ea355e6889bb44e0171c",
}

# These keys affect neither tokenization nor logits, so files may differ in them.
_IDLE_KEYS = {
    *(f"tokenizer.ggml.{name}_token_id" for name in ("unknown", "padding", "seperator", "mask", "cls")),
    "tokenizer.ggml.add_sep_token",
    "tokenizer.ggml.clean_spaces",
    "tokenizer.chat_templates",
}


def _meaning(header: Header) -> dict[str, Any]:
    """Returns the metadata that decides a model's answers, with llama.cpp's defaults for what the file leaves out."""
    given = header.metadata
    is_sentencepiece = given.get("tokenizer.ggml.model") == "llama"
    defaults = {
        "tokenizer.ggml.add_bos_token": is_sentencepiece or given.get("tokenizer.ggml.pre") == "llama-bpe",
        "tokenizer.ggml.add_eos_token": False,
        "tokenizer.ggml.add_space_prefix": is_sentencepiece,
        "tokenizer.ggml.bos_token_id": 1 if is_sentencepiece else 11,
        "tokenizer.ggml.eos_token_id": 2 if is_sentencepiece else 11,
    }
    types = given.get("tokenizer.ggml.token_type", [])
    return (
        defaults
        | {key: value for key, value in given.items() if key not in _IDLE_KEYS and not key.startswith("general.")}
        | {
            "tokenizer.ggml.token_type": [
                int(gguf.TokenType.CONTROL) if kind == gguf.TokenType.UNKNOWN else kind for kind in types
            ],
            "general.name changes tokens": changes_tokens(given.get("general.name", "")),
        }
    )


def _shapes(header: Header) -> dict[str, tuple[int, ...]]:
    return {name: tensor.shape for name, tensor in header.tensors.items()}


def digest(header: Header) -> str:
    """Hashes a model's metadata and shapes. The digest is the same for every type of weights."""
    return hashlib.sha256(
        ascii((sorted(_meaning(header).items()), sorted(_shapes(header).items()))).encode()
    ).hexdigest()


def _span(header: Header, name: str) -> slice:
    tensor = header.tensors[name]
    block, block_bytes = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType(tensor.ggml_type)]
    start = header.data_start + tensor.offset
    return slice(start, start + math.prod(tensor.shape) // block * block_bytes)


def _bytes(path: Path, header: Header, name: str) -> NDArray[np.uint8]:
    return np.memmap(path, mode="r")[_span(header, name)]


def _whole_header(path: Path) -> Header | None:
    header = read_header(path)
    return (
        header if header and all(_span(header, name).stop <= path.stat().st_size for name in header.tensors) else None
    )


def is_known_right(old: Path, name: str) -> bool:
    header = _whole_header(old) if name in KNOWN_RIGHT else None
    return header is not None and digest(header) == KNOWN_RIGHT[name]


def is_right(old: Path, folder: Path, name: str, has_weights: bool) -> bool:
    """Compares `old` with the checkpoint in `folder`. Raises ModelError if today's converter refuses the checkpoint."""
    if (header := _whole_header(old)) is None:
        return False
    with explaining(name):
        config = read_config(folder)
        names = gguf_names(config)
        shapes = {names[key]: shape for key, shape in tensor_shapes(config).items()}
        # The old converter read the files of this pattern, whatever the index said.
        if not all(fnmatch(file, "model*.safetensors") for file in indexed_files(folder)):
            return False
        if has_weights:
            open_tensors(folder, config)
    with tempfile.TemporaryDirectory() as scratch:
        convert(folder, path := Path(scratch, "metadata.gguf"), name, None)
        new = read_header(path)
        assert new is not None
        # The old converter also kept a copy of a tied embedding.
        copies = {"output.weight"} & header.tensors.keys() - shapes.keys()
        return (
            _meaning(header) == _meaning(new)
            and {key: shape for key, shape in _shapes(header).items() if key not in copies} == shapes | _shapes(new)
            and all(np.array_equal(_bytes(old, header, key), _bytes(path, new, key)) for key in new.tensors)
            and all(
                np.array_equal(_bytes(old, header, key), _bytes(old, header, "token_embd.weight")) for key in copies
            )
            and not _has_overflowed(old, header)
        )


def _has_overflowed(path: Path, header: Header) -> bool:
    """True if a weight is infinite, which is what the old converter wrote for a value too large for F16."""
    halves = [name for name, tensor in header.tensors.items() if tensor.ggml_type == gguf.GGMLQuantizationType.F16]
    return not all(np.isfinite(_bytes(path, header, name).view(np.float16)).all() for name in halves)
