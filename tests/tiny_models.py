"""Writes small GGUF models and adapters with random weights.

The weights are scaled so that attention is sharp and matters to the logits: reading a wrong key must show. The
tokenizer has one token for each byte, followed by an end-of-text token.
"""

import gguf
import numpy as np
from gguf.vocab import bytes_to_unicode

WIDTH, HIDDEN, LAYERS, CONTEXT = 96, 128, 3, 2048
END_OF_TEXT = 256
VOCABULARY = 258

# architecture: (heads, KV heads, head size)
SHAPES = {
    "llama": (3, 1, 32),
    "qwen2": (6, 2, 16),
    "qwen3": (4, 2, 64),  # heads x size is not the width
    "falcon": (12, 1, 8),
    "starcoder2": (4, 4, 24),
    "gemma2": (4, 2, 32),  # a soft cap, and a sliding window in every other layer
    "refact": (4, 1, 24),  # ALiBi
    "gemma3": (4, 2, 32),  # a sliding window in every other layer
    "qwen2vl": (3, 1, 32),  # M-RoPE
    "qwen35": (2, 1, 32),  # hybrid: gated delta net
    "lfm2": (3, 1, 32),  # hybrid: short convolutions
    "qwen4exp": (2, 1, 32),  # hybrid, with sparse attention over pooled keys, and n-gram embeddings
}

WINDOW = 24
DELTA_HEADS, DELTA_SIZE = 2, 16

# A token of qwen4exp attends to TOP_K keys and its own last few. With so many heads, the indexer's scores do not tie.
TOP_K, INDEXER_HEADS = 32, 16
RESIDUALS, MIXER_RANK, NGRAM_HEADS = 2, 8, 2


def _recurrent_shapes(architecture, width):
    if architecture == "lfm2":
        rows = {"shortconv.in_proj": 3 * width, "shortconv.out_proj": width}
        return {f"{name}.weight": (count, width) for name, count in rows.items()} | {
            "shortconv.conv.weight": (width, 3)
        }
    values = DELTA_HEADS * DELTA_SIZE
    channels = 2 * DELTA_SIZE + values
    rows = {"attn_qkv": channels, "attn_gate": values, "ssm_beta": DELTA_HEADS, "ssm_alpha": DELTA_HEADS}
    return {f"{name}.weight": (count, width) for name, count in rows.items()} | {
        "ssm_conv1d.weight": (channels, 4),
        "ssm_norm.weight": (DELTA_SIZE,),
        "ssm_out.weight": (width, values),
        "ssm_dt.bias": (DELTA_HEADS,),
        "ssm_a": (DELTA_HEADS,),
    }


def _hybrid_layer_shapes(architecture, width, hidden, layer):
    """The even layers are recurrent. A layer after the model's own is the head for multi-token prediction (MTP)."""
    shapes = _layer_shapes(architecture, width, hidden, 0)
    if architecture != "lfm2":
        shapes["post_attention_norm.weight"] = shapes.pop("ffn_norm.weight")
        shapes["attn_q.weight"] = (2 * shapes["attn_q.weight"][0], width)  # with its gate
    if layer == LAYERS:
        norms = {f"nextn.{name}.weight": (width,) for name in ("enorm", "hnorm")}
        return shapes | norms | {"nextn.eh_proj.weight": (width, 2 * width)}
    if layer % 2 == 1:
        return shapes
    others = {name: shape for name, shape in shapes.items() if name == "attn_norm.weight" or name[:5] != "attn_"}
    return others | _recurrent_shapes(architecture, width)


def _mixer_shapes(name, width):
    rows = RESIDUALS * width
    return {f"{name}_norm": (rows,), f"{name}_down": (MIXER_RANK, rows), f"{name}_up": (rows, MIXER_RANK)}


