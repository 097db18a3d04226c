"""Tests prefix caching, eviction and swapping, on made-up tokens."""

import time

import numpy as np
import pytest

import ggml_paged
from oracle import dense_attention
from runtime import Runtime, run_alone
from storage import Storage

A, B = list(range(40)), list(range(100, 140))
LARGE_HOST_TIER = {"host_bytes": 1 << 20}


def cached_tokens(runtime, prompt, **options):
    request = runtime.submit(prompt, 3, **options)
    assert runtime.finish()[request] == run_alone(prompt, 3)
    return runtime.results[request].cached_tokens


@pytest.mark.parametrize("swap", [None, LARGE_HOST_TIER])
def test_with_a_constant_hash_different_tokens_still_miss(swap):
    runtime = Runtime(6, hash_function=lambda seed, data: 7, swap=swap)
    prompts = [A, B, B[:16] + A[16:], A[16:] + A[:16], [*A[16:], 1]]
    assert [cached_tokens(runtime, prompt) for prompt in prompts] == [0, 0, 16, 0, 16]


def test_another_adapter_scale_control_vector_or_salt_misses_and_an_equal_one_hits():
    runtime = Runtime(32)
    scopes = ["", "lora a 1.0", "lora a 0.5", "lora b 1.0", "vector c", b"salt\0x", b"salt\0y"]
    assert [cached_tokens(runtime, A, scope=scope) for scope in scopes * 2] == [0] * 7 + [32] * 7


def test_another_image_misses_from_its_block_on():
    runtime = Runtime(32)
    images = [{20: b"cat"}, {20: b"dog"}, {21: b"cat"}, {}, {20: b"cat"}]
    assert [cached_tokens(runtime, A, inputs=inputs) for inputs in images] == [0, 16, 16, 16, 32]


def test_a_fork_takes_nothing_across_scopes_or_images():
    runtime = Runtime(32)
    parent = runtime.submit(A, 9, inputs={20: b"cat"})
    runtime.step()
    other_image, other_scope = (runtime.submit(A, 1, parent=parent, **o) for o in ({}, {"scope": "x"}))
    runtime.finish()
    assert [runtime.results[i].cached_tokens for i in (other_image, other_scope)] == [20, 0]


def test_a_private_request_neither_reuses_nor_shares_blocks():
    runtime = Runtime(32)
    assert [cached_tokens(runtime, A, share=share) for share in (False, True, False, True)] == [0, 0, 0, 32]
    assert runtime.cache.stats().cached_blocks == 2


def test_a_prompt_of_32_tokens_sent_twice_computes_its_last_token_again():
    runtime = Runtime(8)
    assert [cached_tokens(runtime, A[:32]) for _ in range(2)] == [0, 16]
    assert runtime.cache.stats().cached_blocks == 2


def test_a_block_is_not_shared_before_it_is_written():
    runtime = Runtime(8)
    request = runtime.submit(A)
    (chunk,) = runtime.scheduler.next_step()
    runtime.cache.append(chunk.sequence, len(A))
    runtime.scheduler.cancel_step()
    runtime.scheduler.abort(request)
    assert cached_tokens(runtime, A) == 0


def test_a_block_that_was_evicted_and_reused_misses_and_the_tail_is_evicted_first():
    runtime = Runtime(4)
    assert [cached_tokens(runtime, prompt) for prompt in (A, B, A, B + B[:20], A)] == [0, 0, 16, 16, 0]


def test_the_least_recently_used_prefix_is_evicted_first():
    runtime = Runtime(6)
    other = list(range(200, 220))
    assert [cached_tokens(runtime, prompt) for prompt in (A, B, A, other + other[:14], A, B)] == [0, 0, 32, 0, 32, 16]


