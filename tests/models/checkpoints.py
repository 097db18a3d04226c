"""Writes tiny checkpoints in Hugging Face's layout, with each kind of tokenizer."""

import functools
import io
import json

import ml_dtypes
import numpy as np
import sentencepiece
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

from ggml_paged._samples import questions

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, LAYERS, VOCABULARY = 64, 96, 4, 2, 32, 2, 420
INDEX, SHARDS = "model.safetensors.index.json", [f"model-0000{shard}-of-00002.safetensors" for shard in (1, 2)]
CONFIG = {
    "model_type": "llama",
    "hidden_size": WIDTH,
    "intermediate_size": HIDDEN,
    "num_attention_heads": HEADS,
    "num_key_value_heads": KV_HEADS,
    "head_dim": HEAD,
    "num_hidden_layers": LAYERS,
    "vocab_size": VOCABULARY,
    "max_position_embeddings": 512,
    "rms_norm_eps": 1e-5,
    "rope_theta": 500.0,
}

# No merge makes "hey", so only `ignore_merges` gives that token.
MERGES = [
    pair.split() for pair in ("Ġ t", "h e", "Ġt he", "i n", "Ġ a", "1 2", "3 4", "' t", "Ċ Ċ", "e Ġ", "Ġ Ġ", "e y")
]
TOKENS = [*bytes_to_unicode().values(), *map("".join, MERGES), "hey"]
BOS, EOS, FREE = range(len(TOKENS), len(TOKENS) + 3)

BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
LLAMA3_SPLIT = {
    "type": "Split",
    "pattern": {
        "Regex": r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
        r"|\s*[\r\n]+|\s+(?!\S)|\s+"
    },
    "behavior": "Isolated",
    "invert": False,
}
SPACES = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}


def in_turn(*steps):
    return {"type": "Sequence", "pretokenizers": list(steps)}


def llama3_words(**changes):
    return in_turn(LLAMA3_SPLIT | changes, BYTE_LEVEL | {"use_regex": False})


def added(i, text, special=True, **flags):
    plain = dict.fromkeys(["single_word", "lstrip", "rstrip", "normalized"], False)
    return {"id": i, "content": text, "special": special, **plain, **flags}


def around(before=(), after=()):
    """Returns a post-processor that puts tokens around a text. Each token is a pair of its id and its text."""
    first, last = ([{"SpecialToken": {"id": text, "type_id": 0}} for _, text in side] for side in (before, after))
    single = [*first, {"Sequence": {"id": "A", "type_id": 0}}, *last]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}],
        "special_tokens": {text: {"id": text, "ids": [i], "tokens": [text]} for i, text in (*before, *after)},
    }


def byte_level(*more, model=None, settings=None, **stages):
    """Returns the files of a tokenizer like GPT-2's, with `more` added tokens and other stages or settings."""
    pipeline = {
        "version": "1.0",
        "added_tokens": [added(BOS, "<|bos|>"), added(EOS, "<|eos|>"), *more],
        "pre_tokenizer": BYTE_LEVEL,
        "decoder": BYTE_LEVEL,
        "model": {"type": "BPE", "vocab": {text: i for i, text in enumerate(TOKENS)}, "merges": MERGES} | (model or {}),
    }
    named = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": "<|eos|>"}
    return {"tokenizer.json": pipeline | stages, "tokenizer_config.json": named | (settings or {})}


@functools.cache
def trained(**changes):
    """Returns a tokenizer.model of 400 tokens, by default with the settings of Llama 2's."""
    options = {"model_type": "bpe", "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "vocab_size": 400, "minloglevel": 2, "num_threads": 1, **changes}
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(sentence_iterator=iter(questions()), model_writer=model, **options)
    return model.getvalue()


def sentencepiece_alone(settings=None, **changes):
    return {"tokenizer.model": trained(**changes), "tokenizer_config.json": {"add_bos_token": True} | (settings or {})}


def metaspace(scheme, *more, settings=None, **stages):
    """Returns the files that transformers saves for `trained`. With no `scheme`, they have its older form."""
    original = sentencepiece.SentencePieceProcessor(model_proto=trained())
    ids = {original.id_to_piece(i): i for i in range(len(original))}
    merges = [[t[:i], t[i:]] for t in ids for i in range(1, len(t)) if t[:i] in ids and t[i:] in ids]
    decoders = [{"type": "Replace", "pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}]
    pipeline = {
        "version": "1.0",
        "added_tokens": [added(0, "<unk>"), added(1, "<s>"), added(2, "</s>"), *more],
        "post_processor": around([(1, "<s>")]),
        "decoder": {"type": "Sequence", "decoders": [*decoders, {"type": "Fuse"}]},
        "model": {"type": "BPE", "unk_token": "<unk>", "byte_fallback": True, "vocab": ids, "merges": merges},
    }
    if scheme:
        pipeline["pre_tokenizer"] = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": scheme, "split": False}
    else:
        pipeline["normalizer"] = {"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, SPACES]}
    named = {"bos_token": "<s>", "eos_token": "</s>"} | (settings or {})
    return {"tokenizer.model": trained(), "tokenizer.json": pipeline | stages, "tokenizer_config.json": named}


def random_weights(biases=False):
    layer = {
        "input_layernorm": (WIDTH,),
        "post_attention_layernorm": (WIDTH,),
        "self_attn.q_proj": (HEADS * HEAD, WIDTH),
        "self_attn.k_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.v_proj": (KV_HEADS * HEAD, WIDTH),
        "self_attn.o_proj": (WIDTH, HEADS * HEAD),
        "mlp.gate_proj": (HIDDEN, WIDTH),
        "mlp.up_proj": (HIDDEN, WIDTH),
        "mlp.down_proj": (WIDTH, HIDDEN),
    }
    shapes = {"model.embed_tokens": (VOCABULARY, WIDTH), "model.norm": (WIDTH,), "lm_head": (VOCABULARY, WIDTH)}
    shapes |= {f"model.layers.{i}.{name}": shape for i in range(LAYERS) for name, shape in layer.items()}
    draw = np.random.default_rng(0).standard_normal
    weights = {f"{name}.weight": draw(s) / np.sqrt(s[-1]) + (len(s) == 1) for name, s in shapes.items()}
    weights |= {f"{name}.bias": draw(s[0]) / 4 for name, s in shapes.items() if biases and name.endswith("_proj")}
    return {name: weight.astype(ml_dtypes.bfloat16) for name, weight in weights.items()}


def write_checkpoint(folder, files=None, weights=None, **config):
    """`files` are the tokenizer's and any others. A file or a weight that is given as None is left out."""
    folder.mkdir()
    tensors = [(name, weight) for name, weight in (random_weights() | (weights or {})).items() if weight is not None]
    for i, shard in enumerate(SHARDS):
        save_file(dict(tensors[i::2]), folder / shard)
    index = {"weight_map": {name: SHARDS[i % 2] for i, (name, _) in enumerate(tensors)}}
    for name, content in ({"config.json": CONFIG | config, INDEX: index} | (files or byte_level())).items():
        (folder / name).parent.mkdir(exist_ok=True)
        if content is None:
            (folder / name).unlink(missing_ok=True)
        else:
            (folder / name).write_bytes(content if isinstance(content, bytes) else json.dumps(content).encode())
    return folder
