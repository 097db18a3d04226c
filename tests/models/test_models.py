"""Finding and converting models. The converter is checked against a Llama written here in numpy."""

import io
import json

import ml_dtypes
import numpy as np
import pytest
import sentencepiece
import tokenizers
from gguf.vocab import bytes_to_unicode
from safetensors.numpy import save_file

import ggml_paged
from ggml_paged import Engine, resolve_model
from ggml_paged._models.resolve import DEFAULT_MODEL
from ggml_paged._samples import questions
from oracle import dense_attention

WIDTH, HIDDEN, HEADS, KV_HEADS, HEAD, LAYERS, VOCABULARY = 64, 96, 4, 2, 32, 2, 420
LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}
TEXTS = [*questions()[:8], "It costs 1234.50 €, doesn't it?\n\n  日本語 🙂"]


@pytest.fixture
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PAGED_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def random_weights():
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
    return {
        f"{name}.weight": (draw(shape) / np.sqrt(shape[-1]) + (len(shape) == 1)).astype(ml_dtypes.bfloat16)
        for name, shape in shapes.items()
    }


def write_checkpoint(folder, **config):
    folder.mkdir()
    sizes = {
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
    (folder / "config.json").write_text(json.dumps(sizes | config))
    weights = list(random_weights().items())
    for shard in range(2):
        save_file(dict(weights[shard::2]), folder / f"model-0000{shard + 1}-of-00002.safetensors")
    (folder / "tokenizer.json").write_text(json.dumps(byte_level_tokenizer()))
    return folder


def byte_level_tokenizer():
    merges = [pair.split() for pair in ("Ġ t", "h e", "Ġt he", "i n", "Ġ a", "1 2", "3 4", "' t", "Ċ Ċ", "e Ġ")]
    tokens = [*bytes_to_unicode().values(), *map("".join, merges)]
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True},
        "model": {"type": "BPE", "vocab": {token: i for i, token in enumerate(tokens)}, "merges": merges},
    }


def rope_frequencies(scaling):
    frequencies = 500.0 ** -(np.arange(0, HEAD, 2) / HEAD)
    if scaling is None or "type" in scaling:
        return frequencies / (scaling or {"factor": 1})["factor"]
    wavelengths = 2 * np.pi / frequencies
    smooth = (64 / wavelengths - 1) / (4 - 1)
    blended = (1 - smooth) * frequencies / 8 + smooth * frequencies
    return np.select([wavelengths < 64 / 4, wavelengths > 64 / 1], [frequencies, frequencies / 8], blended)