def test_a_hit_needs_every_layers_data():
    full, sliding = Storage.with_cache(8), Storage.with_cache(4, window=16)
    tokens = list(range(65))
    for storage, length in ((full, 64), (sliding, 32)):
        storage.append(0, tokens[:length])
        storage.cache.publish(0, tokens[:length])
    assert (full.cache.match(tokens), full.cache.match(tokens, others=[sliding.cache])) == (64, 32)

    # The window moves on, and its first blocks are evicted. Now only the end of the prefix can be resumed from.
    for end in (48, 64):
        sliding.append(0, tokens[end - 16 : end])
        sliding.cache.publish(0, tokens[:end])
    sliding.append(1, [0] * 32)
    assert [full.cache.match(tokens[:end], others=[sliding.cache]) for end in (65, 50, 40)] == [64, 48, 0]
    assert sliding.cache.attach(2, tokens[:64]) == 64
    assert sliding.cache.table(2)[:3] == [-1] * 3
    assert sliding.read(2)[48:] == tokens[48:64]


def test_a_window_gives_back_the_blocks_that_leave_it_and_the_op_never_asks_for_them():
    cache = ggml_paged.Cache(3, window=20)
    draw = np.random.default_rng(0)
    kv, q = draw.standard_normal((200, 1, 8), np.float32), draw.standard_normal((200, 1, 8), np.float32)
    pool = np.full((3, 16, 1, 8), np.nan, np.float32)
    for end in range(5, 201, 5):
        pool.reshape(-1, 1, 8)[cache.append(0, 5).slots] = kv[end - 5 : end]
        result = ggml_paged.attention(q[end - 5 : end], pool, pool, cache.block_tables([0]), [end], [5], window=20)
        np.testing.assert_allclose(result, dense_attention(q[end - 5 : end], kv[:end], kv[:end], window=20), atol=1e-5)
    with pytest.raises(ValueError, match="have left the window"):
        cache.truncate(0, 100)
    cache.truncate(0, 196)
    cache.check()


def test_a_branch_that_rolls_back_and_appends_spoils_neither_its_sibling_nor_the_cached_prefix():
    storage = Storage.with_cache(8)
    storage.append(0, A[:32])
    storage.cache.publish(0, A[:32])
    storage.cache.fork(0, 1)
    for sequence in (1, 0):
        storage.cache.truncate(sequence, 30)
        storage.append(sequence, [7, 8, 9])
        assert storage.read(0)[:32] == (A[:32] if sequence else [*A[:30], 7, 8])
    assert storage.cache.attach(2, A) == 32
    assert storage.read(2) == A[:32]


def test_a_sequence_that_shifts_its_context_leaves_its_sharers_alone():
    storage = Storage.with_cache(8)
    storage.append(0, A)
    storage.cache.publish(0, A)
    storage.cache.attach(1, A)
    # The shift keeps 4 tokens, drops 12, and writes the rest at their new positions.
    storage.cache.truncate(1, 4)
    storage.append(1, A[16:32])
    storage.cache.publish(1, A[:4] + A[16:32])
    assert (storage.read(0), storage.read(1)) == (A, A[:4] + A[16:32])
    assert (storage.cache.match(A), storage.cache.match(A[:4] + A[16:32])) == (32, 16)


@pytest.mark.parametrize("batch_tokens", [10, 512])
def test_a_prefix_that_another_is_computing_is_computed_once(batch_tokens):
    runtime = Runtime(32, batch_tokens=batch_tokens)
    prompts = [A + B + [i] for i in range(4)] + [B]
    ids = [runtime.submit(prompt, 3) for prompt in prompts]
    assert runtime.step() == ([(ids[0], 3), (ids[4], 7)] if batch_tokens == 10 else [(ids[0], 81), (ids[4], 40)])
    assert runtime.finish() == {i: run_alone(prompt, 3) for i, prompt in zip(ids, prompts, strict=True)}
    assert runtime.scheduler.stats().prefill_tokens == 80 + 4 + 40


