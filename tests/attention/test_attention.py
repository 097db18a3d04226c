"""Compares the op with float64 numpy, for the reference and for every kernel that this machine can run.

The CUDA kernels run on the emulator or on a GPU: see gpus.py.
"""

import dataclasses
import itertools
import mmap

import gguf
import ml_dtypes
import numpy as np
import pytest

import ggml_paged
import gpus
from oracle import Batch, assert_close

Q8_0 = gguf.GGMLQuantizationType.Q8_0
KERNELS = [*ggml_paged.kernels(), *gpus.KERNELS]
every_kernel = pytest.mark.parametrize("kernel", KERNELS)


def with_each_kernel(name, values, tensor_cores_take):
    pairs = [(k, value) for k in KERNELS for value in values if k != gpus.TENSOR or tensor_cores_take(value)]
    return pytest.mark.parametrize(("kernel", name), pairs, ids=str)


# The batch mixes decode, short drafts and prefill, with lengths on both sides of a block's and a tile's edge.
RAGGED = [(1, 1), (15, 1), (16, 1), (17, 7), (33, 33), (63, 2), (65, 3), (131, 67), (301, 1)]


def test_the_portable_kernel_and_the_reference_are_always_there():
    assert ggml_paged.kernels()[-2:] == ["portable", "reference"]


@with_each_kernel("dim", [1, 8, 20, 64, 72, 80, 128, 256], lambda dim: dim % 8 == 0)
@pytest.mark.parametrize(
    ("group", "kv_heads"), [(1, 3), (2, 2), (3, 3), (4, 2), (5, 1), (7, 2), (8, 1), (13, 2), (17, 1)]
)
def test_a_ragged_batch_matches_numpy(kernel, group, kv_heads, dim):
    batch = Batch.random(RAGGED, group * kv_heads, kv_heads, dim)
    assert_close(batch.paged(kernel=kernel), batch.expected(), kernel)


@every_kernel
@pytest.mark.parametrize("block_size", [1, 5, 8, 32, 256])
def test_any_block_size_matches_numpy(kernel, block_size):
    batch = Batch.random(RAGGED, block_size=block_size)
    assert_close(batch.paged(kernel=kernel), batch.expected(), kernel)


@every_kernel
def test_a_group_larger_than_a_tile_matches_numpy(kernel):
    batch = Batch.random([(70, 3), (5, 1)], heads=201, kv_heads=1, dim=16)
    assert_close(batch.paged(kernel=kernel), batch.expected(), kernel)


@every_kernel
@pytest.mark.parametrize("threads", [1, 2, 3, 16])
def test_queries_of_1_7_and_33_tokens_match_however_the_keys_are_split(kernel, threads):
    batch = Batch.random([(2051, 1), (1100, 7), (1333, 33)], heads=3, kv_heads=1)
    assert_close(batch.paged(kernel=kernel, threads=threads), batch.expected(), kernel)


@every_kernel
@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.3},
        {"scale": 0.0},
        {"causal": False},
        {"window": 1},
        {"window": 19},
        {"window": 70, "causal": False},
        {"chunk": 1},
        {"chunk": 50},
        {"chunk": 599, "window": 40},
        {"chunk": 30, "causal": False},
        {"softcap": 3.0},
        {"alibi_slopes": [0.5, 0.25, 0.01, 0.0]},
        {"alibi_slopes": [0.5, 0.25, 0.01, 0.0], "causal": False},
        {"sinks": [4.0, -2.0, 0.0, 9.0]},
        {"window": 600, "softcap": 30.0, "alibi_slopes": [0.1, 0.01, 0.001, 0.0], "sinks": [1.0, 2.0, 3.0, 4.0]},
    ],
    ids=str,
)
def test_each_option_matches_numpy(kernel, options):
    batch = Batch.random([*RAGGED, (1200, 2)])
    assert_close(batch.paged(kernel=kernel, threads=4, **options), batch.expected(**options), kernel)


TUNED_TYPES = ["f16", "bf16", "q8_0", "q4_0"]
OTHER_TYPES = [("f32", "f32"), ("q4_1", "q5_0"), ("q5_1", "q4_1"), ("q5_0", "q5_1")]


@with_each_kernel(
    "types", [*itertools.product(TUNED_TYPES, repeat=2), *OTHER_TYPES], lambda types: types not in OTHER_TYPES
)
@pytest.mark.parametrize(("k_dim", "v_dim"), [(128, 64), (64, 64), (192, 256)])
def test_k_and_v_may_differ_in_width_and_type(kernel, types, k_dim, v_dim):
    stored, read_back = Batch.random([(17, 7), (131, 37), (301, 1)], dim=k_dim, v_dim=v_dim).stored_as(*types)
    assert_close(stored.paged(kernel=kernel, kv_type=types), read_back.expected(), kernel, types)


