"""Finding and converting models. The converter is checked against a Llama written here in numpy."""

import numpy as np
import pytest
from checkpoints import HEAD, INDEX, LAYERS, SHARDS, byte_level, random_weights, write_checkpoint
from safetensors.numpy import save_file

import ggml_paged
from ggml_paged import Engine, resolve_model
from oracle import dense_attention

LLAMA3_ROPE = {
    "rope_type": "llama3",
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 64,
}


def rope_frequencies(scaling):
    frequencies = 500.0 ** -(np.arange(0, HEAD, 2) / HEAD)
    if scaling is None or "type" in scaling:
        return frequencies / (scaling or {"factor": 1})["factor"]
    wavelengths = 2 * np.pi / frequencies
    smooth = (64 / wavelengths - 1) / (4 - 1)
    blended = (1 - smooth) * frequencies / 8 + smooth * frequencies
    return np.select([wavelengths < 64 / 4, wavelengths > 64 / 1], [frequencies, frequencies / 8], blended)


def numpy_logits(tokens, scaling, tensors):
    weights = {name.removesuffix(".weight"): value.astype(np.float64) for name, value in tensors.items()}
    rotation = np.exp(1j * np.arange(len(tokens))[:, None, None] * rope_frequencies(scaling))

    def norm(x, name):
        return x / np.sqrt((x * x).mean(axis=1, keepdims=True) + 1e-5) * weights[name]

    def project(x, name):
        return x @ weights[f"{name}_proj"].T + weights.get(f"{name}_proj.bias", 0)

    def rotate(x):
        rotated = (x[..., : HEAD // 2] + 1j * x[..., HEAD // 2 :]) * rotation
        return np.concatenate([rotated.real, rotated.imag], axis=2)

    x = weights["model.embed_tokens"][tokens]
    for layer in (f"model.layers.{i}" for i in range(LAYERS)):
        h = norm(x, f"{layer}.input_layernorm")
        q, k, v = (project(h, f"{layer}.self_attn.{p}").reshape(len(x), -1, HEAD) for p in "qkv")
        x = x + project(dense_attention(rotate(q), rotate(k), v).reshape(len(x), -1), f"{layer}.self_attn.o")
        h = norm(x, f"{layer}.post_attention_layernorm")
        gate, up = (project(h, f"{layer}.mlp.{p}") for p in ("gate", "up"))
        x = x + project(gate / (1 + np.exp(-gate)) * up, f"{layer}.mlp.down")
    return norm(x, "model.norm") @ weights["lm_head"].T


def assert_logits(model, scaling=None, weights=None, tolerance=0.02):
    tokens, rows = list(range(3, 400, 5)), []
    with Engine(model, 256, threads=1) as engine:
        engine.generate([tokens], 1, on_logits=lambda _, position, logits: rows.append(logits))
    np.testing.assert_allclose(rows, numpy_logits(tokens, scaling, random_weights() | (weights or {})), atol=tolerance)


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
    assert_logits(f"{folder}{suffix}", scaling, tolerance=tolerance)


@pytest.mark.parametrize(
    ("config", "scaling"),
    [
        ({"rope_theta": 9.0, "rope_parameters": LLAMA3_ROPE | {"rope_theta": 500.0}}, LLAMA3_ROPE),
        ({"rope_scaling": LLAMA3_ROPE, "rope_parameters": {"rope_type": "default"}}, LLAMA3_ROPE),
        (
            {
                "rope_scaling": LLAMA3_ROPE | {"original_max_position_embeddings": 256},
                "original_max_position_embeddings": 64,
            },
            LLAMA3_ROPE,
        ),
        ({"model_type": "mistral", "sliding_window": None}, None),
    ],
)
@pytest.mark.usefixtures("cache")
def test_rope_is_read_as_transformers_reads_it(tmp_path, config, scaling):
    from transformers import AutoConfig

    folder = write_checkpoint(tmp_path / "model", **config)
    theirs = AutoConfig.from_pretrained(folder)
    theirs.standardize_rope_params()
    assert theirs.rope_parameters == {"rope_theta": 500.0, **(scaling or {"rope_type": "default"})}
    assert_logits(folder, scaling)


@pytest.mark.usefixtures("cache")
def test_biases_are_converted(tmp_path):
    weights = random_weights(biases=True)
    assert_logits(
        write_checkpoint(tmp_path / "model", None, weights, attention_bias=True, mlp_bias=True), None, weights
    )


@pytest.mark.parametrize("has_copy", [False, True])
@pytest.mark.usefixtures("cache")
def test_a_tied_embedding_gives_the_logits(tmp_path, has_copy):
    tied = {"lm_head.weight": random_weights()["model.embed_tokens.weight"]}
    stored = tied if has_copy else dict.fromkeys(tied)
    assert_logits(write_checkpoint(tmp_path / "model", None, stored, tie_word_embeddings=True), None, tied)


@pytest.mark.usefixtures("cache")
def test_files_of_weights_that_transformers_would_not_read_are_left_alone(tmp_path):
    folder = write_checkpoint(tmp_path / "model")
    save_file({"lm_head.weight": np.zeros(3)}, folder / "model.old.safetensors")
    assert_logits(folder)
    (folder / INDEX).unlink()
    assert_logits(folder)
    weights = random_weights() | {"lm_head.weight": -random_weights()["lm_head.weight"]}
    save_file(weights, folder / "model.safetensors")
    assert_logits(folder, None, weights)


def test_a_model_can_be_quantised_to_q4_k_m(tmp_path, cache):
    folder = write_checkpoint(tmp_path / "model")
    model = resolve_model(f"{folder}:q4_k_m")
    assert list(cache.rglob("*.gguf")) == [model]
    assert model.stat().st_size < resolve_model(f"{folder}:Q8_0").stat().st_size
    with Engine(model) as engine:
        assert len(engine.generate([[3, 4]], 2, ignore_eos=True)[0].tokens) == 2


def test_a_model_is_converted_once_and_again_when_it_changes(tmp_path, cache):
    folder = write_checkpoint(tmp_path / "model")
    first = resolve_model(folder)
    written = first.stat().st_mtime_ns
    assert first.parent == cache / "models-v2"
    assert (resolve_model(folder), first.stat().st_mtime_ns) == (first, written)
    (folder / "config.json").write_text((folder / "config.json").read_text().replace("500.0", "9000.0"))
    assert resolve_model(folder).read_bytes() != first.read_bytes()


def assert_refused(folder, cache, cause):
    with pytest.raises(ggml_paged.ModelError, match=cause):
        resolve_model(folder)
    assert [path for path in cache.rglob("*") if path.is_file()] == []


@pytest.mark.parametrize(
    ("config", "cause"),
    [
        ({"model_type": "gpt2"}, 'of the gpt2 family.*pip install "..convert."'),
        ({"architectures": ["LlamaForSequenceClassification"]}, "is a LlamaForSequenceClassification"),
        ({"auto_map": {"AutoModelForCausalLM": "own.Model"}}, "its own code"),
        ({"quantization_config": {"quant_method": "awq"}}, "quantised"),
        ({"hidden_act": "gelu"}, "activation is gelu"),
        ({"is_causal": False}, "not causal"),
        ({"sliding_window": 64}, "sliding window of 64"),
        ({"model_type": "mistral"}, "sliding window of 4096"),
        ({"layer_types": ["full_attention", "sliding_attention"]}, "several types"),
        ({"rope_scaling": {"type": "yarn"}}, "RoPE scaling is yarn"),
        ({"rope_scaling": {"type": "linear"}}, "lack the field 'factor'"),
        ({"rope_parameters": {"full_attention": LLAMA3_ROPE}}, "differs between layers"),
        ({"partial_rotary_factor": 0.5}, "part of each head"),
        ({"rope_interleaved": True}, "interleaved"),
        ({"attention_bias": True}, r"lacks 8 of its 29 tensors, such as .*k_proj\.bias"),
        ({"tie_word_embeddings": True}, r"tie_word_embeddings, but lm_head\.weight differs"),
        ({"num_hidden_layers": 1}, r"no place for the tensor model\.layers\.1"),
        ({"num_key_value_heads": 4}, r"has the shape \(64, 64\), but its config\.json asks for \(128, 64\)"),
    ],
    ids=str,
)
def test_a_config_that_cannot_be_followed_is_refused(tmp_path, cache, config, cause):
    assert_refused(write_checkpoint(tmp_path / "model", **config), cache, cause)


@pytest.mark.parametrize(
    ("name", "weight", "cause"),
    [
        ("lm_head.weight", None, r"lacks 1 of its 21 tensors, such as lm_head\.weight.*download them again"),
        ("model.layers.0.mlp.up_proj.bias", np.ones(96), r"no place for the tensor .*up_proj\.bias"),
        ("model.layers.0.self_attn.q_norm.weight", np.ones(32), "no place for the tensor .*q_norm"),
        ("lm_head.weight", np.ones((420, 64), np.int8), "quantised.*I8"),
        ("lm_head.weight", np.full((420, 64), -1e5), "reaches 100000.*:F32"),
        ("lm_head.weight", np.full((420, 64), np.nan), "holds nan"),
    ],
)
def test_a_missing_unexpected_or_unfit_tensor_is_refused(tmp_path, cache, name, weight, cause):
    assert_refused(write_checkpoint(tmp_path / "model", None, {name: weight}), cache, cause)


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({SHARDS[1]: None}, f"lacks 1 of its 2 shards, such as {SHARDS[1]}"),
        ({SHARDS[0]: None, INDEX: None}, f"lacks 1 of its 2 shards, such as {SHARDS[0]}"),
        ({"adapter_config.json": {"r": 8}}, "PEFT adapter"),
        ({"config.json": None}, "config.json is missing"),
    ],
)
def test_a_missing_shard_or_an_unmerged_adapter_is_refused(tmp_path, cache, files, cause):
    assert_refused(write_checkpoint(tmp_path / "model", byte_level() | files), cache, cause)


