"""Converts a Llama-family model from Hugging Face's layout to GGUF."""

import json
import shlex
from pathlib import Path
from typing import Any

import gguf
import ml_dtypes  # noqa: F401 - gives numpy the bfloat16 that safetensors asks it for
import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from .._errors import ModelError
from .._progress import progress
from .vocabulary import add_vocabulary

Config = dict[str, Any]

_FILE_TYPES = {
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F32": gguf.LlamaFileType.ALL_F32,
}


def _way_out(name: str) -> str:
    source = shlex.quote(name) if Path(name).is_dir() else f"--remote {name}"
    command = f"python convert_hf_to_gguf.py {source} --outfile model.gguf"
    return f"in a checkout of llama.cpp, run `{command}`, and pass that file"


def read_config(folder: Path, name: str) -> Config:
    """Returns the model's config.json. Raises ModelError unless `convert` supports the model."""
    try:
        config: Config = json.loads((folder / "config.json").read_text(encoding="utf-8"))
        family = config.get("model_type")
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"cannot load the model {name}: its config.json is missing or damaged: {error}") from error
    obstacles = {
        f"it is of the {family} family, not Llama's": family not in ("llama", "mistral"),
        "its weights are quantised": "quantization_config" in config,
        "it has a sliding window": bool(config.get("sliding_window")),
        f"its activation is {config.get('hidden_act')}": config.get("hidden_act", "silu") != "silu",
        f"its RoPE scaling is {_rope(config)['rope_type']}": _rope(config)["rope_type"]
        not in ("default", "linear", "llama3"),
    }
    for reason, applies in obstacles.items():
        if applies:
            raise ModelError(f"cannot convert the model {name}, because {reason}: {_way_out(name)}")
    return config


def convert(folder: Path, target: Path, name: str, weight_type: str) -> None:
    config = read_config(folder, name)
    writer = gguf.GGUFWriter(target, "llama", use_temp_file=True)
    try:
        writer.add_name(Path(name).name)
        writer.add_file_type(_FILE_TYPES[weight_type])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _add_shape(writer, config)
        _add_rope(writer, config)
        add_vocabulary(writer, folder, config["vocab_size"])
        _add_weights(writer, folder, config, gguf.GGMLQuantizationType[weight_type])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
    except KeyError as error:
        raise ModelError(f"cannot convert the model {name}: its files lack the field {error}") from error
    except ModelError as error:
        raise ModelError(f"cannot convert the model {name}, because {error}: {_way_out(name)}") from error
    except (SafetensorError, RuntimeError, TypeError, ValueError) as error:
        raise ModelError(f"cannot convert the model {name}, which may be damaged: {error}") from error
    finally:
        writer.close()


def _head_size(config: Config) -> int:
    return int(config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"])


def _rope(config: Config) -> Config:
    """Returns the RoPE settings, which transformers has kept under several names."""
    given = config.get("rope_parameters") or config.get("rope_scaling") or {}
    return {"rope_theta": config.get("rope_theta", 10000.0), "rope_type": given.get("type", "default"), **given}


def _add_shape(writer: gguf.GGUFWriter, config: Config) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config.get("num_key_value_heads") or config["num_attention_heads"])
    writer.add_key_length(_head_size(config))
    writer.add_value_length(_head_size(config))
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])


def _add_rope(writer: gguf.GGUFWriter, config: Config) -> None:
    rope, dim = _rope(config), _head_size(config)
    writer.add_rope_dimension_count(dim)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "linear":
        writer.add_rope_scaling_type(gguf.RopeScalingType.LINEAR)
        writer.add_rope_scaling_factor(rope["factor"])
    elif rope["rope_type"] == "llama3":
        # A frequency with few rotations over the original context is divided by `factor`, a frequency with many is
        # kept, and those between are blended. llama.cpp divides each frequency by its entry in this tensor.
        rotations = rope["original_max_position_embeddings"] / (
            2 * np.pi * rope["rope_theta"] ** (np.arange(0, dim, 2) / dim)
        )
        kept = np.interp(rotations, [rope["low_freq_factor"], rope["high_freq_factor"]], [0, 1])
        writer.add_tensor("rope_freqs.weight", (1 / (kept + (1 - kept) / rope["factor"])).astype(np.float32))


def _pair_rotated_rows(weight: NDArray[np.float32], head_size: int) -> NDArray[np.float32]:
    """transformers rotates row i of a head with row i + half; llama.cpp's Llama rotates neighbours."""
    return weight.reshape(-1, 2, head_size // 2, *weight.shape[1:]).swapaxes(1, 2).reshape(weight.shape)


def _stored_type(weight: NDArray[np.float32], wanted: gguf.GGMLQuantizationType) -> gguf.GGMLQuantizationType:
    if weight.ndim == 1:
        return gguf.GGMLQuantizationType.F32
    return gguf.GGMLQuantizationType.F16 if weight.shape[-1] % gguf.GGML_QUANT_SIZES[wanted][0] else wanted


def _add_weights(writer: gguf.GGUFWriter, folder: Path, config: Config, wanted: gguf.GGMLQuantizationType) -> None:
    files: list[Any] = [safe_open(file, framework="numpy") for file in sorted(folder.glob("model*.safetensors"))]
    tensors = [(file, key) for file in files for key in file.keys() if not key.endswith("inv_freq")]  # noqa: SIM118
    if not tensors:
        raise ModelError("it has no model.safetensors")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config["num_hidden_layers"])
    with progress("Converting", len(tensors)) as show:
        for done, (file, key) in enumerate(tensors):
            name = names.get_name(key, try_suffixes=(".weight", ".bias"))
            if name is None:
                raise ModelError(f"a Llama has no tensor like {key}")
            weight = file.get_tensor(key).astype(np.float32)
            if ".attn_q." in name or ".attn_k." in name:
                weight = _pair_rotated_rows(weight, _head_size(config))
            stored = _stored_type(weight, wanted)
            writer.add_tensor(name, gguf.quants.quantize(weight, stored), raw_dtype=stored)
            show(done + 1)
