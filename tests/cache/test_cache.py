"""Tests block allocation, forks and copy-on-write."""

import random

import numpy as np
import pytest

import ggml_paged
from ggml_paged import BlockCopy, Cache
from oracle import assert_close, dense_attention
from storage import Storage


def snapshot(cache, sequences=range(8)):
    return cache.stats(), {s: (cache.length(s), cache.table(s)) for s in sequences if cache.length(s)}


@pytest.mark.parametrize("block_size", [1, 5, 16])
def test_a_sequence_takes_a_block_only_when_the_last_is_full(block_size):
    cache = Cache(40, block_size)
    for tokens in range(1, 40):
        (cell,), copy = cache.append(0, 1)
        assert cache.stats().used_blocks == -(-tokens // block_size)
        assert cell == cache.table(0)[-1] * block_size + (tokens - 1) % block_size
        assert copy is None


def test_a_fork_takes_no_block():
    cache = Cache(4)
    cache.append(0, 20)
    cache.fork(0, 1)
    assert cache.table(1) == cache.table(0)
    assert (cache.stats().used_blocks, cache.stats().used_slots, cache.stats().sequences) == (2, 20, 2)


def test_the_first_to_write_to_a_shared_block_copies_it_and_the_last_keeps_it():
    cache = Cache(4)
    cache.append(0, 20)
    cache.fork(0, 1)
    assert cache.append(1, 1).copy == BlockCopy(from_block=1, to_block=2, tokens=4)
    assert cache.append(0, 1).copy is None
    assert (cache.table(0), cache.table(1)) == ([0, 1], [0, 2])


def test_a_fork_at_a_blocks_edge_copies_nothing():
    cache = Cache(4)
    cache.append(0, 32)
    cache.fork(0, 1)
    assert cache.append(1, 1).copy is None
    assert cache.table(1) == [0, 1, 2]


def test_a_branch_that_rolls_back_and_appends_leaves_its_sibling_intact():
    cache = Cache(4)
    storage = Storage(cache)
    storage.append(0, list(range(32)))
    cache.fork(0, 1)
    cache.truncate(1, 30)
    storage.append(1, [77, 88, 99])
    assert storage.read(0) == list(range(32))
    assert storage.read(1) == [*range(30), 77, 88, 99]


def test_after_a_fork_at_20_each_branch_attends_as_an_independent_run():
    draw = np.random.default_rng(0).standard_normal
    cache, pool = Cache(6), np.full((6, 16, 1, 8), np.nan, np.float16)
    prefix, *endings = (draw((length, 1, 8)).astype(np.float16) for length in (20, 15, 3))

    def write(sequence, rows):
        cells, copy = cache.append(sequence, len(rows))
        if copy:
            pool[copy.to_block, : copy.tokens] = pool[copy.from_block, : copy.tokens]
        pool.reshape(-1, 1, 8)[cells] = rows

    write(0, prefix)
    cache.fork(0, 1)
    for sequence, ending in enumerate(endings):
        write(sequence, ending)
    q = draw((2, 2, 8)).astype(np.float32)
    result = ggml_paged.attention(q, pool, pool, cache.block_tables([0, 1]), [35, 23])
    for sequence, ending in enumerate(endings):
        whole = np.concatenate([prefix, ending])
        assert_close(result[[sequence]], dense_attention(q[[sequence]], whole, whole))


def test_truncating_512_tokens_to_256_gives_back_16_blocks():
    cache = Cache(32)
    cache.append(0, 512)
    cache.truncate(0, 256)
    assert cache.stats().free_blocks == 16


def test_a_shared_block_is_freed_with_its_last_holder():
    cache = Cache(4)
    cache.append(0, 40)
    cache.fork(0, 1)
    cache.free(0)
    assert cache.stats().used_blocks == 3
    cache.free(1)
    assert cache.stats().used_blocks == 0


@pytest.mark.parametrize(
    ("call", "error", "cause"),
    [
        (lambda c: c.append(2, 17), ggml_paged.PoolFullError, "needs 2 more blocks for 17 tokens but 1 of 3 are free"),
        (lambda c: c.append(1, 13), ggml_paged.PoolFullError, "needs 2 more blocks"),  # One block is for copy-on-write.
        (lambda c: c.append(0, 2**31 - 1), ggml_paged.PoolFullError, "more blocks"),
        (lambda c: c.append(0, 2**40), ValueError, "out of range"),
        (lambda c: c.append(0, -1), ValueError, "tokens is -1"),
        (lambda c: c.append(-1, 1), ValueError, "sequence is -1"),
        (lambda c: c.fork(0, 1), ValueError, "sequence 1, which holds tokens"),
        (lambda c: c.fork(0, 0), ValueError, "sequence 0, which holds tokens"),
        (lambda c: c.fork(5, 6), ggml_paged.NotFoundError, "no sequence 5"),
        (lambda c: c.truncate(0, 21), ValueError, "is 21 but must be from 0 to 20"),
        (lambda c: c.free(5), ggml_paged.NotFoundError, "no sequence 5"),
    ],
)
def test_a_refused_call_names_its_cause_and_changes_nothing(call, error, cause):
    cache = Cache(3)
    cache.append(0, 20)
    cache.fork(0, 1)
    before = snapshot(cache)
    with pytest.raises(error, match=cause):
        call(cache)
    assert snapshot(cache) == before
    cache.check()


@pytest.mark.parametrize(
    ("blocks", "block_size", "cause"),
    [
        (0, 16, "blocks is 0 but must be from 1"),
        (-1, 16, "blocks is -1"),
        (4, 0, "block_size is 0"),
        (2**31 - 1, 16, "blocks is 2147483647 but must be from 1 to 16777216"),
        (2**40, 16, "blocks cannot be 1099511627776"),
    ],
)
def test_an_impossible_pool_is_refused(blocks, block_size, cause):
    with pytest.raises(ValueError, match=cause):
        Cache(blocks, block_size)


def test_a_closed_cache_says_so():
    with Cache(1) as cache:
        pass
    with pytest.raises(ggml_paged.Error, match="the cache is closed"):
        cache.append(0, 1)


@pytest.mark.parametrize("seed", range(6))
def test_under_random_calls_each_sequence_reads_its_own_tokens_and_nothing_leaks(seed):
    draw = random.Random(seed)
    cache = Cache(draw.choice([12, 70]), draw.choice([1, 4, 16]))
    storage, expected, refusals = Storage(cache), {}, 0
    for step in range(600):
        sequence, other = draw.randrange(8), draw.randrange(8)
        if sequence not in expected or draw.random() < 0.6:
            tokens = [step * 1000 + i for i in range(draw.randint(1, 9 * cache.stats().block_size))]
            try:
                storage.append(sequence, tokens)
                expected[sequence] = expected.get(sequence, []) + tokens
            except ggml_paged.PoolFullError:
                refusals += 1
        elif other not in expected:
            cache.fork(sequence, other)
            expected[other] = expected[sequence]
        else:
            kept = draw.choice([0, draw.randrange(len(expected[sequence]))])
            cache.truncate(sequence, kept)
            expected[sequence] = expected[sequence][:kept]
            expected = {key: tokens for key, tokens in expected.items() if tokens}
        cache.check()
        assert {key: storage.read(key) for key in expected} == expected
    assert refusals > 0
    assert (storage.copies > 0) == (cache.stats().block_size > 1)
    for sequence in expected:
        cache.free(sequence)
    assert cache.stats().used_blocks == 0
