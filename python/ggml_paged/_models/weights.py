"""Finds a checkpoint's tensors, checks them against its config.json, and writes them into a GGUF file."""

import re
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - gives numpy the bfloat16 that safetensors asks it for
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .._errors import ModelError
from .._progress import progress
from .config import Json, UnfitError, read_json

INDEX = "model.safetensors.index.json"
_SINGLE_FILE = "model.safetensors"
_EMBEDDING, _OUTPUT = "model.embed_tokens.weight", "lm_head.weight"
_LARGEST_F16 = float(np.finfo(np.float16).max)


def indexed_files(folder: Path) -> list[str]:
    """Returns the names of the shards that the index lists. The list is empty if there is no index."""
    index = read_json(folder / INDEX)
    names: list[str] = sorted(set(index["weight_map"].values())) if index else []
    for name in names:
        if Path(name).is_absolute() or ".." in Path(name).parts:
            raise ValueError(f"its {INDEX} names {name}, which is outside its folder")
    return names


def weight_patterns(folder: Path) -> list[str]:
    """Returns patterns for the files of weights to download, given a folder with the checkpoint's other files."""
    return [_SINGLE_FILE, *(indexed_files(folder) or ["model-*-of-*.safetensors"])]


def _weight_files(folder: Path) -> list[Path]:
    """Returns the single file if it exists, as transformers does, or else the shards: by the index, or by name."""
    if (folder / _SINGLE_FILE).is_file():
        return [folder / _SINGLE_FILE]
    names = indexed_files(folder) or sorted(
        {
            f"model-{shard:05}-of-{found[1]}.safetensors"
            for path in folder.iterdir()
            if (found := re.fullmatch(r"model-\d{5}-of-(\d{5})\.safetensors", path.name))
            for shard in range(1, int(found[1]) + 1)
        }
    )
    if not names:
        raise ModelError(f"it has no {_SINGLE_FILE}")
    if missing := [name for name in names if not (folder / name).is_file()]:
        raise ValueError(f"it lacks {len(missing)} of its {len(names)} shards, such as {missing[0]}")
    return [folder / name for name in names]


def tensor_shapes(config: Json) -> dict[str, tuple[int, ...]]:
    """Returns the name and the shape of each tensor that the model needs."""
    width, hidden, vocabulary = config["hidden_size"], config["intermediate_size"], config["vocab_size"]
    queries, keys = (config[f"num_{kind}_heads"] * config["head_dim"] for kind in ("attention", "key_value"))
    attention = {"q": (queries, width), "k": (keys, width), "v": (keys, width), "o": (width, queries)}
    mlp = {"gate": (hidden, width), "up": (hidden, width), "down": (width, hidden)}
    layer: dict[str, tuple[int, ...]] = {f"{name}_layernorm.weight": (width,) for name in ("input", "post_attention")}
    for module, matrices, bias in (("self_attn", attention, "attention_bias"), ("mlp", mlp, "mlp_bias")):
        layer |= {f"{module}.{name}_proj.weight": shape for name, shape in matrices.items()}
        if config["model_type"] == "llama" and config.get(bias):
            layer |= {f"{module}.{name}_proj.bias": shape[:1] for name, shape in matrices.items()}
    shapes = {f"model.layers.{i}.{name}": s for i in range(config["num_hidden_layers"]) for name, s in layer.items()}
    shapes |= {_EMBEDDING: (vocabulary, width), "model.norm.weight": (width,)}
    return shapes if config.get("tie_word_embeddings") else shapes | {_OUTPUT: (vocabulary, width)}


def gguf_names(config: Json) -> dict[str, str]:
    """Maps the name of each tensor that the model needs to llama.cpp's name for it."""
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    return {key: str(names.get_name(key, try_suffixes=(".weight", ".bias"))) for key in tensor_shapes(config)}


def open_tensors(folder: Path, config: Json) -> dict[str, Any]:
    """Returns the open file of each tensor. Raises an error unless the files hold exactly the model's tensors."""
    files: dict[str, Any] = {}
    for path in _weight_files(folder):
        try:
            file: Any = safe_open(path, framework="numpy")
        except SafetensorError as error:
            raise ValueError(f"its {path.name} is unreadable ({error})") from error
        for key in file.keys():  # noqa: SIM118
            if key in files:
                raise ValueError(f"two of its shards hold the tensor {key}")
            # Old checkpoints hold RoPE's frequencies, which transformers computes afresh.
            if not key.endswith("rotary_emb.inv_freq"):
                files[key] = file
    shapes = tensor_shapes(config)
    if _OUTPUT not in shapes and _OUTPUT in files and _EMBEDDING in files:
        output = files.pop(_OUTPUT).get_tensor(_OUTPUT)
        if not np.array_equal(output, files[_EMBEDDING].get_tensor(_EMBEDDING)):
            raise ValueError(f"its config.json has tie_word_embeddings, but {_OUTPUT} differs from {_EMBEDDING}")
    if unexpected := sorted(files.keys() - shapes.keys()):
        raise ModelError(f"its config.json has no place for the tensor {unexpected[0]}")
    if missing := sorted(shapes.keys() - files.keys()):
        raise ValueError(f"it lacks {len(missing)} of its {len(shapes)} tensors, such as {missing[0]}")
    for key, file in files.items():
        tensor = file.get_slice(key)
        if tensor.get_dtype() not in ("BF16", "F16", "F32", "F64"):
            raise ModelError(f"its weights are quantised ({key} is {tensor.get_dtype()})")
        if (shape := tuple(tensor.get_shape())) != shapes[key]:
            raise ValueError(f"its tensor {key} has the shape {shape}, but its config.json asks for {shapes[key]}")
    return files


def _pair_rotated_rows(weight: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """Reorders Q's or K's rows for RoPE: transformers pairs row i with row i + half, and llama.cpp with row i + 1."""
    return weight.reshape(-1, 2, head_size // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _stored_type(weight: NDArray[np.float32], wanted: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
    if weight.ndim == 1:
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType.F16 if weight.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _require_in_range(key: str, weight: NDArray[np.float32], stored: gguf.GGMLQuantizationType) -> None:
    largest = np.maximum(weight.max(), -weight.min())
    if not np.isfinite(largest):
        raise ValueError(f"its tensor {key} holds {largest}")
    if largest > _LARGEST_F16 and stored != gguf.GGMLQuantizationType.F32:
        raise UnfitError(f"its tensor {key} reaches {largest:g}, which only the type :F32 can hold")


def add_weights(writer: gguf.GGUFWriter, folder: Path, config: Json, wanted: gguf.GGMLQuantizationType) -> None:
    files, names = open_tensors(folder, config), gguf_names(config)
    with progress("Converting", len(files)) as show:
        for done, (key, file) in enumerate(files.items()):
            weight = file.get_tensor(key).astype(np.float32)
            if ".q_proj." in key or ".k_proj." in key:
                weight = _pair_rotated_rows(weight, config["head_dim"])
            stored = _stored_type(weight, wanted)
            _require_in_range(key, weight, stored)
            writer.add_tensor(names[key], gguf.quants.quantize(weight, stored), raw_dtype=stored)
            show(done + 1)
