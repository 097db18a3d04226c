"""Tests the engine's basic generation, and its errors for bad requests, settings and model files."""

import random
import re
import struct
import sys
from concurrent.futures import ThreadPoolExecutor

import gguf
import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from support import run
from tiny_models import CONTEXT, END_OF_TEXT, LAYERS, VOCABULARY, write_tiny_model

PROMPTS = ["Once upon a time", "a", [5, 6, 7] * 20, "naïve 日本語 🙂"]


@pytest.fixture
def engine(tiny_model):
    with Engine(tiny_model(), kv_tokens=128) as opened:
        yield opened


def tokens_of(completions):
    return [completion.tokens for completion in completions]


def all_logits(engine, prompts, **options):
    found = {}
    engine.generate(prompts, on_logits=lambda i, position, row: found.update({(i, position): row}), **options)
    return np.array([found[key] for key in sorted(found)])


def assert_empty_and_working(engine):
    stats = engine.stats()
    assert (stats.used_blocks, stats.waiting, stats.running) == (0, 0, 0)
    engine.check()
    assert len(engine.generate([[1, 2, 3]], 4, ignore_eos=True)[0].tokens) == 4


def test_completions_come_in_the_prompts_order_and_run_on_the_paged_op(engine):
    completions = engine.generate(PROMPTS, 10, ignore_eos=True)
    assert [(c.index, len(c.tokens), c.finish_reason, c.cached_tokens) for c in completions] == [
        (i, 10, "length", 0) for i in range(4)
    ]
    assert tokens_of(completions) == [engine.generate([p], 10, ignore_eos=True)[0].tokens for p in PROMPTS]
    assert engine.stats().op_runs == engine.stats().steps * LAYERS > 0
    assert_empty_and_working(engine)


def test_the_stock_path_never_runs_the_op_whatever_the_environment_says(tiny_model, monkeypatch):
    monkeypatch.setenv("LLAMA_KV_PAGED", "1")
    with Engine(tiny_model(), paged=False) as stock:
        stock.generate(PROMPTS)
        assert (stock.stats().op_runs, stock.info.paged_layers) == (0, 0)


@pytest.mark.parametrize("paged", [True, False])
def test_preempted_requests_finish_with_the_same_tokens(tiny_model, paged):
    prompts = [[i] * (5 + 3 * i) for i in range(8)]
    with Engine(tiny_model(), 1024, paged=paged) as large, Engine(tiny_model(), 96, paged=paged) as small:
        expected = tokens_of(large.generate(prompts, 30, ignore_eos=True))
        assert tokens_of(small.generate(prompts, 30, ignore_eos=True)) == expected
        assert small.stats().preemptions > 0 == large.stats().preemptions
        assert small.stats().op_runs == (small.stats().steps * LAYERS if paged else 0)


def test_the_block_size_changes_no_bit(tiny_model):
    results = []
    for block_size in (1, 16, 64):
        with Engine(tiny_model(), block_size=block_size) as engine:
            results.append(all_logits(engine, PROMPTS, max_tokens=40, ignore_eos=True))
            assert engine.stats().block_size == block_size
    np.testing.assert_array_equal(results[1], results[0])
    np.testing.assert_array_equal(results[2], results[0])


@pytest.mark.parametrize(("kv_type", "tolerance"), [("f32", 0.02), ("bf16", 0.3), ("q8_0", 0.5), ("f8_e4m3", 2)])
def test_other_kv_types_run_on_the_op_and_stay_near_f16(tiny_model, kv_type, tolerance):
    with Engine(tiny_model()) as f16, Engine(tiny_model(), kv_type=kv_type) as other:
        expected, actual = (all_logits(engine, PROMPTS, max_tokens=1) for engine in (f16, other))
        assert other.stats().op_runs == LAYERS
    assert 0 < np.abs(actual - expected).max() < tolerance


def test_the_end_of_text_stops_a_request_unless_it_is_ignored(engine):
    forced = [[*b"hi", END_OF_TEXT, *b"!"]]
    (stopped,) = engine.generate(["x"], 4, forced_tokens=forced)
    assert (stopped.text, stopped.tokens, stopped.finish_reason) == ("hi", forced[0][:3], "stop")
    (ignored,) = engine.generate(["x"], 4, ignore_eos=True, forced_tokens=forced)
    assert (ignored.text, ignored.finish_reason) == ("hi!", "length")


