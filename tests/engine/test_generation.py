"""Tests the engine's sampling, streaming and chat, and many callers at once."""

import asyncio
import itertools
import os
import re
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from serving import eventually
from support import python
from tiny_models import END_OF_TEXT, write_tiny_lora, write_tiny_model

LONG = {"max_tokens": 2000, "ignore_eos": True}


@pytest.fixture
def engine(tiny_model):
    with Engine(tiny_model(), kv_tokens=8192, threads=1) as opened:
        yield opened


def tokens(engine, **options):
    return engine.generate(["abc"], 40, ignore_eos=True, **options)[0].tokens


def assert_idle(engine):
    assert (engine.stats().running, engine.stats().waiting, engine.stats().used_blocks) == (0, 0, 0)


@pytest.mark.parametrize("strictest", [{"top_k": 1}, {"top_p": 0.0}, {"min_p": 1.0}], ids=str)
def test_each_filter_at_its_strictest_is_greedy(engine, strictest):
    assert (
        tokens(engine, temperature=1.5, seed=1, **strictest)
        == tokens(engine)
        != tokens(engine, temperature=1.5, seed=1)
    )


def test_typical_sampling_draws_the_tokens_whose_surprise_is_nearest_the_entropy(engine):
    def largest_mass_ahead(**options):
        """Returns the largest total probability of the tokens that are more typical than a sampled token."""
        rows, masses = [], []
        drawn = tokens(engine, temperature=1, seed=1, on_logits=lambda *a: rows.append(a[2]), **options)
        for row, token in zip(rows[2:], drawn, strict=True):
            logprobs = row.astype(np.float64) - np.logaddexp.reduce(row.astype(np.float64))
            distances = np.abs(logprobs - np.exp(logprobs) @ logprobs)
            masses.append(np.exp(logprobs[distances < distances[token] - 1e-4]).sum())
        return max(masses)

    assert 0.2 < largest_mass_ahead(typical_p=0.3) < 0.301 < largest_mass_ahead()


@pytest.mark.parametrize("penalty", ["repeat_penalty", "frequency_penalty", "presence_penalty"])
def test_a_heavy_penalty_repeats_no_token_not_even_of_the_prompt(engine, penalty):
    assert len({*b"abc", *tokens(engine)}) < 43 == len({*b"abc", *tokens(engine, **{penalty: 100})})


def test_a_seed_gives_the_same_tokens_whoever_else_is_in_the_batch(engine):
    together = engine.generate(["x", "abc", "y"], 40, 1.0, True, seed=9)
    assert together[1].tokens == tokens(engine, temperature=1.0, seed=10)


def test_logprobs_are_the_models_own(engine):
    rows = []
    (done,) = engine.generate(["a"], 5, 2.0, True, top_k=20, logprobs=3, on_logits=lambda *a: rows.append(a[2]))
    for row, token in zip(rows, done.logprobs, strict=True):
        expected = row - np.logaddexp.reduce(row)
        assert list(token.top) == np.argsort(-row)[:3].tolist()
        np.testing.assert_allclose([token.logprob, *token.top.values()], expected[[token.token, *token.top]], atol=1e-4)
    assert [token.token for token in done.logprobs] == done.tokens


@pytest.mark.parametrize(
    ("stop", "text", "length", "reason"),
    [
        ("aab", "é a", 7, "stop"),
        (["x", "b c", "ab"], "é aa", 7, "stop"),
        ("é", "", 2, "stop"),
        ("cd", "é aaab c", 9, "length"),
    ],
)
def test_the_text_ends_before_the_first_stop_string(engine, stop, text, length, reason):
    (done,) = engine.generate(["x"], 9, stop=stop, forced_tokens=[list("é aaab c".encode())])
    assert (done.text, len(done.tokens), done.finish_reason) == (text, length, reason)


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_grammar_is_followed_to_its_end(engine, temperature):
    done = engine.generate(["a", "b"], 40, temperature, n=2, grammar='root ::= "(" [0-9]{2,5} ")" ("yes" | "no")')
    assert [completion.index for completion in done] == [0, 0, 1, 1]
    assert all(re.fullmatch(r"\(\d{2,5}\)(yes|no)", c.text) and c.tokens[-1] == END_OF_TEXT for c in done)


def test_a_stream_gives_whole_characters_and_holds_back_what_may_be_a_stop(engine):
    pieces = list(engine.stream("a", 40, grammar='root ::= "é🙂<b<end>never"', stop="<end>"))
    assert [piece.text for piece in pieces] == ["", "é", "", "", "", "🙂", "", "<b", "", "", "", "", ""]
    assert [piece.finish_reason for piece in pieces] == [None] * 12 + ["stop"]


def test_a_stream_has_generates_tokens_and_closing_it_aborts_it(engine):
    assert [piece.token for piece in engine.stream("abc", 40, ignore_eos=True)] == tokens(engine)
    stream = engine.stream("abc", **LONG)
    next(stream)
    stream.close()
    assert_idle(engine)


