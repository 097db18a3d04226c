"""Tests what only the CUDA kernels do. They also run every case of attention/test_attention.py."""

import dataclasses

import ml_dtypes
import numpy as np
import pytest

import ggml_paged
import gpus
from gpus import GpuArray, emulator_only
from oracle import Batch, assert_close
from support import python

both_kernels = pytest.mark.parametrize("kernel", gpus.KERNELS)
every_size_of_gpu = pytest.mark.parametrize("device", sorted({gpus.SINGLE, gpus.SMALL, gpus.LARGE}))


def on_gpu(batch, device=gpus.SMALL):
    return [
        *(GpuArray.of(array, device) for array in (batch.q, batch.k, batch.v)),
        batch.tables,
        batch.kv_lens,
        batch.q_lens,
    ]


@both_kernels
@every_size_of_gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
def test_queries_of_1_7_and_33_tokens_match_on_one_split_and_on_many(kernel, device, dim):
    batch = Batch.random([(2051, 1), (1100, 7), (1333, 33)], heads=4, kv_heads=2, dim=dim)
    options = {"sinks": [1.0, -3.0, 6.0, 0.0]}
    assert_close(batch.paged(kernel=kernel, device=device, **options), batch.expected(**options), kernel)


@every_size_of_gpu
@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("types", [("f16", "f16"), ("q8_0", "bf16"), ("bf16", "q4_0")], ids="/".join)
def test_tasks_of_17_to_32_rows_match_with_every_option(device, dim, types):
    batch = Batch.random([(333, 9), (17, 16), (81, 13)], heads=2, kv_heads=1, dim=dim)
    stored, read_back = batch.stored_as(*types)
    options = {"sinks": [1.0, -3.0], "window": 150, "softcap": 20.0, "alibi_slopes": [0.25, 0.01]}
    result = stored.paged(kernel=gpus.TENSOR, device=device, kv_type=types, **options)
    assert_close(result, read_back.expected(**options), gpus.TENSOR, types)


@pytest.mark.parametrize("dim", [64, 128, 256])
@pytest.mark.parametrize("largest", [0.001, 65504])
def test_sums_in_f16_neither_overflow_nor_vanish_nor_drift_in_a_long_context(dim, largest):
    """All values have one sign and the weights are nearly equal, so a running sum in f16 would stall or overflow."""
    batch = Batch.random([(6000, 40)], heads=1, kv_heads=1, dim=dim)
    batch.q *= 0.1
    batch.v = (largest * np.random.default_rng(0).uniform(0.9, 1, batch.v.shape)).astype(np.float16)
    assert_close(batch.paged(kernel=gpus.TENSOR), batch.expected(), gpus.TENSOR)


def work_of_each_warp(queries, device, dim):
    """Returns the MMAs in f32, the MMAs in f16 and the barriers that 1,024 more keys add, for each of the 4 warps."""

    def events(keys):
        batch = f"oracle.Batch.random([({keys}, {queries})], heads=4, kv_heads=1, dim={dim})"
        code = f"import gpus, oracle; {batch}.paged(kernel=gpus.TENSOR, device={device})"
        return gpus.events_in(python(code, env={"EMULATOR_REPORT": "1"}).stderr)

    short, long = events(2048), events(3072)
    kinds = ("MMAs in f32", "MMAs in f16", "block barriers")
    return [tuple((long - short)[f"{kind} of warp {warp}"] for kind in kinds) for warp in range(4)]