def test_with_5_free_blocks_of_which_2_are_hits_a_request_for_4_more_waits_and_nothing_changes():
    runtime = Runtime(6, watermark=0)
    cached_tokens(runtime, A)
    runtime.submit([1], 10)
    runtime.step()
    before = runtime.cache.stats()
    assert (before.cached_blocks, before.free_blocks) == (2, 3)
    large = runtime.submit(A[:32] + [5] * 60, 1)
    assert large not in dict(runtime.step())
    assert (runtime.cache.stats().cached_blocks, runtime.cache.stats().free_blocks) == (2, 3)
    runtime.finish()
    assert runtime.results[large].cached_tokens == 32


def preempt_one(runtime):
    """Returns a request that was preempted with 4 blocks, after which another request took the whole pool."""
    first, second = runtime.submit(A, 88), runtime.submit(B, 60)
    for _ in range(88):
        runtime.step()
    assert (list(runtime.results), runtime.scheduler.stats().preemptions) == ([first], 1)
    return second


@pytest.mark.parametrize("tier", ["none", "host", "disk", "both"])
def test_a_preempted_request_comes_back_from_each_tier(tier, tmp_path):
    tiers = {"host": LARGE_HOST_TIER, "disk": {"store": tmp_path}, "both": {"host_bytes": 2000, "store": tmp_path}}
    swap = tiers.get(tier)
    runtime = Runtime(8, swap=swap)
    second = preempt_one(runtime)
    assert runtime.step() == [(second, 1 if swap else 65)]
    assert runtime.finish()[second] == run_alone(B, 60)
    stats = runtime.cache.stats()
    assert stats.swapped_in_bytes == (4 * 128 if swap else 0)
    assert stats.host_bytes <= (swap or {}).get("host_bytes", 0)


def test_an_abort_while_swapped_out_releases_everything_once():
    runtime = Runtime(8, swap=LARGE_HOST_TIER)
    second = preempt_one(runtime)
    assert runtime.cache.stats().swapped_out_bytes == 4 * 128
    runtime.scheduler.abort(second)
    assert list(runtime.finish().values()) == [run_alone(A, 88)]


@pytest.mark.parametrize("direction", ["out of", "into"])
def test_a_swap_copy_that_fails_ends_in_a_warning_and_a_recompute(direction):
    runtime = Runtime(8, swap=LARGE_HOST_TIER)

    def run():
        runtime.storage.failing = direction == "out of"
        second = preempt_one(runtime)
        runtime.storage.failing = True
        assert runtime.step() == [(second, 65)]
        assert runtime.finish()[second] == run_alone(B, 60)

    with pytest.warns(ggml_paged.SwapWarning) as warned:
        run()
    assert f"a block could not be copied {direction} the pool" in str(warned[0].message)


@pytest.mark.parametrize("always", [True, False])
def test_a_slow_copy_keeps_its_block_until_it_is_done_and_is_then_found_slower_than_recomputing(always):
    def slowly(block):
        time.sleep(0.4)
        return runtime.storage.blocks[block].tobytes()

    runtime = Runtime(3, swap=LARGE_HOST_TIER | {"read": slowly, "always": always})
    hits = [cached_tokens(runtime, prompt) for prompt in (A, B, A)]
    assert hits == [0, 0, 32 if always else 0]


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda cache: cache.publish(0, A), "tokens to publish is 40 but must be from 1 to 20"),
        (lambda cache: cache.attach(0, A), "sequence 0, which holds tokens"),
        (lambda cache: cache.match(A, inputs={40: b""}), "an input's position is 40"),
        (lambda cache: cache.match(A, scope="x" * 70000), "the length of the scope is 70000"),
        (lambda cache: cache.match(A, others=[ggml_paged.Cache(1, 8)]), "each cache's block_size"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(call, cause):
    cache = ggml_paged.Cache(4)
    cache.append(0, 20)
    with pytest.raises(ValueError, match=cause):
        call(cache)
    assert (cache.length(0), cache.match(A)) == (20, 0)
