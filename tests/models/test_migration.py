"""A conversion in models-v1 is kept if it is provably right, and is otherwise made again."""

import hashlib
import json
import shutil

import gguf
import numpy as np
import pytest
from checkpoints import (
    BOS,
    CONFIG,
    EOS,
    FREE,
    SHARDS,
    VOCABULARY,
    added,
    around,
    byte_level,
    llama3_words,
    random_weights,
    write_checkpoint,
)

import ggml_paged
from ggml_paged import Engine, resolve_model
from ggml_paged._models import migration
from ggml_paged._models.gguf_header import read_header
from ggml_paged._models.resolve import DEFAULT_MODEL

LLAMA3 = {"pre_tokenizer": llama3_words(), "model": {"ignore_merges": True}}
WITH_BOS = {"post_processor": around([(BOS, "<|bos|>")])}


def convert_as_first_release(folder, target, weights=None):
    """Writes what versions before 0.3.0 wrote for a checkpoint with a byte-level tokenizer and plain RoPE."""
    target.parent.mkdir(parents=True, exist_ok=True)
    writer = gguf.GGUFWriter(target, "llama")
    writer.add_name(folder.name)
    sizes = {
        "vocab_size": "vocab_size",
        "context_length": "max_position_embeddings",
        "block_count": "num_hidden_layers",
        "embedding_length": "hidden_size",
        "feed_forward_length": "intermediate_size",
        "attention.head_count": "num_attention_heads",
        "attention.head_count_kv": "num_key_value_heads",
        **dict.fromkeys(["attention.key_length", "attention.value_length", "rope.dimension_count"], "head_dim"),
    }
    for key, field in sizes.items():
        writer.add_uint32(f"llama.{key}", CONFIG[field])
    writer.add_layer_norm_rms_eps(CONFIG["rms_norm_eps"])
    writer.add_rope_freq_base(CONFIG["rope_theta"])

    pipeline = json.loads((folder / "tokenizer.json").read_text())
    tokens = [(text, gguf.TokenType.NORMAL) for text in pipeline["model"]["vocab"]]
    tokens += [(token["content"], gguf.TokenType.CONTROL) for token in pipeline["added_tokens"]]
    tokens += [(f"[PAD{i}]", gguf.TokenType.UNUSED) for i in range(len(tokens), VOCABULARY)]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2" if pipeline["pre_tokenizer"]["type"] == "ByteLevel" else "llama-bpe")
    writer.add_token_list([text for text, _ in tokens])
    writer.add_token_types([kind for _, kind in tokens])
    gguf.SpecialVocab(folder, load_merges=True).add_to_gguf(writer, quiet=True)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, CONFIG["num_hidden_layers"])
    for key, weight in (random_weights() | (weights or {})).items():
        if weight is not None:
            if ".q_proj" in key or ".k_proj" in key:
                weight = weight.reshape(-1, 2, CONFIG["head_dim"] // 2, weight.shape[1]).swapaxes(1, 2)
                weight = weight.reshape(-1, weight.shape[-1])
            stored = weight.astype(np.float16 if weight.ndim == 2 else np.float32)
            writer.add_tensor(names.get_name(key, try_suffixes=(".weight",)), stored)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def first_path(cache, folder):
    files = sorted((f.name, f.stat().st_size, f.stat().st_mtime_ns) for f in folder.iterdir() if f.is_file())
    digest = hashlib.sha256(repr((folder, files)).encode()).hexdigest()[:12]
    return cache / "models-v1" / f"{folder.name}-{digest}-F16.gguf"


@pytest.fixture(params=["folder", "repository"])
def source(request, repository, cache):
    """Gives a function that makes an old conversion of the repository's folder, and returns the model's name and it."""

    def convert(weights=None):
        if request.param == "folder":
            name, old = repository.folder, first_path(cache, repository.folder)
        else:
            name, old = "someone/model", cache / "models-v1/someone--model-F16.gguf"
        return name, convert_as_first_release(repository.folder, old, weights)

    return convert


@pytest.mark.parametrize("files", [byte_level(settings={"chat_template": "A"}), byte_level(**LLAMA3, **WITH_BOS)])
def test_a_right_conversion_is_kept_unchanged_with_no_download_of_weights(repository, source, files):
    write_checkpoint(repository.folder, files)
    name, old = source()
    before = old.read_bytes()
    assert [resolve_model(name), resolve_model(name)] == [old, old]
    assert (old.read_bytes(), repository.downloads.isdisjoint(SHARDS)) == (before, True)
    old.unlink()
    assert resolve_model(name).parent.name == "models-v2"


def test_a_conversion_that_was_found_right_needs_no_network_again(repository, cache):
    old = convert_as_first_release(write_checkpoint(repository.folder), cache / "models-v1/someone--model-F16.gguf")
    resolve_model("someone/model")
    shutil.rmtree(repository.folder)
    with Engine("someone/model", 64, threads=1) as engine:
        assert (resolve_model("someone/model"), engine.tokenize("he")) == (old, [257])


def test_a_tied_embedding_with_its_copy_is_kept(repository, source):
    tied = {"lm_head.weight": random_weights()["model.embed_tokens.weight"]}
    write_checkpoint(repository.folder, None, tied, tie_word_embeddings=True)
    name, old = source(tied)
    assert resolve_model(name) == old


@pytest.mark.parametrize(
    ("files", "weights"),
    [
        (byte_level(**LLAMA3), None),
        (byte_level(pre_tokenizer=llama3_words(), **WITH_BOS), None),
        (byte_level(settings={"chat_template": "OLD"}) | {"chat_template.jinja": b"NEW"}, None),
        (byte_level() | {"generation_config.json": {"eos_token_id": [EOS, 5]}}, None),
        (byte_level(), {"lm_head.weight": None}),
        (byte_level(), {"lm_head.weight": np.full((VOCABULARY, 64), np.inf)}),
    ],
    ids=["BOS", "ignore_merges", "template", "end tokens", "missing shard", "overflow"],
)
def test_a_wrong_conversion_is_made_again(repository, source, files, weights):
    write_checkpoint(repository.folder, files)
    name, old = source(weights)
    assert (resolve_model(name).parent.name, old.is_file()) == ("models-v2", True)


def test_a_conversion_that_is_cut_short_is_made_again(repository, source):
    write_checkpoint(repository.folder)
    name, old = source()
    old.write_bytes(old.read_bytes()[:-100])
    assert resolve_model(name) != old


def test_an_old_conversion_of_a_checkpoint_that_is_now_refused_is_not_used(repository, source):
    write_checkpoint(repository.folder, byte_level(added(FREE, "<x>", lstrip=True)))
    with pytest.raises(ggml_paged.ModelError, match="lstrip"):
        resolve_model(source()[0])


@pytest.mark.parametrize("name", ["someone/model", DEFAULT_MODEL])
def test_a_conversion_that_cannot_be_checked_is_not_used_and_not_lost(tmp_path, repository, cache, name):
    old = cache / "models-v1" / f"{name.replace('/', '--')}-F16.gguf"
    convert_as_first_release(write_checkpoint(tmp_path / "model"), old)
    with pytest.raises(ggml_paged.ModelError, match=f"no network.*{old}, which could give wrong tokens"):
        resolve_model(name)
    assert old.is_file()


@pytest.mark.real_model
def test_smollm_needs_neither_a_network_nor_its_checkpoint(smollm, repository, cache):
    old = cache / "models-v1" / smollm.name
    old.parent.mkdir(parents=True)
    old.symlink_to(smollm)
    assert resolve_model(DEFAULT_MODEL) == old


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.usefixtures("cache")
@pytest.mark.parametrize("name", migration.KNOWN_RIGHT)
def test_the_known_digests_are_those_of_todays_conversions(name):
    assert migration.digest(read_header(resolve_model(name))) == migration.KNOWN_RIGHT[name]
