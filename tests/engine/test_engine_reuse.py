"""Tests that the engine's prefix hits, swapping and forks save work and leave the answers unchanged."""

import asyncio

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from support import python
from tiny_models import write_tiny_lora, write_tiny_model


def random_tokens(length, seed=0):
    return np.random.default_rng(seed).integers(256, size=length).tolist()


def logits_of(engine, prompt, forced, **options):
    """Returns the logits at the forced tokens' positions, and the number of prompt tokens that came from the cache."""
    rows = {}
    options = {"share": True, "on_logits": lambda _, position, row: rows.update({position: row})} | options
    (done,) = engine.generate([prompt], len(forced), ignore_eos=True, forced_tokens=[forced], **options)
    return np.array([rows[len(prompt) - 1 + i] for i in range(len(forced))]), done.cached_tokens


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("tier", ["host", "disk"])
def test_whether_blocks_were_swapped_changes_no_bit(tiny_model, tmp_path, tier, kv_type):
    swap = {"swap_bytes": 1 << 20} if tier == "host" else {"store": tmp_path}
    with Engine(tiny_model("qwen3"), 128, kv_type=kv_type, swap_always=True, **swap) as engine:
        computed, _ = logits_of(engine, random_tokens(70), random_tokens(9))
        in_pool, _ = logits_of(engine, random_tokens(70), random_tokens(9))
        engine.generate([random_tokens(120, seed=1)], 2)
        swapped, cached = logits_of(engine, random_tokens(70), random_tokens(9))
        token_bytes = 3 * 2 * 2 * (128 if kv_type == "f16" else 68)  # layers, K and V, heads
        assert (cached, engine.stats().swapped_in_bytes) == (64, 64 * token_bytes)
        engine.check()
    np.testing.assert_array_equal(swapped, in_pool)
    np.testing.assert_allclose(in_pool, computed, atol=0.05 if kv_type == "q8_0" else 5e-3)


def test_a_store_serves_a_new_process_but_no_other_model_or_kv_type(tiny_model, tmp_path):
    store, prompt = tmp_path / "store", random_tokens(100)
    code = f"""
import ggml_paged
with ggml_paged.Engine({str(tiny_model())!r}, store={str(store)!r}) as engine:
    print(engine.generate([{prompt}])[0].tokens)
"""
    expected = python(code).stdout
    other = write_tiny_model(tmp_path / "other.gguf", "llama", seed=1)
    for model, kv_type in ((other, "f16"), (tiny_model(), "bf16")):
        with pytest.warns(ggml_paged.SwapWarning, match="from another model, KV type"):
            engine = Engine(model, kv_type=kv_type, store=store)
        assert engine.generate([prompt])[0].cached_tokens == 0
    with Engine(tiny_model(), store=store) as engine:
        (done,) = engine.generate([prompt])
        assert (f"{done.tokens}\n", done.cached_tokens, engine.stats().prefill_tokens) == (expected, 96, 4)


@pytest.mark.parametrize(
    "ask",
    [
        lambda engine, prompt: engine.generate([prompt]),
        lambda engine, prompt: list(engine.stream(prompt)),
        lambda engine, prompt: asyncio.run(ask_in_a_task(engine, prompt)),
    ],
    ids=["generate", "stream", "agenerate"],
)
def test_a_warning_points_at_the_callers_line(tiny_model, tmp_path, ask):
    prompt = random_tokens(20)
    with Engine(tiny_model(), 256, store=tmp_path / "store") as engine:
        engine.generate([prompt], 1)
    with Engine(tiny_model(), 256, store=tmp_path / "store", swap_always=True) as engine:
        (stored,) = (tmp_path / "store").iterdir()
        stored.write_bytes(stored.read_bytes()[:-1])
        with pytest.warns(ggml_paged.SwapWarning) as warned:
            ask(engine, prompt)
    assert {warning.filename for warning in warned} == {__file__}


async def ask_in_a_task(engine, prompt):
    await engine.agenerate([prompt])