def test_text_survives_tokenizing(engine):
    text = " naïve\0日本語 🙂\r\n"
    assert engine.detokenize(engine.tokenize(text)) == text
    assert engine.detokenize(engine.tokenize("🙂")[:2]) == "\ufffd"


def test_samples_differ_from_each_other_and_repeat_with_their_seed(engine):
    first, again = (engine.generate(["a", "b"], 12, 1.0, True, n=3, seed=7) for _ in range(2))
    assert [completion.index for completion in first] == [0, 0, 0, 1, 1, 1]
    assert len({tuple(tokens) for tokens in tokens_of(first)}) == 6
    assert again == first


def test_a_lone_string_is_one_prompt_and_no_prompts_give_no_completions(engine):
    assert engine.generate("abc") == engine.generate(["abc"])
    assert engine.generate([]) == []


def test_blocks_show_each_blocks_sequence_and_token_count(engine):
    seen = []
    engine.generate([[1] * 20, [2] * 3], 2, on_step=lambda: seen.append([a[:4].tolist() for a in engine.blocks()]))
    assert seen[0] == [[0, 0, 1, -1], [16, 4, 3, 0]]


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ([1, VOCABULARY], {}, f"prompt 1: token {VOCABULARY} at position 1 of the prompt is outside the vocabulary"),
        ([-1], {}, "token -1 at position 0 of the prompt is outside the vocabulary"),
        ([2**32 + 1], {}, "4294967297, which is outside"),
        ([1.5], {}, "must hold 32-bit integers"),
        ("", {}, "prompt 1: the prompt is empty"),
        ([], {}, "prompt 1: the prompt is empty"),
        (None, {}, "a string or a list of token ids, not NoneType"),
        ("\ud800", {}, "not valid Unicode"),
        ([1] * 129, {"max_tokens": 1}, "needs 129 tokens of KV but the pool holds 128: shorten it or raise kv_tokens"),
        ([1] * 100, {"max_tokens": 30}, "needs 129 tokens of KV but the pool holds 128"),
        ([1], {"max_tokens": 0}, "max_tokens is 0"),
        ([1], {"max_tokens": 2**31}, "max_tokens cannot be"),
        ([1], {"temperature": -1}, "temperature is -1"),
        ([1], {"temperature": float("nan")}, "temperature is nan"),
        ([1], {"top_p": 1.5}, "top_p is 1.5 but must be from 0 to 1"),
        ([1], {"repeat_penalty": 0}, "repeat_penalty is 0"),
        ([1], {"stop": ""}, "a stop string's length is 0"),
        ([1], {"stop": [3]}, "stop must be a string"),
        ([1], {"logprobs": -1}, "logprobs is -1"),
        ([1], {"grammar": "root ::= ("}, "the grammar is not valid GBNF"),
        ([1], {"grammar": 'other ::= "a"'}, "rule named root"),
        ([1], {"priority": 5000}, "priority is 5000"),
        ([1], {"draft_tokens": 65}, "draft_tokens is 65"),
        ([1], {"cache_salt": "a\0b"}, "cache_salt holds a NUL"),
        ([1], {"n": 0}, "n is 0"),
    ],
    ids=lambda value: value if isinstance(value, str) and value.isascii() else "",
)
def test_a_bad_request_names_its_cause_and_the_engine_goes_on(engine, prompt, options, cause):
    with pytest.raises(ggml_paged.InvalidArgumentError, match=cause):
        engine.generate(["fine", prompt], **options)
    assert engine.stats().steps == 0
    assert_empty_and_working(engine)


def test_a_request_past_the_trained_context_is_refused(tiny_model):
    with Engine(tiny_model()) as engine, pytest.raises(ggml_paged.TooLargeError, match=f"trained for {CONTEXT}"):
        engine.generate([[1] * CONTEXT], 2)


def test_an_interrupt_leaves_the_engine_empty_and_working(engine):
    def interrupt():
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.generate(PROMPTS * 4, on_step=interrupt)
    assert_empty_and_working(engine)