def numpy_logits(tokens, scaling):
    weights = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in random_weights().items()}
    rotation = np.exp(1j * np.arange(len(tokens))[:, None, None] * rope_frequencies(scaling))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * weights[name]

    def rotate(x):
        rotated = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * rotation
        return np.concatenate([rotated.real, rotated.imag], axis=2)

    x = weights["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = ((h @ weights[f"{layer}.self_attn.{p}_proj"].T).reshape(len(x), -1, HEAD) for p in "qkv")
        x = x + dense_attention(rotate(q), rotate(k), v).reshape(len(x), -1) @ weights[f"{layer}.self_attn.o_proj"].T
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (h @ weights[f"{layer}.mlp.{p}_proj"].T for p in ("gate", "up"))
        x = x + (gate / (1 + np.exp(-gate)) * up) @ weights[f"{layer}.mlp.down_proj"].T
    return norm(x, "model.norm") @ weights["lm_head"].T


@pytest.mark.parametrize(
    ("scaling", "suffix", "tolerance"),
    [
        (None, "", 0.02),
        (None, ":q8_0", 0.3),
        ({"type": "linear", "factor": 4.0}, ":F32", 0.01),
        (LLAMA3_ROPE, ":F32", 0.01),
    ],
    ids=["f16", "q8_0", "linear-rope", "llama3-rope"],
)
@pytest.mark.usefixtures("cache")
def test_a_converted_model_gives_the_logits_of_its_checkpoint(tmp_path, scaling, suffix, tolerance):
    folder = write_checkpoint(tmp_path / "model", rope_scaling=scaling)
    tokens, rows = list(range(3, 400, 5)), []
    with Engine(f"{folder}{suffix}") as engine:
        engine.generate([tokens], 1, on_logits=lambda _, position, logits: rows.append(logits))
    np.testing.assert_allclose(rows, numpy_logits(tokens, scaling), atol=tolerance)


def test_a_model_can_be_quantised_to_q4_k_m(tmp_path, cache):
    folder = write_checkpoint(tmp_path / "model")
    model = resolve_model(f"{folder}:q4_k_m")
    assert list(cache.rglob("*.gguf")) == [model]
    assert model.stat().st_size < resolve_model(f"{folder}:Q8_0").stat().st_size
    with Engine(model) as engine:
        assert len(engine.generate([[3, 4]], 2, ignore_eos=True)[0].tokens) == 2


def assert_tokenizes_as(model, encode):
    with Engine(model) as engine:
        assert [engine.tokenize(text) for text in TEXTS] == [encode(text) for text in TEXTS]


@pytest.mark.usefixtures("cache")
def test_a_converted_byte_level_tokenizer_gives_its_tokens(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    original = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json")).compile()
    assert_tokenizes_as(folder, lambda text: original.encode(text).ids)


@pytest.mark.usefixtures("cache")
def test_a_converted_sentencepiece_tokenizer_gives_its_tokens(tmp_path):
    folder, trained = write_checkpoint(tmp_path / "model"), io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(questions()),
        model_writer=trained,
        model_type="bpe",
        vocab_size=400,
        byte_fallback=True,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        minloglevel=2,
    )
    (folder / "tokenizer.json").unlink()
    (folder / "tokenizer.model").write_bytes(trained.getvalue())
    original = sentencepiece.SentencePieceProcessor(model_proto=trained.getvalue())
    assert_tokenizes_as(folder, lambda text: original.encode(text, add_bos=True))


@pytest.mark.real_model
def test_smollm_tokenizes_as_its_own_tokenizer_does(smollm):
    original = tokenizers.Tokenizer.from_pretrained(DEFAULT_MODEL).compile()
    assert_tokenizes_as(smollm, lambda text: original.encode(text).ids)


def test_a_model_is_converted_once_and_again_when_it_changes(tmp_path, cache):
    folder = write_checkpoint(tmp_path / "model")
    first = resolve_model(folder)
    written = first.stat().st_mtime_ns
    assert first.parent == cache / "models-v1"
    assert (resolve_model(folder), first.stat().st_mtime_ns) == (first, written)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("500.0", "9000.0"))
    assert resolve_model(folder).read_bytes() != first.read_bytes()


@pytest.mark.parametrize(
    ("config", "damaged_file", "cause"),
    [
        ({"model_type": "gpt2"}, None, "of the gpt2 family.*python convert_hf_to_gguf.py /.*/model --outfile"),
        ({"rope_scaling": {"type": "yarn"}}, None, "RoPE scaling is yarn"),
        ({"sliding_window": 64}, None, "sliding window"),
        ({}, "config.json", "config.json is missing or damaged"),
        ({}, "tokenizer.json", "may be damaged"),
        ({}, "model-00002-of-00002.safetensors", "may be damaged"),
    ],
)
def test_a_checkpoint_that_cannot_be_converted_says_why_and_leaves_no_file(
    tmp_path, cache, config, damaged_file, cause
):
    folder = write_checkpoint(tmp_path / "model", **config)
    if damaged_file:
        (folder / damaged_file).write_bytes((folder / damaged_file).read_bytes()[:-50])
    with pytest.raises(ggml_paged.ModelError, match=cause):
        resolve_model(folder)
    assert [path for path in cache.rglob("*") if path.is_file()] == []


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", ["someone/model", "someone/model/weights.gguf"])
def test_a_failed_download_names_the_model_and_the_cause(monkeypatch, name):
    def refuse(*_):
        raise ConnectionError("404 Client Error\nand pages of advice")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr("huggingface_hub.list_repo_files", refuse)
    with pytest.raises(ggml_paged.ModelError, match=f"cannot download the model {name} .*: 404 Client Error$"):
        resolve_model(name)