def test_a_salt_an_adapter_and_its_scale_each_keep_prefixes_apart(tiny_model, tmp_path):
    first, second = (write_tiny_lora(tmp_path / f"{seed}.gguf", seed) for seed in (1, 2))
    kinds = [
        {},
        {"cache_salt": "a"},
        {"cache_salt": "b"},
        {"lora": first},
        {"lora": first, "lora_scale": 0.5},
        {"lora": second},
    ]
    with Engine(tiny_model()) as engine:
        fresh, again = (
            [logits_of(engine, random_tokens(40), random_tokens(3), **kind) for kind in kinds] for _ in range(2)
        )
    assert [cached for _, cached in fresh + again] == [0] * 6 + [32] * 6
    for (computed, _), (reused, _) in zip(fresh, again, strict=True):
        np.testing.assert_allclose(reused, computed, atol=5e-3)
    assert all(np.abs(logits - fresh[0][0]).max() > 0.1 for logits, _ in fresh[3:])


def test_the_shared_workload_prefills_its_prefix_once_in_a_pool_of_4096(tiny_model):
    prompts = [random_tokens(2000) + random_tokens(16, seed) for seed in range(1, 17)]
    with Engine(tiny_model(), 4096, 16) as engine:
        done = engine.generate(prompts, 32, ignore_eos=True)
        stats = engine.stats()
        assert [len(completion.tokens) for completion in done] == [32] * 16
        assert (stats.prefill_tokens, stats.peak_running, stats.preemptions) == (2000 + 16 * 16, 16, 0)
        assert stats.hit_rate == 15 * 2000 / (16 * 2016)
        assert done[5].tokens == engine.generate([prompts[5]], 32, ignore_eos=True, share=False)[0].tokens


def test_in_the_mixed_workload_96_percent_of_the_used_cells_hold_a_token(tiny_model):
    draw, steps = np.random.default_rng(0), []
    with Engine(tiny_model(), 40960, 32) as engine:
        prompts = [random_tokens(draw.integers(64, 1024), seed) for seed in range(32)]
        ends = [[1] * int(draw.integers(31, 191)) + [engine.info.end_tokens[0]] * 191 for _ in prompts]
        forced = [tokens[:191] for tokens in ends]
        engine.generate(prompts, 191, forced_tokens=forced, on_step=lambda: steps.append(engine.stats()))
    assert np.mean([stats.waste for stats in steps]) <= 0.04
    # Only a sequence's last block has empty cells, from 0 to 15 of them.
    empty = [stats.waste * stats.used_blocks * 16 / stats.sequences for stats in steps if stats.sequences]
    assert np.mean(empty) == pytest.approx(7.5, abs=0.5)


def test_16_samples_of_a_1000_token_prompt_store_it_once(tiny_model):
    with Engine(tiny_model(), 2048) as engine:
        done = engine.generate([random_tokens(1000)], 8, 1.0, True, n=16, seed=3)
        stats = engine.stats()
        assert (stats.prefill_tokens, stats.peak_used_blocks, stats.peak_running) == (1015, 62 + 16, 16)
        assert [c.cached_tokens for c in done] == [0] + [999] * 15
        assert done[7].tokens == engine.generate([random_tokens(1000)], 8, 1.0, True, seed=10, share=False)[0].tokens


def naive_beams(engine, prompt, width, steps):
    """Runs a beam search that shares no KV: each beam is recomputed from its first token at each step."""
    beams = [([], 0.0)]
    for _ in range(steps):
        longer = []
        for tokens, total in beams:
            (row,), _ = logits_of(engine, prompt + tokens, [0], share=False)
            row = row.astype(np.float64) - np.logaddexp.reduce(row.astype(np.float64))
            longer += [([*tokens, int(token)], total + row[token]) for token in np.argsort(-row)[:width]]
        beams = sorted(longer, key=lambda beam: -beam[1])[:width]
    return beams


def check_beams(model, prompt, steps, **settings):
    with Engine(model, **settings) as engine, Engine(model, 256, paged=False, flash_attention=False) as stock:
        beams = engine.beam_search(prompt, 4, steps, ignore_eos=True)
        expected = naive_beams(stock, engine.tokenize(prompt), 4, steps)
        assert [beam.tokens for beam in beams] == [tokens for tokens, _ in expected]
        np.testing.assert_allclose([beam.logprob for beam in beams], [total for _, total in expected], atol=0.05)
        assert engine.stats().used_blocks == 0
        return engine.stats().prefill_tokens - len(engine.tokenize(prompt))


