"""`Engine.embed`, against stock llama-server's embeddings."""

import random
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

from ggml_paged import Engine, InvalidArgumentError, TooLargeError, UnsupportedError
from ggml_paged._server import local_server
from tiny_models import END_OF_TEXT, VOCABULARY, _add_tokenizer, _random_tensor, _write

POSITIONS, WIDTH = 700, 32
TEXTS = ["".join(random.Random(length).choices("abc ", k=length)) for length in (1, 17, 40, 300, 650, 3, 299)]


def write_bert(path, pooling):
    writer = gguf.GGUFWriter(path, "bert")
    writer.add_context_length(POSITIONS)
    writer.add_block_count(1)
    writer.add_embedding_length(WIDTH)
    writer.add_feed_forward_length(WIDTH)
    writer.add_head_count(1)
    writer.add_layer_norm_eps(1e-5)
    writer.add_causal_attention(False)
    writer.add_token_type_count(2)
    if pooling:
        writer.add_pooling_type(gguf.PoolingType[pooling.upper()])
    _add_tokenizer(writer)
    writer.add_add_eos_token(True)
    matrices = dict.fromkeys(("attn_q", "attn_k", "attn_v", "attn_output", "ffn_up", "ffn_down"), (WIDTH, WIDTH))
    layer = matrices | dict.fromkeys(("attn_output_norm", "layer_output_norm"), (WIDTH,))
    with_bias = {f"blk.0.{name}": shape for name, shape in layer.items()} | {"token_embd_norm": (WIDTH,)}
    shapes = {"token_embd": (VOCABULARY, WIDTH), "token_types": (2, WIDTH), "position_embd": (POSITIONS, WIDTH)}
    shapes = {f"{name}.weight": shape for name, shape in (shapes | with_bias).items()}
    chance = np.random.default_rng(0)
    for name, shape in (shapes | {f"{name}.bias": (WIDTH,) for name in with_bias}).items():
        writer.add_tensor(name, _random_tensor(chance, name, shape).astype(np.float32))
    return _write(writer, path)


def stock_embeddings(model, pooling):
    with local_server(
        "-m", model, "--embeddings", "--pooling", pooling, "-c", 1024, "-np", 1, "-ub", 1024, "-t", 1
    ) as stock:
        return np.array([stock.ask("/v1/embeddings", {"input": text})["data"][0]["embedding"] for text in TEXTS])


@pytest.mark.parametrize(("own", "pooling"), [("mean", "mean"), ("cls", "cls"), (None, "mean")])
def test_an_embedding_model_gives_the_servers_vectors(tmp_path, own, pooling):
    model = write_bert(tmp_path / "bert.gguf", own)
    with Engine(model, 704 if own == "mean" else None, 60, threads=1) as engine:
        rows = engine.embed(TEXTS)
        assert engine.stats().peak_running > 1
        with pytest.raises(UnsupportedError, match="can embed a text but cannot generate"):
            engine.generate("a")
    assert (rows.dtype, rows.shape) == (np.float32, (len(TEXTS), WIDTH))
    assert rows == pytest.approx(stock_embeddings(model, pooling), abs=2e-3)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_a_model_that_generates_is_pooled_over_its_chunks_while_others_generate(tiny_model, architecture, pooling):
    with (
        Engine(tiny_model(architecture), 768, 4, exact=True, batch_tokens=64, threads=1) as engine,
        ThreadPoolExecutor() as pool,
    ):
        alone = engine.generate("Once", 100, ignore_eos=True)[0]
        beside = pool.submit(engine.generate, "Once", 100, ignore_eos=True)
        rows, again = (engine.embed(TEXTS, pooling=pooling) for _ in range(2))
        assert (beside.result()[0].tokens, engine.stats().op_runs > 0) == (alone.tokens, True)
    assert np.array_equal(rows, again)
    assert rows == pytest.approx(stock_embeddings(tiny_model(architecture), pooling), abs=5e-3)


def test_only_the_last_tokens_embedding_reuses_a_prefix(tiny_model):
    with Engine(tiny_model(), 2048) as engine:
        engine.embed(TEXTS[3])
        for pooling, computed in ((None, 12), ("mean", 300)):
            before = engine.stats().prefill_tokens
            engine.embed(TEXTS[3], pooling=pooling)
            assert engine.stats().prefill_tokens - before == computed


def test_a_long_text_is_refused_or_truncated_with_its_last_token(tmp_path):
    with Engine(write_bert(tmp_path / "bert.gguf", "mean")) as engine:
        with pytest.raises(TooLargeError, match=r"prompt 1: a text of 901 tokens .* 700 .*truncate=True"):
            engine.embed(["a", "a" * 900])
        assert engine.stats().steps == 0
        right = engine.embed([[ord("a")] * (POSITIONS - 1) + [END_OF_TEXT]], normalize=False)
        assert np.array_equal(engine.embed("a" * 900, truncate=True, normalize=False), right)
        assert (np.linalg.norm(right) > 1.5, engine.embed([]).shape) == (True, (0, WIDTH))
        with pytest.raises(UnsupportedError, match="trained with a pooling other than cls"):
            engine.embed("a", pooling="cls")
        with pytest.raises(InvalidArgumentError, match="pooling is 'max'"):
            engine.embed("a", pooling="max")