@emulator_only
@pytest.mark.parametrize(
    ("device", "dim", "queries"), [(gpus.SMALL, 128, 5), (gpus.SINGLE, 64, 8), (gpus.SMALL, 256, 6)]
)
def test_the_four_warps_share_a_task_of_17_to_32_rows_equally(device, dim, queries):
    mmas = 2 * 32 * 1024 * dim // (16 * 8 * 16)  # for the scores and the values of 32 rows
    assert [work[0] for work in work_of_each_warp(queries, device, dim)] == [mmas // 4] * 4


@emulator_only
@pytest.mark.parametrize(("dim", "keys"), [(64, 64), (128, 64), (256, 32)])
def test_prefill_on_a_geforce_sums_values_in_f16_and_takes_as_many_keys_a_step_as_ggml_cuda(dim, keys):
    mmas = 16 * 1024 * dim // (16 * 8 * 16)
    assert work_of_each_warp(16, gpus.SMALL, dim) == [(mmas, mmas, 2 * 1024 // keys)] * 4


@both_kernels
def test_more_states_than_a_warp_has_lanes_are_merged(kernel):
    batch = Batch.random([(9000, 1)], heads=2, kv_heads=1)
    assert_close(batch.paged(kernel=kernel, device=gpus.LARGE), batch.expected(), kernel)


@both_kernels
def test_the_heads_of_a_quantised_pool_may_be_a_slice(kernel):
    stored, read_back = Batch.random([(150, 1), (70, 20)], heads=4, kv_heads=4, dim=128).stored_as("q8_0", "q4_0")
    stored.k, stored.v = (GpuArray.of(pool)[:, :, 1:3] for pool in (stored.k, stored.v))
    read_back.k, read_back.v = read_back.k[:, :, 1:3], read_back.v[:, :, 1:3]
    assert_close(stored.paged(kernel=kernel, kv_type=("q8_0", "q4_0")), read_back.expected(), kernel)


def test_the_plain_kernel_reads_iq4_nl_and_f8_as_the_reference_does():
    batch = Batch.random([(17, 7), (131, 1)])
    draw = np.random.default_rng(0)
    groups = draw.integers(256, size=(*batch.k.shape[:3], 2, 18), dtype=np.uint8)
    groups[..., 1] = 0x20  # scales near 0.01
    batch.k = groups.reshape(*batch.k.shape[:3], 36)
    batch.v = draw.choice(np.delete(np.arange(256, dtype=np.uint8), [127, 255]), batch.v.shape)
    batch.v = batch.v.view(ml_dtypes.float8_e4m3fn)
    types = ("iq4_nl", None)
    assert_close(batch.paged(kernel=gpus.PLAIN, kv_type=types), batch.paged(kernel="reference", kv_type=types))


def test_the_largest_heads_fit_the_oldest_gpu():
    batch = Batch.random([(40, 2)], heads=2, kv_heads=1, dim=4096)
    assert_close(batch.paged(kernel=gpus.PLAIN, device=gpus.OLD or 0), batch.expected())


def test_the_tensor_core_kernel_is_the_default_and_the_environment_can_choose_the_other(monkeypatch):
    batch = Batch.random([(100, 3)])
    tensor, plain = (batch.paged(kernel=kernel) for kernel in gpus.KERNELS)
    assert (tensor != plain).any()
    np.testing.assert_array_equal(ggml_paged.attention(*on_gpu(batch)).get(), tensor)
    monkeypatch.setenv("GGML_PAGED_KERNEL", "portable")
    np.testing.assert_array_equal(ggml_paged.attention(*on_gpu(batch)).get(), tensor)
    monkeypatch.setenv("GGML_PAGED_KERNEL", gpus.PLAIN)
    np.testing.assert_array_equal(ggml_paged.attention(*on_gpu(batch)).get(), plain)
    assert_close(batch.paged(), batch.expected())


def log_of_falling_back(arguments, env=None):
    """Runs in a new process, because each reason is logged once. Only the plain kernel is accurate enough to pass."""
    code = f"""
import gpus, ggml_paged, numpy as np, test_cuda_attention as t
def check(dim=64, dtype=np.float16, device=gpus.SMALL, skip=0):
    batch = t.Batch.random([(100, 3)], dim=dim)
    batch.k = batch.k.astype(dtype)
    arguments = t.on_gpu(batch, device)
    arguments[2], batch.v = arguments[2][..., skip : skip + 8], batch.v[..., skip : skip + 8]
    for _ in range(2):
        t.assert_close(ggml_paged.attention(*arguments).get(), batch.expected())
check({arguments})
"""
    return python(code, gpus.IMPORTS_CUDA_TESTS | (env or {})).stderr


@pytest.mark.parametrize(
    ("arguments", "reason"),
    [
        ("dim=20", "in steps of 8"),
        ("dtype=np.float32", "it reads only f16, bf16, q8_0 and q4_0"),
        ("skip=1", "aligned to 16 bytes"),
        pytest.param("device=gpus.OLD", "sm_80 or later", marks=emulator_only),
    ],
)
def test_what_the_tensor_cores_cannot_take_goes_to_the_plain_kernel_with_one_log_line(arguments, reason):
    (line,) = log_of_falling_back(arguments).splitlines()
    assert "run on the plain CUDA kernel" in line
    assert reason in line


@emulator_only
def test_a_tensor_core_kernel_that_fails_its_self_check_warns_and_falls_back_to_the_plain_kernel():
    assert "where the CPU gave" in log_of_falling_back("", {"EMULATOR_WRONG_LAYOUT": "1"})


def test_the_small_arguments_may_lie_on_the_gpu_and_q_may_be_half_precision():
    batch = Batch.random([(40, 2), (9, 1)])
    batch.q = batch.q.astype(np.float16)
    sinks = np.arange(4.0)
    arguments = [GpuArray.of(np.asarray(array)) for array in dataclasses.astuple(batch)]
    result = ggml_paged.attention(*arguments, sinks=GpuArray.of(sinks))
    assert_close(result.get(), batch.expected(sinks=sinks), gpus.TENSOR)


@pytest.mark.skipif(not gpus.REAL, reason="needs a GPU")
@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_torchs_and_cupys_arrays_come_back_as_their_own_kind_on_any_stream(library):
    xp = pytest.importorskip(library)
    stream = xp.cuda.stream(xp.cuda.Stream()) if library == "torch" else xp.cuda.Stream(non_blocking=True)
    batch = Batch.random([(300, 1), (90, 30)])
    with stream:
        arrays = [np.asarray(array) for array in dataclasses.astuple(batch)]
        arrays = [xp.asarray(array, device="cuda") if library == "torch" else xp.asarray(array) for array in arrays]
        result = ggml_paged.attention(arrays[0] * 1, *arrays[1:])
        assert type(result) is type(arrays[0])
        assert_close(np.array(result.tolist()), batch.expected(), gpus.TENSOR)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda: {"q": np.zeros((2, 4, 64))}, "q is on the host, k on CUDA device 0"),
        (lambda: {"v": np.zeros((5, 16, 2, 64), np.float16)}, "and v on the host"),
        (lambda: {"kernel": "portable"}, "a GPU can run only cuda-tensor, cuda-plain"),
        (lambda: {"block_tables": [[0, 5]]}, "outside the pool of 5 blocks"),
        (lambda: {"v": GpuArray.empty((5, 16, 2, 64), np.float64)}, "v is float64"),
        (lambda: {"v": GpuArray.empty((5, 16, 2, 128), np.float16)[..., ::2]}, "never copied"),
        (lambda: {"v": GpuArray.empty((5, 16, 2, 144), np.uint8), "kv_type": (None, "q4_K")}, "on a GPU it must be"),
        (
            lambda: {"v": GpuArray.empty((5, 16, 2, 69), np.uint8)[..., 1:], "kv_type": (None, "q8_0")},
            "multiples of 2",
        ),
        (lambda: {"v": GpuArray.empty((5, 16, 2, 20), np.float16), "kernel": gpus.TENSOR}, "cannot take these heads"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_bad_input_is_refused_with_its_cause(change, cause):
    batch = Batch.random([(20, 2)])
    arguments = dict(zip(("q", "k", "v", "block_tables", "kv_lens", "q_lens"), on_gpu(batch), strict=True))
    with pytest.raises(ggml_paged.Error, match=cause):
        ggml_paged.attention(**arguments | change())
    assert_close(ggml_paged.attention(**arguments).get(), batch.expected(), gpus.TENSOR)


def test_with_no_gpu_the_error_says_why():
    code = """
from ggml_paged._bindings.native import Handle, Struct
Handle("plan", Struct("plan_params", queries=1, slots=1, heads=1, kv_heads=1, k_dim=8, v_dim=8, cuda_device=0).pointer)
"""
    done = python(code, env={"CUDA_VISIBLE_DEVICES": ""}, check=False)
    last = done.stderr.splitlines()[-1]
    assert "UnsupportedError" in last
    assert "build it with -DGGML_CUDA=ON" in last or "could not find a GPU" in last
