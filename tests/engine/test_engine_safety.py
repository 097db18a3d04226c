"""Tests that a failing request, a fork() or an exit does not harm the engine's other users."""

import signal
import subprocess
import sys

import gguf
import pytest

import ggml_paged
from ggml_paged import Engine
from serving import eventually, prompts
from support import python
from tiny_models import write_tiny_lora, write_tiny_model


@pytest.mark.parametrize(
    ("architecture", "settings"),
    [("llama", {}), ("llama", {"paged": False}), ("qwen35", {}), ("lfm2", {})],
    ids=str,
)
def test_a_request_that_overflows_fails_alone_and_harms_no_later_one(tiny_model, tmp_path, architecture, settings):
    lora = write_tiny_lora(tmp_path / "lora.gguf", 1, architecture, layer=1)
    options = {"max_tokens": 1500, "ignore_eos": True}
    with Engine(tiny_model(architecture), 4096, 4, threads=1, **(settings or {"exact": True})) as engine:
        (expected,) = engine.generate(["a"], **options)
        batch = engine.generate(["b", "c", "d", "e"], 5)
        other = engine.stream("a", **options)
        tokens = [next(other).token]
        with pytest.raises(ggml_paged.ModelError, match="prompt 0: the logits hold nan or inf"):
            engine.generate(prompts(30), 40, lora=lora, lora_scale=3e38)
        tokens += [token.token for token in other]
        assert len(tokens) == 1500
        assert settings or tokens == expected.tokens  # Stock rounds recomputed tokens differently.
        assert engine.generate(["b", "c", "d", "e"], 5) == batch
        assert engine.stats().preemptions > 0 == engine.stats().used_blocks


def test_generate_each_yields_an_overflow_in_its_prompts_place(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "llama")
    tensors = {tensor.name: tensor.data for tensor in gguf.GGUFReader(model, "r+").tensors}
    tensors["token_embd.weight"][:, 0] = 0
    tensors["token_embd.weight"][7, 0] = 100
    tensors["blk.0.attn_k.weight"][:, 0] = 60000  # The keys of token 7 alone overflow f16.
    with Engine(model, 256, threads=1) as engine:
        good, bad, last = engine.generate_each([[1, 2], [1, 7], [3]], 2)
    assert (len(good.tokens), len(last.tokens)) == (2, 2)
    assert (type(bad), bad.prompt_index) == (ggml_paged.ModelError, 1)


@pytest.mark.parametrize("threads", [1, 2])
def test_a_child_that_is_forked_during_a_step_can_exit_or_go_on(tiny_model, threads):
    code = f"""
import os, signal, sys, ggml_paged
with ggml_paged.Engine({str(tiny_model())!r}, 8192, exact=True, threads={threads}) as engine:
    expected = engine.generate(["b"])
    for child_works in (False, True) * 3:
        stream = engine.stream("a", 500, ignore_eos=True)
        next(stream)
        if (child := os.fork()) == 0:
            signal.alarm(60)
            if child_works:
                try:
                    list(stream)
                except ggml_paged.Error as error:
                    print("before the fork" in str(error), engine.generate(["b"]) == expected, flush=True)
            sys.exit(0)
        assert os.waitpid(child, 0)[1] == 0
        assert len(list(stream)) == 499
"""
    assert python(code).stdout == "True True\n" * 3


def test_a_store_knows_which_rope_factors_the_pools_size_has_chosen(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "llama", longrope=512)

    def answer(kv_tokens, store=tmp_path / "store"):
        with Engine(model, kv_tokens, exact=True, store=store) as engine:
            (done,) = engine.generate(prompts(200), 8, ignore_eos=True)
        return done.tokens, done.cached_tokens

    short, _ = answer(512)
    with pytest.warns(ggml_paged.SwapWarning, match="from another model"):
        long = answer(1024)
    assert long == answer(1024, None) != (short, 0)
    assert (answer(256), answer(2048)) == ((short, 192), (long[0], 192))


def test_an_engine_that_is_never_closed_still_writes_its_store(tiny_model, tmp_path):
    (prompt,), store = prompts(100), str(tmp_path / "store")
    python(f"import ggml_paged; e = ggml_paged.Engine({str(tiny_model())!r}, store={store!r}); e.generate([{prompt}])")
    with Engine(tiny_model(), store=store) as engine:
        assert engine.generate([prompt])[0].cached_tokens == 96


def test_generate_writes_its_store_when_it_is_terminated(tiny_model, tmp_path):
    (tmp_path / "prompts.txt").write_text("".join(f"A prompt of more than a block, {i}\n" for i in range(5000)))
    out, store = tmp_path / "out.jsonl", tmp_path / "store"
    options = ["-m", tiny_model(), "--prompts", tmp_path / "prompts.txt", "-o", out, "--store", store, "-n", 100]
    with subprocess.Popen([sys.executable, "-m", "ggml_paged", "generate", *map(str, options)]) as process:
        eventually(lambda: out.exists() and out.stat().st_size > 0)
        process.terminate()
        assert process.wait(60) == 128 + signal.SIGTERM
    assert len(list(store.iterdir())) > 64