@pytest.mark.parametrize("kernel", [kernel for kernel in KERNELS if kernel != gpus.TENSOR])
@pytest.mark.parametrize("types", [("q8_0", "q4_0"), ("f16", "q8_0")], ids=str)
def test_a_head_may_hold_an_odd_number_of_quantised_groups(kernel, types):
    stored, read_back = Batch.random(RAGGED, dim=96, v_dim=32).stored_as(*types)
    assert_close(stored.paged(kernel=kernel, kv_type=types), read_back.expected(), kernel, types)


@with_each_kernel("dim", [256, 576], lambda dim: dim <= 256)
def test_v_may_be_a_view_of_k(kernel, dim):
    batch = Batch.random([(77, 1), (40, 9)], heads=16, kv_heads=1, dim=dim)
    batch.v = batch.k[..., :-64]
    expected = batch.expected()
    if kernel in gpus.KERNELS:
        batch.k = gpus.GpuArray.of(batch.k)
        batch.v = batch.k[..., :-64]
    assert_close(batch.paged(kernel=kernel), expected, kernel)


tuned_kernels = pytest.mark.parametrize("kernel", ggml_paged.kernels()[:-1])


@tuned_kernels
@pytest.mark.parametrize("kv_type", ["f32", *TUNED_TYPES])
def test_every_head_size_up_to_576_matches_numpy(kernel, kv_type):
    step = 32 if kv_type.startswith("q") else 8
    for dim in range(step, 577, step):
        batch = Batch.random([(37, 1), (21, 9)], dim=dim, v_dim=576 + step - dim)
        stored, read_back = batch.stored_as(kv_type, kv_type)
        assert_close(stored.paged(kernel=kernel, kv_type=kv_type), read_back.expected(), kernel, (kv_type,))


@tuned_kernels
@pytest.mark.parametrize("kv_type", ["q8_0", "q4_0"])
@pytest.mark.parametrize("outlier", [1, 50])
def test_rounding_q_costs_far_less_than_stocks_8_bits_do(kernel, kv_type, outlier):
    batch = Batch.random([(300, 1)], dim=128)
    batch.q[..., 5] *= outlier
    batch.k[..., 5] /= outlier
    stored, read_back = batch.stored_as(kv_type, kv_type)
    q_in_8_bits = gguf.quants.dequantize(gguf.quants.quantize(batch.q, Q8_0), Q8_0)
    ours = stored.paged(kernel=kernel, kv_type=kv_type) - read_back.expected()
    stocks = dataclasses.replace(read_back, q=q_in_8_bits).expected() - read_back.expected()
    assert np.abs(ours).max() < np.abs(stocks).max() / 30


@tuned_kernels
@pytest.mark.parametrize("value", [np.nan, np.inf])
def test_rounding_q_does_not_hide_a_value_that_is_not_finite(kernel, value):
    stored, _ = Batch.random([(40, 1)]).stored_as("q8_0", "q8_0")
    stored.q[0, 1, 9] = value
    stored.q[0, 2] = 0
    result = stored.paged(kernel=kernel, kv_type="q8_0")
    assert np.isnan(result[0]).any(axis=1).tolist() == [False, True, False, False]


@every_kernel
def test_every_half_precision_value_is_read_exactly(kernel):
    v = np.arange(1 << 16, dtype=np.uint16).view(np.float16)
    v = v[np.isfinite(v)].reshape(-1, 1, 1, 64)
    q, tables = np.zeros((len(v), 1, 64)), np.arange(len(v))[:, None]
    result = gpus.attention(q, np.zeros_like(v), v, tables, [1] * len(v), kernel=kernel)
    np.testing.assert_array_equal(result, v[:, 0].astype(np.float32))


@every_kernel
def test_scores_far_apart_do_not_overflow(kernel):
    batch = Batch.random([(900, 1), (200, 40)])
    batch.q *= 500
    options = {}
    if kernel == gpus.TENSOR:  # at this size, rounding q would change which key wins
        batch.q, options = batch.q.astype(np.float16), {"scale": np.log(2) / 4}
    np.testing.assert_allclose(batch.paged(kernel=kernel, **options), batch.expected(**options), atol=2e-3)


@every_kernel
def test_unwritten_rows_never_reach_a_sum(kernel):
    batch = Batch.random([(17, 17), (17, 1)])
    assert np.isnan(batch.k[batch.tables[0, 1], 1:]).all()
    assert_close(batch.paged(kernel=kernel), batch.expected(), kernel)


