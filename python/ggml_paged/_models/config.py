"""Reads a checkpoint's config.json as transformers does, and refuses settings that llama.cpp's Llama cannot follow.

In the converter's modules, ModelError gives the reason why a checkpoint is left to llama.cpp's converter, and
ValueError says how it is damaged. `convert` adds the model's name and the way out to both.
"""

import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .._errors import ModelError

Json = dict[str, Any]

# These are transformers' values for the fields that a config.json leaves out.
_DEFAULTS: dict[str, Json] = {
    "llama": {"rms_norm_eps": 1e-6, "max_position_embeddings": 2048},
    "mistral": {
        "rms_norm_eps": 1e-6,
        "max_position_embeddings": 131072,
        "num_key_value_heads": 8,
        "sliding_window": 4096,
    },
}
_ROPE_FIELDS = {
    "default": (),
    "linear": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}


class UnfitError(ModelError):
    """llama.cpp's converter would not notice this fault, and would write a wrong model."""


def read_json(path: Path) -> Json:
    """Returns the object in the file, or an empty one if there is no such file."""
    if not path.exists() and not path.is_symlink():
        return {}
    try:
        return dict(json.loads(path.read_bytes()))
    except (OSError, TypeError, ValueError) as error:
        raise ValueError(f"its {path.name} is missing or damaged ({error})") from error


def refuse_any(obstacles: Mapping[str, object]) -> None:
    """Raises ModelError with the first reason whose value is true."""
    for reason, applies in obstacles.items():
        if applies:
            raise ModelError(reason)


def read_config(folder: Path) -> Json:
    """Returns config.json with its defaults filled in, and all of RoPE's settings under "rope"."""
    if not (given := read_json(folder / "config.json")):
        raise ValueError("its config.json is missing or damaged")
    if (folder / "adapter_config.json").exists():
        raise UnfitError("it has a PEFT adapter (adapter_config.json) that is not merged: merge it, or move it out")
    family = given.get("model_type")
    if family not in _DEFAULTS:
        raise ModelError(f"it is of the {family} family, not Llama's")
    config = _DEFAULTS[family] | given
    classes = config.get("architectures") or []
    is_causal = config.get("is_causal", True) and not config.get("use_bidirectional_attention")
    refuse_any(
        {
            f"it is a {', '.join(classes)}, not a plain {family} for text generation": any(
                name.lower() != f"{family}forcausallm" for name in classes
            ),
            "it brings its own code (auto_map)": config.get("auto_map"),
            "its weights are quantised": any(
                config.get(key) for key in ("quantization_config", "quantization", "compression_config")
            ),
            "it names its own file of weights (transformers_weights)": config.get("transformers_weights"),
            f"it has a sliding window of {config.get('sliding_window')} tokens": config.get("sliding_window"),
            "its layers are of several types": set(config.get("layer_types") or []) - {"full_attention"},
            "its layers have settings of their own (per_layer_config)": config.get("per_layer_config"),
            "its attention is not causal": not is_causal,
            f"its activation is {config.get('hidden_act')}": config.get("hidden_act", "silu") not in ("silu", "swish"),
        }
    )
    heads = config["num_attention_heads"]
    return config | {
        "head_dim": config.get("head_dim") or config["hidden_size"] // heads,
        "num_key_value_heads": config.get("num_key_value_heads") or heads,
        "rope": _read_rope(config),
    }


def _read_rope(config: Json) -> Json:
    """Returns RoPE's settings. transformers has several names for them, and this follows its order of preference."""
    given = config.get("rope_scaling") or config.get("rope_parameters") or {}
    rope = {
        "rope_type": given.get("type", "default"),
        "rope_theta": config.get("rope_theta", 10000.0),
        "partial_rotary_factor": config.get("partial_rotary_factor"),
        "original_max_position_embeddings": config["max_position_embeddings"],
        **given,
    }
    if "original_max_position_embeddings" in config:
        rope["original_max_position_embeddings"] = config["original_max_position_embeddings"]
    refuse_any(
        {
            f"its RoPE scaling is {rope['rope_type']}": rope["rope_type"] not in _ROPE_FIELDS,
            "its RoPE differs between layers": any(isinstance(value, dict) for value in given.values()),
            "its RoPE turns only a part of each head": rope["partial_rotary_factor"] not in (None, 1),
            "its RoPE is interleaved": config.get("rope_interleaved"),
        }
    )
    for field in ("rope_theta", *_ROPE_FIELDS[rope["rope_type"]]):
        if not isinstance(rope[field], int | float) or rope[field] <= 0:
            raise ValueError(f"its RoPE's {field} is {rope[field]!r}, not a positive number")
    return rope