def _sparse_layer_shapes(width, hidden, experts, layer):
    """A layer of qwen4exp is one of qwen35 with an indexer and experts, and with mixers in place of its norms."""
    rows, size = RESIDUALS * width, SHAPES["qwen4exp"][2]
    shapes = {"ffn_gate_inp": (experts, width), "ffn_gate_inp_shexp": (width,)}
    for part, shape in {"up": (hidden, width), "gate": (hidden, width), "down": (width, hidden)}.items():
        shapes |= {f"ffn_{part}_exps": (experts, *shape), f"ffn_{part}_shexp": shape}
    for name in ("hc_attn", "hc_ffn"):
        shapes |= _mixer_shapes(name, width) | {f"{name}_inject": (RESIDUALS, rows)}
    if layer == 0:
        shapes |= {f"ple_norm_{part}": (rows,) for part in ("key", "query", "conv")}
        shapes |= {"ple_key": (rows, width), "ple_value": (width, width), "ple_conv1d": (rows, 4)}
    if layer % 2 == 1:
        shapes |= {"indexer.q_proj": (INDEXER_HEADS * size, width), "indexer.k_proj": (size, width)}
        shapes |= {"indexer.q_norm": (size,), "indexer.k_norm": (size,)}
    if layer == LAYERS:
        shapes |= _mixer_shapes("nextn.hc_head", width) | {"nextn.hnorm": (rows,)}
    hybrid = _hybrid_layer_shapes("qwen4exp", width, hidden, layer)
    kept = {name: shape for name, shape in hybrid.items() if not name.startswith(("ffn_", "attn_norm", "post_"))}
    return kept | {f"{name}.weight": shape for name, shape in shapes.items()}


def _describe_sparse_model(writer, width, layers):
    numbers = {
        "attention.indexer.head_count": INDEXER_HEADS,
        "attention.indexer.key_length": SHAPES["qwen4exp"][2],
        "attention.indexer.top_k": TOP_K,
        "hyper_connection.count": RESIDUALS,
        "hyper_connection.low_rank": MIXER_RANK,
        "ple.ngram_size": NGRAM_HEADS + 1,
        "ple.heads_per_ngram": 1,
        "ple.conv_kernel": 4,
        "ple.eos_token_id": END_OF_TEXT,
        "ple.image_token_id": END_OF_TEXT + 1,
        "embedding_length_per_layer_input": width // NGRAM_HEADS,
    }
    for name, value in numbers.items():
        writer.add_uint32(f"qwen4exp.{name}", value)
    kinds = gguf.GGUFValueType
    for name, values, kind in (
        ("attention.compress_ratios", [4] * layers, kinds.UINT32),
        ("ple.layers", [0], kinds.UINT32),
        ("ple.layer_multipliers", [1, 3, 5], kinds.UINT64),
        ("ple.head_offsets", [0, VOCABULARY], kinds.UINT64),
        ("ple.head_vocab_sizes", [VOCABULARY] * NGRAM_HEADS, kinds.UINT64),
    ):
        writer.add_key_value(f"qwen4exp.{name}", values, kinds.ARRAY, kind)


def _describe_memory(writer, architecture, mtp):
    if architecture in ("gemma2", "gemma3"):
        writer.add_sliding_window(WINDOW)
    if architecture == "gemma2":
        writer.add_attn_logit_softcapping(2.0)
    if architecture == "gemma3":
        writer.add_uint32("gemma3.attention.sliding_window_pattern", 2)
    if architecture in ("qwen2vl", "qwen35", "qwen4exp"):
        writer.add_rope_dimension_sections([6, 5, 5, 0])
    if architecture == "lfm2":
        writer.add_shortconv_l_cache(3)
    if architecture in ("qwen35", "qwen4exp"):
        writer.add_ssm_conv_kernel(4)
        writer.add_ssm_inner_size(DELTA_HEADS * DELTA_SIZE)
        writer.add_ssm_state_size(DELTA_SIZE)
        writer.add_ssm_time_step_rank(DELTA_HEADS)
        writer.add_ssm_group_count(1)
        writer.add_uint32(f"{architecture}.full_attention_interval", 2)
    if mtp:
        writer.add_uint32(f"{architecture}.nextn_predict_layers", 1)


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
    if architecture in ("qwen2", "qwen2vl", "starcoder2"):
        shapes |= {f"{name}.bias": (count,) for name, count in rows.items()}
    if architecture == "starcoder2":
        shapes |= {f"{name}.bias": (width,) for name in ("attn_norm", "attn_output", "ffn_norm", "ffn_down")}
        return shapes | {"ffn_up.bias": (hidden,)}
    if architecture in ("qwen3", "gemma3", "qwen35", "qwen4exp", "lfm2"):
        shapes |= {"attn_q_norm.weight": (size,), "attn_k_norm.weight": (size,)}
    if architecture in ("gemma2", "gemma3"):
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
    if name.endswith("norm.weight") or ".ple_norm_" in name:
        return 1 + values / 10
    if name.endswith(".bias"):
        return values / 10
    if name.endswith("ssm_a"):  # The decay is slow, so that a wrong state shows for many tokens.
        return values / 100 - 0.05
    if name.endswith(("conv.weight", "conv1d.weight")):  # ggml convolves only in f32.
        return values / 2
    return (values * (1.0 if name.endswith("token_embd.weight") else 1.5 / np.sqrt(shape[-1]))).astype(np.float16)


