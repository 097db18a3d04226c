"""Small models with random weights.

The weights are scaled so that attention is sharp and matters to the logits: reading a wrong key must show. The
tokenizer is one token a byte, with an end-of-text token after them.
"""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

WIDTH, HIDDEN, LAYERS, CONTEXT = 96, 128, 3, 2048
END_OF_TEXT = 256
VOCABULARY = 258

# Heads, KV heads, head size.
SHAPES = {
    "llama": (3, 1, 32),
    "qwen2": (6, 2, 16),
    "qwen3": (4, 2, 64),  # heads x size is not the width
    "falcon": (12, 1, 8),
    "starcoder2": (4, 4, 24),
    "gemma2": (4, 2, 32),  # a soft cap, and a sliding window in every other layer
    "refact": (4, 1, 24),  # ALiBi
}


def _layer_shapes(architecture, width, hidden, experts):
    heads, kv_heads, size = SHAPES[architecture]
    q, kv = heads * size, kv_heads * size
    shapes = {
        "attn_norm.weight": (width,),
        "attn_output.weight": (width, q),
        "ffn_up.weight": (hidden, width),
        "ffn_down.weight": (width, hidden),
    }
    if architecture == "falcon":
        return shapes | {"attn_norm.bias": (width,), "attn_qkv.weight": (q + 2 * kv, width)}
    rows = {"attn_q": q, "attn_k": kv, "attn_v": kv}
    shapes |= {f"{name}.weight": (count, width) for name, count in rows.items()} | {"ffn_norm.weight": (width,)}
    if architecture in ("qwen2", "starcoder2"):
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if architecture == "starcoder2":
        shapes |= {f"{name}.bias": (width,) for name in ("attn_norm", "attn_output", "ffn_norm", "ffn_down")}
        return shapes | {"ffn_up.bias": (hidden,)}
    if architecture == "qwen3":
        shapes |= {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}
    if architecture == "gemma2":
        shapes |= {"post_attention_norm.weight": (width,), "post_ffw_norm.weight": (width,)}
    shapes["ffn_gate.weight"] = (hidden, width)
    if experts:
        shapes |= {
            f"ffn_{part}_exps.weight": (experts, *shapes.pop(f"ffn_{part}.weight")) for part in ("up", "down", "gate")
        }
        shapes["ffn_gate_inp.weight"] = (experts, width)
    return shapes


def _random_tensor(random, name, shape):
    values = random.standard_normal(shape, dtype=np.float32)
    if name.endswith("norm.weight"):
        return 1 + values / 10
    if name.endswith(".bias"):
        return values / 10
    return (values * (1.0 if name == "token_embd.weight" else 1.5 / np.sqrt(shape[-1]))).astype(np.float16)


def _add_tokenizer(writer, ascii_only=False):
    """With `ascii_only`, any tokens make valid UTF-8: those of the upper bytes are pairs of letters."""
    letters = bytes_to_unicode()
    tokens = [f"_{letters[byte - 128]}" if ascii_only and byte >= 128 else letters[byte] for byte in range(256)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "<|endoftext|>", "~~"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL, gguf.TokenType.NORMAL])
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(END_OF_TEXT)
    writer.add_eos_token_id(END_OF_TEXT)


def write_tiny_model(
    path, architecture, tokenizer=True, seed=0, chat_template=None, ascii_only=False, *, wide=False, experts=0
):
    """`wide` is enough for K-quants."""
    width, hidden = (256, 256) if wide else (WIDTH, HIDDEN)
    heads, kv_heads, size = SHAPES[architecture]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(LAYERS)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv(kv_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    if architecture == "gemma2":
        writer.add_sliding_window(24)
        writer.add_attn_logit_softcapping(2.0)
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if chat_template:
        writer.add_chat_template(chat_template)
    if tokenizer:
        _add_tokenizer(writer, ascii_only)
    else:
        writer.add_tokenizer_model("none")

    shapes = {"token_embd.weight": (VOCABULARY, width), "output_norm.weight": (width,)}
    if architecture != "gemma2":
        shapes["output.weight"] = (VOCABULARY, width)
    if architecture in ("falcon", "starcoder2"):
        shapes["output_norm.bias"] = (width,)
    for layer in range(LAYERS):
        shapes |= {
            f"blk.{layer}.{name}": shape for name, shape in _layer_shapes(architecture, width, hidden, experts).items()
        }
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        writer.add_tensor(name, _random_tensor(random, name, shape))
    return _write(writer, path)


def with_a_tokenizer(source, path):
    """A copy of one of llama.cpp's test models, whose 128 tokens then are ASCII."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "tokenizer.", "general.architecture")) and field.contents() != []:
            writer.add_key_value(name, field.contents(), field.types[0], *field.types[1:])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([bytes_to_unicode()[byte] for byte in range(128)])
    writer.add_token_merges(["~ ~"])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    return _write(writer, path)


def write_tiny_lora(path, seed):
    """For the tiny llama. It changes the keys, so KV from without it is wrong."""
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    random = np.random.default_rng(seed)
    for part, shape in {"a": (4, WIDTH), "b": (32, 4)}.items():
        writer.add_tensor(f"blk.0.attn_k.weight.lora_{part}", _random_tensor(random, part, shape))
    return _write(writer, path)


def _write(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
