"""Writes a Llama model with random weights, as fast as the disk allows."""

import functools
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

GROUP = 32

# A tensor repeats this many random groups. The number is prime and exceeds any tensor's rows, so no two rows match.
PERIOD = 131071


@dataclass(frozen=True)
class Shape:
    layers: int = 32
    width: int = 4096
    hidden: int = 14336
    heads: int = 32
    kv_heads: int = 8
    vocabulary: int = 128256


LLAMA_3_8B = Shape()


def _matrices(shape: Shape) -> dict[str, tuple[int, int]]:
    width, kv = shape.width, shape.width // shape.heads * shape.kv_heads
    layer = {"attn_q": (width, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, width)}
    layer |= {"ffn_gate": (shape.hidden, width), "ffn_up": (shape.hidden, width), "ffn_down": (width, shape.hidden)}
    ends = dict.fromkeys(("token_embd", "output"), (shape.vocabulary, width))
    return ends | {f"blk.{i}.{name}": size for i in range(shape.layers) for name, size in layer.items()}


@functools.cache
def _groups(kind: gguf.GGMLQuantizationType, spread: float) -> NDArray[Any]:
    return gguf.quants.quantize(spread * np.random.default_rng(0).standard_normal((PERIOD, GROUP), np.float32), kind)


def _matrix(name: str, size: tuple[int, int], kind: gguf.GGMLQuantizationType, start: int) -> NDArray[Any]:
    """Returns random weights, scaled so that attention is sharp and a wrong key moves the logits."""
    groups = _groups(kind, 1.0 if name == "token_embd" else 1.5 / math.sqrt(size[1]))
    return np.resize(np.roll(groups, start, axis=0), (size[0], size[1] // GROUP * groups.shape[1]))


def write_model(path: Path, shape: Shape, weights: str) -> Path:
    """Writes the model to `path`, unless that file already exists."""
    if path.exists():
        return path
    unfinished = path.with_suffix(".part")
    writer = gguf.GGUFWriter(unfinished, "llama")
    writer.add_vocab_size(shape.vocabulary)
    writer.add_context_length(1 << 17)
    writer.add_block_count(shape.layers)
    writer.add_embedding_length(shape.width)
    writer.add_feed_forward_length(shape.hidden)
    writer.add_head_count(shape.heads)
    writer.add_head_count_kv(shape.kv_heads)
    writer.add_rope_freq_base(500000)
    writer.add_layer_norm_rms_eps(1e-5)
    writer.add_tokenizer_model("none")

    kind = gguf.GGMLQuantizationType[weights]
    matrices = _matrices(shape)
    norms = ["output_norm", *(f"blk.{i}.{part}_norm" for i in range(shape.layers) for part in ("attn", "ffn"))]
    ones = np.ones(shape.width, np.float32)
    for name, size in matrices.items():
        stored = gguf.quant_shape_to_byte_shape(size, kind)
        writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), math.prod(stored), kind)
    for name in norms:
        writer.add_tensor_info(f"{name}.weight", ones.shape, ones.dtype, ones.nbytes)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_ti_data_to_file()
    starts = np.random.default_rng(1).integers(PERIOD, size=len(matrices))
    for (name, size), start in zip(matrices.items(), starts, strict=True):
        writer.write_tensor_data(_matrix(name, size, kind, start))
    for _ in norms:
        writer.write_tensor_data(ones)
    writer.close()
    return unfinished.rename(path)