@every_kernel
def test_a_padded_query_reads_nothing_and_gives_zeros(kernel):
    nans = np.full((2, 16, 2, 64), np.nan, np.float16)
    result = gpus.attention(np.ones((21, 4, 64)), nans, nans, [[-1], [999]], [0, 0], [1, 20], kernel=kernel)
    np.testing.assert_array_equal(result, np.zeros((21, 4, 64)))


@every_kernel
def test_a_split_in_which_a_query_sees_no_key_adds_nothing(kernel):
    # One tile of 192 queries spans 531 keys, which split-K divides in two.
    # The tile's first query attends to none of the second split.
    batch = Batch.random([(2000, 192)], heads=1, kv_heads=1)
    for window in (340, 129):
        assert_close(batch.paged(kernel=kernel, window=window, threads=8), batch.expected(window=window), kernel)


@every_kernel
def test_a_block_past_2_to_the_31_elements_reads_as_block_0_does(kernel):
    batch = Batch.random([(16, 1), (16, 16)], heads=8, kv_heads=8, dim=128)
    blocks = (1 << 31) // batch.k[0].size + 8
    moved = dataclasses.replace(batch, tables=np.where(batch.tables < 0, -1, batch.tables + blocks - len(batch.k)))
    for name in "kv":
        if kernel in gpus.KERNELS:
            pool = gpus.GpuArray.empty((blocks, *batch.k.shape[1:]), np.float16)
            pool[-len(batch.k) :].set(getattr(batch, name))
        else:
            # Only the pages that are touched take memory.
            memory = mmap.mmap(-1, blocks * batch.k[0].nbytes, flags=mmap.MAP_PRIVATE)
            pool = np.frombuffer(memory, np.float16).reshape(blocks, *batch.k.shape[1:])
            pool[-len(batch.k) :] = getattr(batch, name)
        setattr(moved, name, pool)
    result = moved.paged(kernel=kernel)
    assert_close(result, batch.expected(), kernel)
    np.testing.assert_array_equal(result, batch.paged(kernel=kernel))


@every_kernel
def test_where_the_blocks_lie_changes_no_bit(kernel):
    lengths = [*RAGGED, (1500, 1)]
    first = Batch.random(lengths).paged(kernel=kernel, threads=4)
    assert np.isfinite(first).all()  # A wrong block gives NaN, and numpy counts two NaNs as equal.
    for layout in ({"placement": 1}, {"placement": 2, "block_size": 7}):
        np.testing.assert_array_equal(Batch.random(lengths, **layout).paged(kernel=kernel, threads=4), first)


def share(batch, child, parent, blocks):
    batch.tables[child, :blocks] = batch.tables[parent, :blocks]


