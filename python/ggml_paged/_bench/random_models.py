"""Writes random models in the shapes of real ones, and random adapters, for timing with no download."""

import ctypes
import functools
import math
from dataclasses import astuple, dataclass
from pathlib import Path

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode
from numpy.typing import NDArray

from .._paths import native_path

DELTA_SIZE, CONVOLUTION = 128, 4
MAMBA_HEAD_SIZE, MAMBA_STATE_SIZE = 64, 128

# A tensor repeats a period of random blocks, whose length is prime so that its rows differ. The period is short for the
# types with blocks of 256, which are slow to quantise.
PERIODS = {32: 131071, 256: 509}

Shapes = dict[str, tuple[int, ...]]


@dataclass(frozen=True)
class WeightTypes:
    """The types of the feed-forward's gate and up projections, of its down projection, and of the other matrices."""

    gate_and_up: str
    down: str
    rest: str
    output: str = "Q6_K"

    def of(self, name: str) -> str:
        kind = name.rpartition(".")[2].removesuffix("_exps")
        types = {"ffn_gate": self.gate_and_up, "ffn_up": self.gate_and_up, "ffn_down": self.down}
        return (types | {"output": self.output, "token_embd": self.output}).get(kind, self.rest)


@functools.cache
def _blocks(kind: gguf.GGMLQuantizationType, spread: float) -> NDArray[np.uint8]:
    values, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    count, row = (PERIODS[256], 256) if values == 256 else (PERIODS[32], max(values, 32))
    weights = np.random.default_rng(0).standard_normal((count, row), np.float32) * np.float32(spread)
    blocks, importance = np.empty((count, row // values * block_bytes), np.uint8), np.ones(row, np.float32)
    sizes = map(ctypes.c_int64, (0, count, row))
    ggml = ctypes.CDLL(str(next(native_path("lib").glob("libggml-base.*paged*"))))
    ggml.ggml_quantize_chunk(kind.value, weights.ctypes, blocks.ctypes, *sizes, importance.ctypes)
    return blocks


def _matrix(size: tuple[int, ...], kind: gguf.GGMLQuantizationType, spread: float, start: int) -> NDArray[np.uint8]:
    return np.resize(np.roll(_blocks(kind, spread), start, axis=0), gguf.quant_shape_to_byte_shape(size, kind))


@dataclass(frozen=True)
class RandomModel:
    """The shape of a model. In a granitehybrid, three layers in four are Mamba 2.

    window: the sliding window of five layers in six, for Gemma 3.
    delta_heads: the key heads and the value heads of the gated delta net of three layers in four, for Qwen 3.5.
    experts: how many each layer has, and how many of them a token uses. It also uses a shared one.
    vocabulary: by default it is much smaller than the real models'. Every token is ASCII, so any answer is valid text,
        and each character of a prompt is one token. A Llama has no tokenizer.
    gain: how much each matrix scales its input. By default attention is sharp, so that a wrong key moves the logits.
    """

    architecture: str
    layers: int
    width: int
    hidden: int
    heads: int
    kv_heads: int
    head_size: int
    window: int = 0
    delta_heads: tuple[int, int] | None = None
    experts: tuple[int, int] | None = None
    vocabulary: int = 4096
    gain: float = 1.5

    def _feed_forward_shapes(self) -> Shapes:
        up, down = (self.hidden, self.width), (self.width, self.hidden)
        dense: Shapes = {"ffn_up": up, "ffn_gate": up, "ffn_down": down}
        if not self.experts:
            return dense
        shapes: Shapes = {"ffn_gate_inp": (self.experts[0], self.width), "ffn_gate_inp_shexp": (self.width,)}
        for name, shape in dense.items():
            shapes |= {f"{name}_exps": (self.experts[0], *shape), f"{name}_shexp": shape}
        return shapes

    def _delta_net_shapes(self, key_heads: int, value_heads: int) -> Shapes:
        values = value_heads * DELTA_SIZE
        channels = 2 * key_heads * DELTA_SIZE + values
        rows = {"attn_qkv": channels, "attn_gate": values, "ssm_beta": value_heads, "ssm_alpha": value_heads}
        shapes: Shapes = {name: (count, self.width) for name, count in rows.items()}
        shapes |= {"ssm_conv1d": (channels, CONVOLUTION), "ssm_norm": (DELTA_SIZE,), "ssm_out": (self.width, values)}
        return shapes | {"ssm_dt": (value_heads,), "ssm_a": (value_heads,)}

    def _mamba_shapes(self) -> Shapes:
        inner = 2 * self.width
        heads, channels = inner // MAMBA_HEAD_SIZE, inner + 2 * MAMBA_STATE_SIZE
        shapes: Shapes = {"ssm_in": (inner + channels + heads, self.width), "ssm_out": (self.width, inner)}
        shapes |= {"ssm_conv1d": (channels, CONVOLUTION), "ssm_conv1d.bias": (channels,), "ssm_norm": (inner,)}
        return shapes | {"ssm_dt": (heads,), "ssm_a": (heads, 1), "ssm_d": (heads, 1)}

    def _layer_shapes(self, layer: int) -> Shapes:
        width, q, kv = self.width, self.heads * self.head_size, self.kv_heads * self.head_size
        norms = ["attn_norm", "post_attention_norm" if self.delta_heads else "ffn_norm"]
        norms += ["post_attention_norm", "post_ffw_norm"] if self.window else []
        shapes: Shapes = dict.fromkeys(norms, (width,))
        shapes |= self._feed_forward_shapes()
        if self.delta_heads and layer % 4 != 3:
            return shapes | self._delta_net_shapes(*self.delta_heads)
        if self.architecture == "granitehybrid" and layer % 4 != 3:
            return shapes | self._mamba_shapes()
        shapes["attn_q"] = (2 * q if self.delta_heads else q, width)  # Qwen 3.5 computes a gate with its queries.
        shapes |= {"attn_k": (kv, width), "attn_v": (kv, width), "attn_output": (width, q)}
        head_norms = [] if self.architecture in ("llama", "granitehybrid") else ["attn_q_norm", "attn_k_norm"]
        return shapes | dict.fromkeys(head_norms, (self.head_size,))

    def _shapes(self) -> Shapes:
        shapes: Shapes = {"token_embd": (self.vocabulary, self.width), "output_norm": (self.width,)}
        if self.architecture in ("llama", "qwen35moe"):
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
        if self.architecture == "granitehybrid":
            writer.add_head_count_kv([self.kv_heads if layer % 4 == 3 else 0 for layer in range(self.layers)])
            writer.add_logit_scale(1)
            writer.add_ssm_conv_kernel(CONVOLUTION)
            writer.add_ssm_state_size(MAMBA_STATE_SIZE)
            writer.add_ssm_group_count(1)
            writer.add_ssm_time_step_rank(2 * self.width // MAMBA_HEAD_SIZE)
            writer.add_ssm_inner_size(2 * self.width)
        else:
            writer.add_head_count_kv(self.kv_heads)
        writer.add_key_length(self.head_size)
        writer.add_value_length(self.head_size)
        writer.add_layer_norm_rms_eps(1e-5)
        if self.window:
            writer.add_sliding_window(self.window)
        if self.experts:
            writer.add_expert_count(self.experts[0])
            writer.add_expert_used_count(self.experts[1])
            writer.add_expert_feed_forward_length(self.hidden)
            writer.add_expert_shared_feed_forward_length(self.hidden)
        if self.delta_heads:
            writer.add_rope_dimension_count(self.head_size // 4)
            writer.add_rope_dimension_sections([self.head_size // 16, self.head_size // 32, self.head_size // 32, 0])
            writer.add_ssm_conv_kernel(CONVOLUTION)
            writer.add_ssm_state_size(DELTA_SIZE)
            writer.add_ssm_group_count(self.delta_heads[0])
            writer.add_ssm_time_step_rank(self.delta_heads[1])
            writer.add_ssm_inner_size(self.delta_heads[1] * DELTA_SIZE)
        if self.architecture == "llama":
            writer.add_rope_freq_base(500000)
            writer.add_tokenizer_model("none")
            return
        tokens = ["<|im_end|>", "<|im_start|>", *map(bytes_to_unicode().__getitem__, range(128))]
        tokens += (f"#{number}" for number in range(len(tokens), self.vocabulary))
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre("gpt-2")
        writer.add_token_list(tokens)
        writer.add_token_types([gguf.TokenType.CONTROL] * 2 + [gguf.TokenType.NORMAL] * (self.vocabulary - 2))
        writer.add_token_merges(["~ ~"])
        writer.add_bos_token_id(0)
        writer.add_eos_token_id(0)

    def write(self, folder: Path, weights: str | WeightTypes = "Q8_0") -> Path:
        """Writes the model one tensor at a time, as fast as the disk allows, unless its file already exists."""
        types = WeightTypes(*[weights] * 4) if isinstance(weights, str) else weights
        path = folder / f"{self.architecture}-{'-'.join(dict.fromkeys(astuple(types)))}.gguf"
        if path.exists():
            return path
        unfinished = path.with_suffix(".part")
        writer = gguf.GGUFWriter(unfinished, self.architecture)
        self._describe(writer)
        shapes = self._shapes()
        matrices = {name for name, shape in shapes.items() if len(shape) > 1 and shape[-1] > CONVOLUTION}
        kinds = {}
        for name, shape in shapes.items():
            is_quantised = name in matrices and not name.endswith("ffn_gate_inp")  # A router stays in f32.
            kinds[name] = gguf.GGMLQuantizationType[types.of(name) if is_quantised else "F32"]
            stored = gguf.quant_shape_to_byte_shape(shape, kinds[name])
            ending = {"ssm_a": "", "ssm_d": "", "bias": "", "ssm_dt": ".bias"}.get(name.rpartition(".")[2], ".weight")
            writer.add_tensor_info(name + ending, stored, np.dtype(np.uint8), math.prod(stored), kinds[name])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        starts = np.random.default_rng(1).integers(PERIODS[32], size=len(shapes))
        for (name, shape), start in zip(shapes.items(), starts, strict=True):
            value = -0.05 if name.endswith("ssm_a") else 1  # A recurrent state decays only if this is negative.
            spread = 1.0 if name == "token_embd" else self.gain / math.sqrt(shape[-1])
            writer.write_tensor_data(
                _matrix(shape, kinds[name], spread, start) if name in matrices else np.full(shape, value, "f4")
            )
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

# These have 4 of the real models' 28 and 24 layers.
QWEN_3_0_6B_CUT = RandomModel("qwen3", 4, 1024, 3072, 16, 8, 128)
QWEN_3_5_0_8B_CUT = RandomModel("qwen35", 4, 1024, 3584, 8, 2, 256, delta_heads=(16, 16))

# These have 4, 4, 2 and 4 of the real models' 40, 32, 32 and 40 layers, and a vocabulary that is cut in proportion.
QWEN_3_5_35B_A3B_CUT = RandomModel(
    "qwen35moe", 4, 2048, 512, 16, 2, 256, delta_heads=(16, 32), experts=(256, 8), vocabulary=24832
)
QWEN_3_5_4B_CUT = RandomModel("qwen35", 4, 2560, 9216, 16, 4, 256, delta_heads=(16, 32), vocabulary=31040)
LLAMA_3_8B_CUT = RandomModel("llama", 2, 4096, 14336, 32, 8, 128, vocabulary=8016)
GRANITE_4_H_MICRO_CUT = RandomModel("granitehybrid", 4, 2048, 8192, 32, 8, 64, vocabulary=10032)
