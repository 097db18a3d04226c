"""Writes random models in the shapes of real ones, and random adapters, for timing with no download."""

import functools
import itertools
import math
import string
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import gguf
import numpy as np
from numpy.typing import NDArray

GROUP = 32

# A tensor repeats this many random groups. The number is prime and exceeds any tensor's rows, so no two rows match.
PERIOD = 131071

Shapes = dict[str, tuple[int, ...]]


@functools.cache
def _groups(kind: gguf.GGMLQuantizationType, spread: float) -> NDArray[Any]:
    return gguf.quants.quantize(spread * np.random.default_rng(0).standard_normal((PERIOD, GROUP), np.float32), kind)


def _matrix(name: str, size: tuple[int, ...], kind: gguf.GGMLQuantizationType, start: int) -> NDArray[Any]:
    """Returns random weights, scaled so that attention is sharp and a wrong key moves the logits."""
    groups = _groups(kind, 1.0 if name == "token_embd" else 1.5 / math.sqrt(size[1]))
    return np.resize(np.roll(groups, start, axis=0), (size[0], size[1] // GROUP * groups.shape[1]))


@dataclass(frozen=True)
class RandomModel:
    """The shape of a model.

    window: the sliding window of five layers in six, for Gemma 3.
    attention_layers: the layers that have attention, for LFM2. The others have short convolutions.
    vocabulary: by default it is much smaller than the real models'. Every token is ASCII, so any answer is valid text.
        A Llama has no tokenizer.
    """

    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    attention_layers: tuple[int, ...] = ()
    vocabulary: int = 4096

    def _attends(self, layer: int) -> bool:
        return not self.attention_layers or layer in self.attention_layers

    def _layer_shapes(self, layer: int) -> Shapes:
        width, q, kv = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        norms = ["attn_norm", "ffn_norm", *(["post_attention_norm", "post_ffw_norm"] if self.window else [])]
        shapes: Shapes = dict.fromkeys(norms, (width,))
        shapes |= {"ffn_up": (self.hidden, width), "ffn_gate": (self.hidden, width), "ffn_down": (width, self.hidden)}
        if not self._attends(layer):
            projections: Shapes = {"shortconv.in_proj": (3 * width, width), "shortconv.out_proj": (width, width)}
            return shapes | projections | {"shortconv.conv": (width, 3)}
        shapes |= {"attn_q": (q, width), "attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
        head_norms = [] if self.architecture == "llama" else ["attn_q_norm", "attn_k_norm"]
        return shapes | dict.fromkeys(head_norms, (self.head_size,))

    def _shapes(self) -> Shapes:
        last_norm = "token_embd_norm" if self.attention_layers else "output_norm"
        shapes: Shapes = {"token_embd": (self.vocabulary, self.width), last_norm: (self.width,)}
        if self.architecture == "llama":
            shapes["output"] = shapes["token_embd"]
        for layer in range(self.layers):
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in self._layer_shapes(layer).items()}
        return shapes

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_vocab_size(self.vocabulary)
        writer.add_context_length(1 << 17)
        writer.add_block_count(self.layers)
        writer.add_embedding_length(self.width)
        writer.add_feed_forward_length(self.hidden)
        writer.add_head_count(self.heads)
        writer.add_head_count_kv([self.kv_heads * self._attends(layer) for layer in range(self.layers)])
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(1e-5)
        if self.window:
            writer.add_sliding_window(self.window)
        if self.attention_layers:
            writer.add_shortconv_l_cache(3)
        if self.architecture == "llama":
            writer.add_rope_freq_base(500000)
            writer.add_tokenizer_model("none")
            return
        words = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(["<|endoftext|>", *itertools.islice(words, self.vocabulary - 1)])
        writer.add_token_merges(["a a"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)

    def write(self, folder: Path, weights: str = "Q8_0") -> Path:
        """Writes the model one tensor at a time, as fast as the disk allows, unless its file already exists."""
        path = folder / f"{self.architecture}-{weights}.gguf"
        if path.exists():
            return path
        unfinished = path.with_suffix(".part")
        writer = gguf.GGUFWriter(unfinished, self.architecture)
        self._describe(writer)
        shapes, kind, f32 = self._shapes(), gguf.GGMLQuantizationType[weights], gguf.GGMLQuantizationType.F32
        matrices = {name for name, shape in shapes.items() if len(shape) == 2 and not name.endswith(".conv")}
        for name, shape in shapes.items():
            own_kind = kind if name in matrices else f32
            stored = gguf.quant_shape_to_byte_shape(shape, own_kind)
            writer.add_tensor_info(f"{name}.weight", stored, np.dtype(np.uint8), math.prod(stored), own_kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        starts = np.random.default_rng(1).integers(PERIOD, size=len(shapes))
        for (name, shape), start in zip(shapes.items(), starts, strict=True):
            writer.write_tensor_data(_matrix(name, shape, kind, start) if name in matrices else np.ones(shape, "f4"))
        writer.close()
        return unfinished.rename(path)


def write_adapters(model: Path, folder: Path, count: int, rank: int = 16) -> list[Path]:
    """Writes LoRA adapters in f16 for every attention and feed-forward matrix."""
    reader = gguf.GGUFReader(model)
    matrices = [t for t in reader.tensors if len(t.shape) == 2 and (".attn_" in t.name or ".ffn_" in t.name)]
    paths = [folder / f"adapter-{index}.gguf" for index in range(count)]
    random = np.random.default_rng(0)
    for path in paths:
        writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
        writer.add_type("adapter")
        writer.add_string("adapter.type", "lora")
        writer.add_float32("adapter.lora.alpha", rank)
        for matrix in matrices:
            width, rows = map(int, matrix.shape)
            for part, shape in (("a", (rank, width)), ("b", (rows, rank))):
                values = random.standard_normal(shape, dtype=np.float32) / (10 * np.sqrt(shape[1]))
                writer.add_tensor(f"{matrix.name}.lora_{part}", values.astype(np.float16))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
    return paths


LLAMA_3_8B = RandomModel("llama", 32, 4096, 14336, 32, 8, 128, vocabulary=128256)
GEMMA_3_270M = RandomModel("gemma3", 18, 640, 2048, 4, 1, 256, window=512)
LFM2_350M = RandomModel("lfm2", 16, 1024, 4608, 16, 8, 64, attention_layers=(2, 5, 8, 10, 12, 14))