@every_kernel
@pytest.mark.parametrize("seed", range(12))
def test_cascade_attention_over_a_random_tree_of_prefixes_matches_numpy(kernel, seed):
    draw = np.random.default_rng(seed)
    tokens = draw.integers(1, 700, size=draw.integers(2, 40))
    lengths = [(int(count), int(min(count, draw.choice([1, 1, 1, 3, 70])))) for count in tokens]
    batch = Batch.random(lengths, heads=4, kv_heads=int(draw.choice([1, 2])), block_size=int(draw.choice([7, 16, 32])))
    for child in range(1, len(lengths)):
        parent = draw.integers(child // 2, child)
        share(batch, child, parent, min(tokens[child], tokens[parent], draw.integers(1000)) // batch.k.shape[1])
    per_head = {"alibi_slopes": [0.02, 0.01, 0.005, 0], "sinks": [3] * 4}
    options = [{}, {"window": 200}, {"causal": False}, per_head, {"chunk": 300}][seed % 5]
    device, threads = [(gpus.SINGLE, 1), (gpus.SMALL, 2), (gpus.LARGE, 16)][seed % 3]
    assert_close(
        batch.paged(kernel=kernel, device=device, threads=threads, **options), batch.expected(**options), kernel
    )


@every_kernel
def test_sequences_may_be_the_same_or_one_within_another(kernel):
    batch = Batch.random([(320, 1), (320, 1), (160, 2), (320, 5), (400, 1)])
    for child in range(4):
        share(batch, child, 4, batch.kv_lens[child] // 16)
    assert_close(batch.paged(kernel=kernel), batch.expected(), kernel)


@every_kernel
def test_where_shared_blocks_lie_changes_no_bit(kernel):
    results = []
    for placement in range(3):
        batch = Batch.random([(500 + 9 * i, 1) for i in range(12)], placement=placement)
        for child in range(1, 12):
            share(batch, child, child // 3, 10 + 5 * (child % 4))
        results.append(batch.paged(kernel=kernel))
    assert_close(results[-1], batch.expected(), kernel)
    np.testing.assert_array_equal(results[0], results[1])
    np.testing.assert_array_equal(results[0], results[2])


@every_kernel
def test_bf16_keeps_its_range(kernel):
    batch = Batch.random([(200, 1), (90, 30)])
    batch.k, batch.v = ((pool.astype(np.float32) * 1e9).astype(ml_dtypes.bfloat16) for pool in (batch.k, batch.v))
    assert_close(batch.paged(kernel=kernel, scale=1e-10), batch.expected(scale=1e-10), kernel, ["bf16"])


@every_kernel
def test_the_table_of_a_sequence_with_no_query_is_not_read(kernel):
    batch = Batch.random([(40, 2)])
    tables = [[-1] * batch.tables.shape[1], *batch.tables]
    result = gpus.attention(batch.q, batch.k, batch.v, tables, [30, 40], [0, 2], kernel=kernel)
    assert_close(result, batch.expected(), kernel)


@every_kernel
def test_blocks_before_the_chunk_may_be_gone(kernel):
    batch = Batch.random([(100, 3)])
    expected = batch.expected(chunk=48)
    batch.tables[0, :6] = -1
    assert_close(batch.paged(kernel=kernel, chunk=48), expected, kernel)


@every_kernel
def test_one_wrong_table_entry_shows(kernel):
    batch = Batch.random([(64, 1), (64, 1)])
    expected = batch.expected()
    batch.tables[0, 2] = batch.tables[1, 2]
    result = batch.paged(kernel=kernel)
    assert_close(result, batch.expected(), kernel)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        assert_close(result, expected, kernel)


def test_each_sequence_has_one_query_by_default():
    batch = Batch.random([(20, 1), (3, 1)])
    assert_close(ggml_paged.attention(batch.q, batch.k, batch.v, batch.tables, batch.kv_lens), batch.expected())


def test_the_environment_can_choose_the_kernel(monkeypatch):
    batch = Batch.random(RAGGED)
    fastest = batch.paged()
    monkeypatch.setenv("GGML_PAGED_KERNEL", "reference")
    np.testing.assert_array_equal(batch.paged(), batch.paged(kernel="reference"))
    assert (batch.paged() != fastest).any()


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"block_tables": [[0, 5]]}, r"block_tables\[0\]\[1\] is block 5, outside the pool of 5 blocks"),
        ({"block_tables": [[-1, 0]]}, "is block -1, outside the pool"),
        ({"block_tables": [[0, 1 << 32]]}, "4294967296, which is outside the 32-bit range"),
        ({"block_tables": [[0.5, 1]]}, "must hold 32-bit integers"),
        ({"block_tables": [[0, 1], [2, 3]]}, "block_tables has 2 sequences, kv_lens 1"),
        ({"kv_lens": [33]}, "a table of 2 blocks holds from 0 to 32 tokens"),
        ({"kv_lens": [-1]}, r"kv_lens\[0\] is -1"),
        ({"kv_lens": [1]}, "among the sequence's 1 tokens"),
        ({"q_lens": [3]}, "q has 2 queries but the sequences have 3"),
        ({"q": np.zeros((2, 3, 64))}, "3 heads cannot be grouped evenly over 2"),
        ({"q": np.zeros((2, 4, 32))}, r"q must be \[queries, heads, 64\]"),
        ({"k": np.zeros((5, 16, 2, 64))}, "k is float64"),
        ({"k": np.zeros((5, 16, 2, 128), np.float16)[..., ::2]}, "never copied"),
        ({"k": np.zeros((5, 16, 2, 64), np.float16)[::-1]}, "never copied"),
        ({"v": np.zeros((4, 16, 2, 64), np.float16)}, "only their dims may differ"),
        ({"kv_type": "q8_0"}, "k is float16 with kv_type='q8_0'"),
        ({"k": np.zeros((5, 16, 2, 64), np.uint8), "kv_type": ("q9", None)}, "no ggml type"),
        ({"window": 0}, "window is 0"),
        ({"chunk": 0}, "chunk is 0"),
        ({"chunk": 1 << 31}, "chunk is 2,?147"),
        ({"softcap": -1.0}, "softcap is -1"),
        ({"sinks": [1.0]}, "each of the 4 heads"),
        ({"threads": -1}, "threads is -1"),
        ({"kernel": "abacus"}, "can run only .*portable"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(change, cause):
    batch = Batch.random([(20, 2)])
    arguments = {"q": batch.q, "k": batch.k, "v": batch.v, "block_tables": [[0, 1]], "kv_lens": [20], "q_lens": [2]}
    with pytest.raises(ggml_paged.Error, match=cause):
        ggml_paged.attention(**arguments | change)
    assert_close(batch.paged(), batch.expected())