def test_chat_uses_the_models_template(engine, tmp_path):
    template = "{{ bos_token }}{% for m in messages %}{% if m.role == 'x' %}{{ raise_exception('no x') }}{% endif %}"
    template += "[{{ m.role }}:{{ m.content }}]{% endfor %}{% if add_generation_prompt %}>{% endif %}"
    messages = [{"role": "system", "content": "{{ 1 }}"}, {"role": "user", "content": "hi"}]
    with Engine(write_tiny_model(tmp_path / "chat.gguf", "llama", chat_template=template)) as chatty:
        prompt = [END_OF_TEXT, *b"[system:{{ 1 }}][user:hi]>"]
        assert chatty.chat_prompt(messages) == prompt
        assert chatty.chat(messages, 5).tokens == chatty.generate([prompt], 5)[0].tokens
        for bad, cause in (([{"role": "x", "content": ""}], "refuses these messages: no x"), ("hi", "must be a list")):
            with pytest.raises(ValueError, match=cause):
                chatty.chat(bad)
    with pytest.raises(ggml_paged.UnsupportedError, match="no chat template"):
        engine.chat(messages)


def in_one_batch(engine, calls):
    """Runs each call on its own thread, and blocks the engine in a step until all the calls are queued."""

    def hold():
        if not futures:
            futures.extend(pool.submit(call) for call in calls)
            eventually(lambda: engine.stats().waiting == len(calls) or any(future.done() for future in futures))

    futures = []
    with ThreadPoolExecutor(len(calls)) as pool:
        engine.generate(["z"], 2, ignore_eos=True, on_step=hold)
        return [future.result() for future in futures]


def test_calls_from_several_threads_are_batched_together_whatever_their_adapters(engine, tmp_path):
    kinds = [{}, *({"lora": write_tiny_lora(tmp_path / f"{seed}.gguf", seed)} for seed in (1, 2))]
    expected = [tokens(engine, **kind) for kind in kinds]
    assert in_one_batch(engine, [lambda kind=kind: tokens(engine, **kind) for kind in kinds]) == expected
    assert (engine.stats().peak_running, len({tuple(each) for each in expected})) == (4, 3)


def test_a_bad_adapter_names_its_cause(engine, tiny_model, tmp_path):
    for path, cause in ((tmp_path / "absent.gguf", "No such file"), (tiny_model(), "adapter")):
        with pytest.raises(ggml_paged.ModelError, match=f"cannot load the adapter .*{cause}"):
            tokens(engine, lora=path)


def test_asyncio_tasks_are_batched_together_and_a_cancelled_one_is_aborted(engine):
    async def main():
        background = asyncio.create_task(engine.agenerate(["x"] * 4, **LONG))
        await asyncio.to_thread(eventually, lambda: engine.stats().running > 0)
        (done,), streamed = await asyncio.gather(engine.agenerate(["abc"], 40, ignore_eos=True), collect())
        background.cancel()
        await asyncio.wait([background], timeout=60)
        assert background.cancelled()
        return done.tokens, streamed

    async def collect():
        return [piece.token async for piece in engine.astream("abc", 40, ignore_eos=True)]

    assert asyncio.run(main()) == (tokens(engine),) * 2
    assert engine.stats().peak_running > 4
    assert_idle(engine)


def once_running(engine, action):
    def wait():
        eventually(lambda: engine.stats().running > 0)
        action()

    thread = threading.Thread(target=wait)
    thread.start()
    return thread


def test_ctrl_c_aborts_its_own_call_and_leaves_the_engine_usable(engine):
    expected = tokens(engine)
    thread = once_running(engine, lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        engine.generate(["x"] * 64, **LONG)
    thread.join()
    assert_idle(engine)
    assert tokens(engine) == expected


def test_closing_the_engine_ends_the_calls_under_way(engine):
    thread = once_running(engine, engine.close)
    with pytest.raises(ggml_paged.Error, match="the engine is closed"):
        engine.generate(["x"] * 64, **LONG)
    thread.join()


def test_a_callback_cannot_generate(engine):
    with pytest.raises(ggml_paged.Error, match="from its own callbacks"):
        engine.generate(["a"], on_step=lambda: engine.generate(["b"]))
    assert_idle(engine)


def test_a_stream_that_is_left_open_does_not_hold_up_the_exit(tiny_model):
    code = f"""
import atexit, ggml_paged
engine = ggml_paged.Engine({str(tiny_model())!r}, threads=1)
atexit.register(lambda: print(engine.stats().generated_tokens))
stream = engine.stream("a", 2000, ignore_eos=True)
next(stream)
"""
    assert int(python(code).stdout) < 2000


def test_generate_each_reads_ahead_only_so_far_and_yields_a_refusal_in_its_place(tiny_model):
    with Engine(tiny_model(), 256) as engine:
        expected = engine.generate(["a", "b", "c"], 4, 1.0, seed=3)
        endless = itertools.chain(["a", "", "c"], itertools.repeat("d"))
        each = engine.generate_each(endless, 4, 1.0, seed=3)
        first, refusal, third = itertools.islice(each, 3)
        assert [first, third] == expected[::2]
        assert (refusal.prompt_index, "the prompt is empty" in str(refusal)) == (1, True)
        assert [completion.index for completion in itertools.islice(each, 2100)] == list(range(3, 2103))
        each.close()
        stats = engine.stats()
        assert (stats.waiting, stats.running, stats.used_blocks) == (0, 0, 0)
