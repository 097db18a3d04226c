"""Tests copy-on-write and swap on a GPU."""

import numpy as np
import pytest

import ggml_paged
from ggml_paged._bindings.native import Handle, Struct, call, ffi
from gpus import SMALL, GpuArray

BLOCK_SIZE = 5


class Pool(Handle):
    """A pool of random bytes. Its cell sizes give blocks whose bytes divide by 16, by only 4, and by neither."""

    def __init__(self, blocks=8, cell_bytes=(2048, 68, 17), **params):
        draw = np.random.default_rng(0)
        self.expected = [draw.integers(256, size=(blocks, BLOCK_SIZE, size), dtype=np.uint8) for size in cell_bytes]
        self.arrays = [GpuArray.of(values) for values in self.expected]
        tensors = [(ffi.cast("void *", array.address), array.shape[2]) for array in self.arrays]
        fields = {"blocks": blocks, "block_size": BLOCK_SIZE, "tensor_count": len(tensors), "host_blocks": blocks}
        struct = Struct(
            "cuda_pool_params", tensors=ffi.new("struct ggml_paged_cuda_tensor[]", tensors), **fields | params
        )
        super().__init__("cuda_pool", struct.pointer)

    def copy(self, *copies):
        self._call("copy", len(copies), copies, ffi.NULL)

    def swap(self, direction, blocks, host_blocks):
        self._call(f"swap_{direction}", len(blocks), list(blocks), list(host_blocks), ffi.NULL)

    def check(self):
        call("cuda_wait", SMALL, ffi.NULL)
        for array, values in zip(self.arrays, self.expected, strict=True):
            np.testing.assert_array_equal(array.get(), values)


def test_a_block_whose_bytes_are_no_multiple_of_16_is_copied_exactly():
    with Pool() as pool:
        copies = [(1, 2, BLOCK_SIZE), (1, 7, 3), (5, 0, 1), (0, 0, 0)]
        pool.copy(*copies)
        for values in pool.expected:
            for source, target, tokens in copies:
                values[target, :tokens] = values[source, :tokens]
        pool.check()


def test_the_pool_makes_the_copy_on_write_that_the_cache_asks_for_after_a_fork():
    with Pool() as pool, ggml_paged.Cache(8, BLOCK_SIZE) as cache:
        cache.append(0, 7)
        cache.fork(0, 1)
        copy = cache.append(1, 1).copy
        pool.copy((copy.from_block, copy.to_block, copy.tokens))
        for array in pool.arrays:
            parent, child = (np.concatenate(array.get()[cache.table(sequence)])[:7] for sequence in (0, 1))
            np.testing.assert_array_equal(child, parent)


def test_more_blocks_than_one_launch_takes_come_back_from_the_host_to_other_places():
    with Pool(blocks=300, cell_bytes=(48, 17)) as pool:
        host, places = (np.random.default_rng(seed).permutation(300).tolist() for seed in (1, 2))
        pool.swap("out", range(300), host)
        call("cuda_wait", SMALL, ffi.NULL)
        for array, values in zip(pool.arrays, pool.expected, strict=True):
            array.set(np.zeros_like(values))
            values[places] = values.copy()
        pool.swap("in", places, host)
        pool.check()


@pytest.mark.parametrize(
    ("move", "cause"),
    [
        (lambda pool: pool.copy((0, 1, 2), (0, 8, 1)), "block 8 is outside the pool's 8 blocks"),
        (lambda pool: pool.copy((0, 1, 2), (-1, 2, 1)), "block -1 is outside"),
        (lambda pool: pool.copy((0, 1, 6)), "number of tokens is 6 but must be from 0 to 5"),
        (lambda pool: pool.copy((0, 1, 2), (2, 1, 2)), "block 1 is written twice"),
        (lambda pool: pool.copy((0, 1, 2), (1, 2, 2)), "block 1 is both read and written"),
        (lambda pool: pool.swap("in", [0, 1], [0, 3]), "block 3 is outside the pool's 3 host_blocks"),
        (lambda pool: pool.swap("out", [0, 1], [2, 2]), "block 2 is written twice"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_move_is_refused_and_none_of_its_call_is_made(move, cause):
    with Pool(host_blocks=3) as pool:
        with pytest.raises(ggml_paged.InvalidArgumentError, match=cause):
            move(pool)
        pool.check()


@pytest.mark.parametrize(
    ("params", "cause"),
    [
        ({"device": 99}, "the CUDA device is 99"),
        ({"tensor_count": 0}, "tensor_count is 0"),
        ({"block_size": 0}, "block_size is 0"),
        ({"host_blocks": -1}, "host_blocks is -1"),
        ({"host_blocks": 1 << 60}, "host_blocks is 1152921504606846976"),
    ],
)
def test_a_bad_pool_is_refused_with_its_cause(params, cause):
    with pytest.raises(ggml_paged.InvalidArgumentError, match=cause):
        Pool(**params)