def test_beam_search_agrees_with_a_naive_one_and_computes_one_token_a_beam(tiny_model):
    assert check_beams(tiny_model(), "Once upon a time, there", 20) == 4 * 19


def test_beam_search_recomputes_when_its_forks_do_not_fit(tiny_model):
    assert check_beams(tiny_model(), "Once upon a time, there", 20, kv_tokens=64, max_sequences=2) > 4 * 19


@pytest.mark.real_model
def test_beam_search_on_smollm_agrees_with_a_naive_one(smollm):
    assert check_beams(smollm, "The three largest cities of France are", 12, kv_tokens=1024) == 4 * 11


@pytest.mark.parametrize(("architecture", "forked"), [("gemma2", 59), ("qwen2vl", 59), ("qwen35", 56), ("lfm2", 56)])
def test_other_kinds_of_model_share_a_prompt_among_answers_and_beams(tiny_model, architecture, forked):
    prompt = random_tokens(20) * 3
    with Engine(tiny_model(architecture), 256, exact=True) as engine:
        first, second = engine.generate([prompt], 30, ignore_eos=True, n=2, draft_tokens=4)
        assert (engine.info.shares_prefixes, second.cached_tokens, second.tokens) == (True, forked, first.tokens)
        before = engine.stats().prefill_tokens
        beams = engine.beam_search(prompt, 3, 12)
        assert engine.stats().prefill_tokens - before <= 16 + 3 * 12
        engine.check()
    with Engine(tiny_model(architecture), 1024, exact=True, prefix_cache=False) as alone:
        assert alone.beam_search(prompt, 3, 12) == beams


def test_1024_sequences_run_at_once_and_agree_with_small_batches(tiny_model):
    prompts, forced = (
        [random_tokens(1 + i % 5, i) for i in range(1100)],
        [random_tokens(24, 5000 + i) for i in range(1100)],
    )
    results, peaks = [], []
    for sequences in (1024, 16):
        with Engine(tiny_model(), 1024 * 32, sequences) as engine:
            done = engine.generate(prompts, 24, ignore_eos=True, forced_tokens=forced, logprobs=0)
            results.append([[token.logprob for token in completion.logprobs] for completion in done])
            peaks.append(engine.stats().peak_running)
            assert engine.stats().op_runs > 0
            engine.check()
    assert peaks == [1024, 16]
    np.testing.assert_allclose(*results, atol=5e-3)


RESIDENT = """
import ggml_paged
def resident():
    return next(int(line.split()[1]) >> 10 for line in open("/proc/self/status") if line.startswith("VmRSS"))
"""


def test_resident_memory_follows_use_and_trim_releases_it(tiny_model):
    code = f"""{RESIDENT}
with ggml_paged.Engine({str(tiny_model("qwen3"))!r}, 1 << 18, kv_type="f32") as engine:
    idle = resident()
    engine.generate([[i, *[1] * 255] for i in range(128)], 1)
    used = resident()
    engine.trim()
    cached = resident()
    engine.trim(evict=True)
    print(engine.info.kv_bytes >> 20, idle, used, cached, resident())
"""
    pool, idle, used, cached, trimmed = map(int, python(code).stdout.split())
    assert idle < pool / 4
    assert min(used - idle, cached - trimmed) > 0.9 * pool / 8


@pytest.mark.real_model
def test_a_pool_of_262144_tokens_is_under_400_mib_after_a_short_request(smollm_q8):
    code = f"""{RESIDENT}
with ggml_paged.Engine({str(smollm_q8)!r}, 262144, 32) as engine:
    engine.generate(["The capital of France is"], 23)
    print(resident())
"""
    assert int(python(code).stdout) < 400


def test_the_default_pool_is_no_larger_than_its_sequences_could_use(tiny_model):
    with Engine(tiny_model(), max_sequences=3) as engine:
        assert engine.stats().total_blocks * 16 == 3 * 2048