def test_calls_from_several_threads_each_get_their_own_answers(engine):
    expected = [tokens_of(engine.generate([prompt])) for prompt in PROMPTS]
    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(lambda prompt: tokens_of(engine.generate([prompt])), PROMPTS)) == expected


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"kv_tokens": 0}, "kv_tokens is 0"),
        ({"kv_tokens": 2**30}, "must be from 1 to 16777216"),
        ({"max_sequences": 1025}, "max_sequences is 1025 but must be from 1 to 1024"),
        ({"block_size": 24}, "power of two"),
        ({"kv_type": "f17"}, "no ggml type"),
        ({"kv_type": "i32"}, "keeps no cache"),
        ({"kv_type": "q8_0", "paged": False, "flash_attention": False}, "requires flash_attn"),
        ({"threads": -2}, "threads is -2"),
        ({"swap_bytes": 1, "paged": False}, "need the prefix cache"),
        ({"swap_bytes": -1}, "swap_bytes is -1"),
        ({"exact": True, "paged": False}, "exact mode needs the paged path"),
    ],
)
def test_bad_settings_name_their_cause(tiny_model, options, cause):
    with pytest.raises(ggml_paged.Error, match=cause):
        Engine(tiny_model(), **options)


def test_a_model_without_a_tokenizer_takes_token_ids_alone(tmp_path):
    with Engine(write_tiny_model(tmp_path / "bare.gguf", "llama", tokenizer=False)) as engine:
        with pytest.raises(ggml_paged.UnsupportedError, match="no tokenizer"):
            engine.generate(["text"])
        assert_empty_and_working(engine)


def with_field(data, key, value):
    at = data.index(key.encode()) + len(key) + 4
    return data[:at] + struct.pack("<I", value) + data[at + 4 :]


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "magic"),
        (lambda data: b"<html>404</html>" + data, "invalid magic"),
        (lambda data: data[:200], "damaged"),
        (lambda data: data[:-1000], "not within the file bounds"),
        (lambda data: data[:-64] + b"\xff" * 64, "invalid data|nan"),
        (lambda data: data.replace(b"blk.1.attn_q", b"blk.1.attn_x"), "blk.1.attn_q"),
        (lambda data: with_field(data, "llama.block_count", 100_000), "damaged"),  # llama.cpp would abort
    ],
)
def test_a_damaged_model_names_the_file_and_the_cause(tiny_model, engine, tmp_path, damage, cause):
    path = tmp_path / "broken.gguf"
    path.write_bytes(damage(tiny_model().read_bytes()))
    with pytest.raises(ggml_paged.ModelError, match=re.escape(str(path))) as error:
        Engine(path)
    assert re.search(cause, str(error.value).replace(str(path), ""))  # The path has this test's name in it.
    assert_empty_and_working(engine)


def test_no_damage_to_a_models_header_ends_the_process(tiny_model, tmp_path):
    data, draw = tiny_model().read_bytes(), random.Random(0)
    reader = gguf.GGUFReader(tiny_model())
    damaged = [
        with_field(data, key, value)
        for key, field in reader.fields.items()
        if field.types == [gguf.GGUFValueType.UINT32] and not key.startswith("GGUF.")
        for value in (0, 1, 7, 4096, 2**31, 2**32 - 1)
    ]
    for at in draw.sample(range(reader.data_offset), 150):
        damaged.append(data[:at] + bytes([data[at] ^ 1 << draw.randrange(8)]) + data[at + 1 :])
    for i, content in enumerate([*damaged, data]):
        (tmp_path / f"{i}.gguf").write_bytes(content)
    script = """
import sys, ggml_paged
for i in range(int(sys.argv[2])):
    print(i, end=" ", flush=True)
    try:
        ggml_paged.Engine(f"{sys.argv[1]}/{i}.gguf", 64).generate(["some text"], 2)
        print("ran")
    except ggml_paged.Error:
        print("refused")
"""
    outcomes = run(sys.executable, "-c", script, tmp_path, len(damaged) + 1).stdout
    assert outcomes.count("refused") > len(damaged) / 3
    assert outcomes.endswith(f"\n{len(damaged)} ran\n")  # The last file is the undamaged one.


@pytest.mark.parametrize(
    "name", ["absent.gguf", "some/absent.gguf", "/no/such/model", "x" * 5000, "nul\0"], ids=range(5)
)
def test_a_missing_model_says_so(name):
    with pytest.raises(ggml_paged.ModelError, match="there is no such file"):
        Engine(name)


@pytest.mark.real_model
def test_smollm_answers_a_question(smollm):
    with Engine(smollm) as engine:
        prompt = engine.chat_prompt([{"role": "user", "content": "What is the capital of France?"}])
        (answer,) = engine.generate([prompt], 32)
    assert (answer.text, answer.finish_reason) == ("The capital of France is Paris.", "stop")