@pytest.mark.parametrize("file", ["config.json", "tokenizer.json", "tokenizer_config.json", INDEX, SHARDS[1]])
def test_a_file_that_is_cut_short_is_named(tmp_path, cache, file):
    folder = write_checkpoint(tmp_path / "model")
    (folder / file).write_bytes((folder / file).read_bytes()[:-50])
    assert_refused(folder, cache, f"may be damaged: its {file} is")


@pytest.mark.usefixtures("cache")
def test_a_download_fetches_every_file_that_matters_and_no_other(repository):
    small = {"chat_template.jinja": b"A", "additional_chat_templates/tool_use.jinja": b"B"}
    small |= {"generation_config.json": {"eos_token_id": 5}, "special_tokens_map.json": {"pad_token": "<|eos|>"}}
    folder = write_checkpoint(repository.folder, byte_level() | small | {"added_tokens.json": {}})
    (folder / SHARDS[1]).rename(folder / "rest.safetensors")
    (folder / INDEX).write_text((folder / INDEX).read_text().replace(SHARDS[1], "rest.safetensors"))
    needed = {path.relative_to(folder).as_posix() for path in folder.rglob("*.*")}
    (folder / "consolidated.safetensors").touch()
    assert resolve_model("someone/repository").read_bytes() == resolve_model(folder).read_bytes()
    assert repository.downloads == needed


@pytest.mark.usefixtures("cache")
def test_an_unsupported_tokenizer_is_refused_before_the_weights_are_downloaded(repository):
    write_checkpoint(repository.folder, byte_level(normalizer={"type": "NFKC"}))
    with pytest.raises(ggml_paged.ModelError, match=r"someone/model needs.*NFKC"):
        resolve_model("someone/model")
    assert repository.downloads.isdisjoint(SHARDS)


@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", ["someone/model", "someone/model/weights.gguf"])
def test_a_failed_download_names_the_model_and_the_cause(monkeypatch, name):
    def refuse(*_):
        raise ConnectionError("404 Client Error\nand pages of advice")

    monkeypatch.setattr("huggingface_hub.hf_hub_download", refuse)
    monkeypatch.setattr("huggingface_hub.list_repo_files", refuse)
    with pytest.raises(ggml_paged.ModelError, match=f"cannot download the model {name} .*: 404 Client Error$"):
        resolve_model(name)
