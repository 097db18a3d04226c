"""Converts a Llama-family model from Hugging Face's layout to GGUF, with no need of torch."""

import re
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path

import gguf
import numpy as np
from safetensors import SafetensorError

from .._errors import ModelError
from . import chat_templates
from .config import Json, UnfitError, read_config
from .llama_converter import NeedsLlamaConverterError
from .vocabulary import add_vocabulary
from .weights import INDEX, add_weights

# These are all the files that the converter reads, except for the weights.
SMALL_FILES = (
    "config.json",
    "generation_config.json",
    "adapter_config.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    *chat_templates.FILES,
    INDEX,
)

_FILE_TYPES = {
    "F16": gguf.LlamaFileType.MOSTLY_F16,
    "Q8_0": gguf.LlamaFileType.MOSTLY_Q8_0,
    "F32": gguf.LlamaFileType.ALL_F32,
}


def changes_tokens(title: str) -> bool:
    """True if llama.cpp would strip the spaces around special tokens in a model whose general.name is `title`."""
    return re.search("phi-?3|modern-bert", title, re.IGNORECASE) is not None


@contextmanager
def explaining(name: str) -> Iterator[None]:
    """Turns the errors of the converter's modules into a ModelError with the model's name and the way out."""
    try:
        yield
    except UnfitError as error:
        raise ModelError(f"cannot convert the model {name}, because {error}") from error
    except ModelError as error:
        raise NeedsLlamaConverterError(
            f"the model {name} needs llama.cpp's own converter, because {error}: install it with "
            '`pip install ".[convert]"` in ggml-paged\'s checkout, or use a GGUF file of the model'
        ) from error
    except (
        SafetensorError,
        ArithmeticError,
        AttributeError,
        LookupError,
        RuntimeError,
        TypeError,
        ValueError,
    ) as error:
        cause = f"its files lack the field {error}" if isinstance(error, KeyError) else error
        raise ModelError(
            f"cannot convert the model {name}, which may be damaged: {cause}. Mend its files, or download them again"
        ) from error


def check_small_files(folder: Path, name: str) -> None:
    """Raises ModelError unless `convert` supports the model, as far as that shows without its weights."""
    with explaining(name):
        _add_metadata(gguf.GGUFWriter(None, "llama"), folder, read_config(folder))


def convert(folder: Path, target: Path, name: str, weight_type: str | None) -> None:
    """Writes the model into `target`. With no `weight_type`, it leaves out the weights, and does not need them."""
    with explaining(name), closing(gguf.GGUFWriter(target, "llama", use_temp_file=True)) as writer:
        config, title = read_config(folder), Path(name).name
        writer.add_name("Llama" if changes_tokens(title) else title)
        _add_metadata(writer, folder, config)
        if weight_type:
            writer.add_file_type(_FILE_TYPES[weight_type])
            writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
            add_weights(writer, folder, config, gguf.GGMLQuantizationType[weight_type])
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()


def _add_metadata(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(config["head_dim"])
    writer.add_value_length(config["head_dim"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    _add_rope(writer, config["rope"], config["head_dim"])
    add_vocabulary(writer, folder, config)


def _add_rope(writer: gguf.GGUFWriter, rope: Json, dim: int) -> None:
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