def _add_tokenizer(writer, ascii_only=False):
    """With `ascii_only`, any tokens make valid UTF-8, because the tokens from 128 up are pairs of characters."""
    letters = bytes_to_unicode()
    tokens = [f"_{letters[byte - 128]}" if ascii_only and byte >= 128 else letters[byte] for byte in range(256)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([*tokens, "<|endoftext|>", "~~"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 256 + [gguf.TokenType.CONTROL, gguf.TokenType.NORMAL])
    writer.add_token_merges(["~ ~"])
    writer.add_bos_token_id(END_OF_TEXT)
    writer.add_eos_token_id(END_OF_TEXT)


def _add_sentencepiece(writer):
    """This tokenizer puts a first token and a space before each text, as that of Llama 2 does."""
    kinds = gguf.TokenType
    texts = {byte: "\u2581" if byte == 32 else chr(byte) for byte in range(32, 127)}
    writer.add_tokenizer_model("llama")
    writer.add_token_list([texts.get(byte, f"<0x{byte:02X}>") for byte in range(256)] + ["<|endoftext|>", "\u2581a"])
    writer.add_token_types(
        [kinds.NORMAL if b in texts else kinds.BYTE for b in range(256)] + [kinds.CONTROL, kinds.NORMAL]
    )
    writer.add_token_scores([0.0] * VOCABULARY)
    for add in (writer.add_bos_token_id, writer.add_eos_token_id, writer.add_unk_token_id):
        add(END_OF_TEXT)


def write_tiny_model(
    path,
    architecture,
    tokenizer=True,
    seed=0,
    chat_template=None,
    ascii_only=False,
    *,
    wide=False,
    experts=0,
    mtp=False,
    longrope=None,
    letters=None,
    decision_template=None,
):
    """Writes a model to `path`, and returns the path.

    `wide` makes the rows long enough for K-quants. In a context of more than `longrope` tokens, the model uses its long
    RoPE factors. With `letters`, the model generates little but those letters, so that drafts are often accepted and
    stop strings often appear.
    """
    width, hidden = (256, 256) if wide else (WIDTH, HIDDEN)
    heads, kv_heads, size = SHAPES[architecture]
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_vocab_size(VOCABULARY)
    writer.add_context_length(CONTEXT)
    writer.add_block_count(LAYERS + mtp)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(hidden)
    writer.add_head_count(heads)
    writer.add_head_count_kv([kv_heads * (i % 2) for i in range(LAYERS)] if architecture == "lfm2" else kv_heads)
    writer.add_key_length(size)
    writer.add_value_length(size)
    writer.add_layer_norm_eps(1e-5)
    writer.add_layer_norm_rms_eps(1e-5)
    _describe_memory(writer, architecture, mtp)
    if architecture == "qwen4exp":
        experts = experts or 2
        _describe_sparse_model(writer, width, LAYERS + mtp)
        writer.add_expert_feed_forward_length(hidden)
    if longrope:
        writer.add_rope_scaling_type(gguf.RopeScalingType.LONGROPE)
        writer.add_rope_scaling_orig_ctx_len(longrope)
        writer.add_tensor("rope_factors_long.weight", np.linspace(1, 8, size // 2, dtype=np.float32))
        writer.add_tensor("rope_factors_short.weight", np.ones(size // 2, dtype=np.float32))
    if experts:
        writer.add_expert_count(experts)
        writer.add_expert_used_count(2)
    if chat_template:
        writer.add_chat_template(chat_template)
    if decision_template:
        writer.add_string(f"{architecture}.decision.type", "openjev")
        writer.add_string("tokenizer.chat_template.systemone", decision_template)
    if tokenizer == "sentencepiece":
        _add_sentencepiece(writer)
    elif tokenizer:
        _add_tokenizer(writer, ascii_only)
    else:
        writer.add_tokenizer_model("none")

    last_norm = "token_embd_norm" if architecture == "lfm2" else "output_norm"
    shapes = {"token_embd.weight": (VOCABULARY, width), f"{last_norm}.weight": (width,)}
    if architecture != "gemma2":
        shapes["output.weight"] = (VOCABULARY, width)
    if architecture in ("falcon", "starcoder2"):
        shapes["output_norm.bias"] = (width,)
    if architecture == "qwen4exp":
        del shapes["output_norm.weight"]
        shapes |= {f"{name}.weight": shape for name, shape in _mixer_shapes("output_hc", width).items()}
        shapes["per_layer_token_embd.weight"] = (NGRAM_HEADS * VOCABULARY, width // NGRAM_HEADS)
    for layer in range(LAYERS + mtp):
        if architecture == "qwen4exp":
            own = _sparse_layer_shapes(width, hidden, experts, layer)
        elif architecture in ("qwen35", "lfm2"):
            own = _hybrid_layer_shapes(architecture, width, hidden, layer)
        else:
            own = _layer_shapes(architecture, width, hidden, experts)
        shapes |= {f"blk.{layer}.{name}": shape for name, shape in own.items()}
    random = np.random.default_rng(seed)
    for name, shape in shapes.items():
        tensor = _random_tensor(random, name, shape)
        if letters and name == "output.weight":
            tensor[list(letters.encode())] *= 20
            tensor /= 10
        # A matmul in f16 rounds enough to change which keys an indexer selects.
        writer.add_tensor(name, tensor.astype(np.float32) if architecture == "qwen4exp" else tensor)
    return _write(writer, path)


def with_a_tokenizer(source, path, top_k=None):
    """Copies one of llama.cpp's test models, and gives the copy a tokenizer that maps its 128 tokens to ASCII.

    The indexers of those models select every key. With `top_k`, they select that many keys or blocks of keys.
    """
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    for name, field in reader.fields.items():
        if not name.startswith(("GGUF.", "tokenizer.", "general.architecture")) and field.contents() != []:
            value = top_k if top_k and name.endswith(".indexer.top_k") else field.contents()
            writer.add_key_value(name, value, field.types[0], *field.types[1:])
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list([bytes_to_unicode()[byte] for byte in range(128)])
    writer.add_token_merges(["~ ~"])
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    return _write(writer, path)


def write_tiny_lora(path, seed, architecture="llama", layer=0, invocation=None):
    """Writes an adapter for a tiny model with one KV head of 32. It changes the keys, so wrongly shared KV shows.

    With `invocation`, a list of tokens, it is an activated LoRA.
    """
    writer = gguf.GGUFWriter(path, architecture)
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", 4)
    if invocation:
        name, kinds = "adapter.alora.invocation_tokens", gguf.GGUFValueType
        writer.add_key_value(name, invocation, kinds.ARRAY, kinds.UINT32)
    random = np.random.default_rng(seed)
    for part, shape in {"a": (4, WIDTH), "b": (32, 4)}.items():
        writer.add_tensor(f"blk.{layer}.attn_k.weight.lora_{part}", _random_tensor(random, part, shape))
    return _write(writer, path)


def write_full_lora(path, model, seed, rank=4, dtype="F16", only=""):
    """Writes an adapter for each of a model's matrices whose name starts with `only`, experts included.

    Stock aborts on an adapter for embeddings that also give the logits, so those are left out unless they are named.
    """
    reader = gguf.GGUFReader(model)
    writer = gguf.GGUFWriter(path, reader.fields["general.architecture"].contents())
    writer.add_type("adapter")
    writer.add_string("adapter.type", "lora")
    writer.add_float32("adapter.lora.alpha", rank / 2)
    random, dtype = np.random.default_rng(seed), gguf.GGMLQuantizationType[dtype]
    is_tied = all(tensor.name != "output.weight" for tensor in reader.tensors)
    for tensor in reader.tensors:
        if len(tensor.shape) not in (2, 3) or not (tensor.name.startswith(only) and tensor.name.endswith(".weight")):
            continue
        if is_tied and tensor.name == "token_embd.weight" and not only:
            continue
        *experts, rows, width = map(int, reversed(tensor.shape))
        shapes = {"a": (*experts, rank, width), "b": (*experts, rows, rank)}
        if tensor.name.endswith("token_embd.weight"):
            shapes = {"a": (rows, rank), "b": (width, rank)}
        size = float(np.std(gguf.quants.dequantize(tensor.data, tensor.tensor_type)))
        for part, shape in shapes.items():
            values = random.standard_normal(shape, dtype=np.float32) * (size if part == "a" else rank**-0.5)
            fits = shape[-1] % gguf.GGML_QUANT_SIZES[dtype][0] == 0
            stored = dtype if fits else gguf.GGMLQuantizationType.F32
            writer.add_tensor(f"{tensor.name}.lora_{part}", gguf.quants.quantize(values, stored), raw_dtype=stored)
    return _write(writer, path)


def _write(writer, path):
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
