"""Writes random Q8_0 models in the shapes of real ones, and random adapters, for timing with no download."""

import itertools
import string
from dataclasses import dataclass
from pathlib import Path

import gguf
import numpy as np

# The vocabulary is much smaller than the real models'. Every token is ASCII, so any answer is valid text.
VOCABULARY = 4096

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class RandomModel:
    """The shape of a model.

    window: the sliding window of five layers in six, for Gemma 3.
    attention_layers: the layers that have attention, for LFM2. The others have short convolutions.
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
        return shapes | dict.fromkeys(["attn_q_norm", "attn_k_norm"], (self.head_size,))

    def _describe(self, writer: gguf.GGUFWriter) -> None:
        writer.add_context_length(32768)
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
        words = map("".join, itertools.product(string.ascii_lowercase, repeat=3))
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(["<|endoftext|>", *itertools.islice(words, VOCABULARY - 1)])
        writer.add_token_merges(["a a"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)

    def write(self, folder: Path) -> Path:
        path = folder / f"{self.architecture}.gguf"
        writer = gguf.GGUFWriter(path, self.architecture)
        self._describe(writer)
        last_norm = "token_embd_norm" if self.attention_layers else "output_norm"
        shapes: Shapes = {"token_embd": (VOCABULARY, self.width), last_norm: (self.width,)}
        for layer in range(self.layers):
            shapes |= {f"blk.{layer}.{name}": shape for name, shape in self._layer_shapes(layer).items()}
        random, q8_0 = np.random.default_rng(0), gguf.GGMLQuantizationType.Q8_0
        for name, shape in shapes.items():
            values = random.standard_normal(shape, dtype=np.float32) / np.float32(np.sqrt(shape[-1]))
            if len(shape) == 1 or name.endswith(".conv"):
                writer.add_tensor(f"{name}.weight", 1 + values)
            else:
                writer.add_tensor(f"{name}.weight", gguf.quants.quantize(values, q8_0), raw_dtype=q8_0)
        _finish(writer)
        return path


def _finish(writer: gguf.GGUFWriter) -> None:
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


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
        _finish(writer)
    return paths


GEMMA_3_270M = RandomModel("gemma3", 18, 640, 2048, 4, 1, 256, window=512)
LFM2_350M = RandomModel("lfm2", 16, 1024, 4608, 16, 8, 64, attention_layers=(2, 5, 8, 10, 12, 14))
