"""The paged attention op on numpy's and torch's arrays, and on CuPy's on a GPU."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from itertools import count, takewhile
from types import TracebackType
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from .._errors import InvalidArgumentError
from .arrays import Strided, as_float32, empty_like, on_host, strided
from .native import Handle, Struct, call, ffi, int32_array, lib, pointer_to, text_of

_TYPE_OF_DTYPE = {"float16": "f16", "float32": "f32", "bfloat16": "bf16", "float8_e4m3fn": "f8_e4m3"}


def kernels() -> list[str]:
    """Returns the names of the CPU attention kernels that can run here, fastest first and "reference" last."""
    return [text_of(name) for name in takewhile(bool, map(lib.ggml_paged_kernel_name, count()))]


@dataclass(frozen=True)
class _Pool:
    """K or V, as the op reads it."""

    array: Strided
    type: str
    dim: int

    def fields(self, name: str) -> dict[str, object]:
        _, block_size, heads, width = self.array.shape
        # An axis of length one may have any stride.
        return {
            name: ffi.cast("void *", self.array.address),
            f"{name}_type": self.type,
            f"{name}_head_stride": self.array.strides[2] if heads > 1 else width * self.array.itemsize,
            f"{name}_slot_stride": max(0, self.array.strides[1 if block_size > 1 else 0]),
        }


def _quantised_dim(name: str, kv_type: str, row_bytes: int) -> int:
    import gguf

    if kv_type.upper() not in gguf.GGMLQuantizationType.__members__:
        raise InvalidArgumentError(f"kv_type is {kv_type!r}, which is no ggml type: try f16, bf16, q8_0 or q4_0")
    values, size = gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kv_type.upper()]]
    if row_bytes % size:
        raise InvalidArgumentError(f"a head of {name} has {row_bytes} bytes, but {kv_type} comes in groups of {size}")
    return row_bytes // size * values


def _pool(name: str, given: Any, kv_type: str | None) -> _Pool:
    array = strided(given, name)
    if len(array.shape) != 4 or 0 in array.shape:
        raise InvalidArgumentError(f"{name} must be [blocks, block_size, kv_heads, dim], none 0, not {array.shape}")
    blocks, block_size, _, width = array.shape
    strides = [stride for stride, length in zip(array.strides, array.shape, strict=True) if length > 1]
    if (
        (width > 1 and array.strides[3] != array.itemsize)
        or (blocks > 1 and block_size > 1 and array.strides[0] != block_size * array.strides[1])
        or min(strides, default=1) <= 0
        or not array.native
    ):
        raise InvalidArgumentError(
            f"{name} is never copied, so it needs contiguous heads and evenly spaced tokens, "
            f"but its strides are {array.strides}: pass a contiguous copy"
        )
    if array.dtype == "uint8" and kv_type is not None:
        return _Pool(array, kv_type, _quantised_dim(name, kv_type, width))
    own_type = _TYPE_OF_DTYPE.get(array.dtype)
    if own_type is None or kv_type not in (None, own_type):
        raise InvalidArgumentError(
            f"{name} is {array.dtype} with kv_type={kv_type!r}: pass float16 or float32, or uint8 and its kv_type"
        )
    return _Pool(array, own_type, width)


def _per_head(name: str, values: ArrayLike | None, heads: int) -> NDArray[np.float32] | None:
    if values is None:
        return None
    array = np.ascontiguousarray(on_host(values), dtype=np.float32)
    if array.shape != (heads,):
        raise InvalidArgumentError(f"{name} must have one value for each of the {heads} heads, not {array.shape}")
    return array


class _Operands:
    """One layer's q, k and v, checked against each other."""

    def __init__(self, q: Any, k: Any, v: Any, kv_type: str | Sequence[str] | None) -> None:
        k_type, v_type = (kv_type, kv_type) if kv_type is None or isinstance(kv_type, str) else kv_type
        self.k, self.v = _pool("k", k, k_type), _pool("v", v, v_type)
        self.q_array = as_float32(q)
        self.q = strided(self.q_array, "q")
        keys, values = self.k.array, self.v.array
        if not self.q.device == keys.device == values.device:
            raise InvalidArgumentError(
                f"q is on {self.q.place}, k on {keys.place} and v on {values.place}: move them to one device"
            )
        if len(self.q.shape) != 3 or self.q.shape[2] != self.k.dim:
            raise InvalidArgumentError(f"q must be [queries, heads, {self.k.dim}] to match k, not {self.q.shape}")
        if keys.shape[:3] != values.shape[:3]:
            raise InvalidArgumentError(f"k is {keys.shape} and v is {values.shape}, but only their dims may differ")

    def describe(self) -> str:
        """Returns the shapes and the device, which must be the same for every layer that uses one plan."""
        return f"q {self.q.shape} and a pool of {self.k.array.shape[:3]} with v_dim {self.v.dim} on {self.q.place}"


def _plan(
    operands: _Operands, block_tables: ArrayLike, kv_lens: ArrayLike, q_lens: ArrayLike | None, **options: Any
) -> Handle | None:
    """Returns the C plan, or None for a batch with no queries. `options` are fields of ggml_paged_plan_params."""
    rows, heads, _ = operands.q.shape
    blocks, block_size, kv_heads, _ = operands.k.array.shape
    tables = int32_array(on_host(block_tables), "block_tables", 2)
    kv_counts = int32_array(on_host(kv_lens), "kv_lens")
    q_counts = np.ones_like(kv_counts) if q_lens is None else int32_array(on_host(q_lens), "q_lens")
    if not len(tables) == len(kv_counts) == len(q_counts):
        raise InvalidArgumentError(
            f"block_tables has {len(tables)} sequences, kv_lens {len(kv_counts)} and q_lens {len(q_counts)}"
        )
    if q_counts.sum() != rows:
        raise InvalidArgumentError(f"q has {rows} queries but the sequences have {q_counts.sum()}: check q_lens")
    for name in ("window", "chunk"):
        if (limit := options[name]) is not None and limit < 1:
            raise InvalidArgumentError(f"{name} is {limit} but must be at least 1, or None for no limit")
    if rows == 0:
        return None
    shape = Struct(
        "plan_params",
        queries=rows,
        slots=blocks * block_size,
        heads=heads,
        kv_heads=kv_heads,
        k_dim=operands.k.dim,
        v_dim=operands.v.dim,
        cuda_device=operands.q.device,
        **options,
    )
    plan = Handle("plan", shape.pointer)
    batch = (pointer_to(tables), tables.shape[1], block_size, pointer_to(kv_counts), pointer_to(q_counts))
    try:
        plan._call("set_tables", len(tables), *batch)
    except BaseException:
        plan.close()
        raise
    return plan


def _compute(
    plan: Handle | None,
    operands: _Operands,
    scale: float | None,
    softcap: float | None,
    alibi_slopes: ArrayLike | None,
    sinks: ArrayLike | None,
) -> Any:
    rows, heads, _ = operands.q.shape
    result = empty_like(operands.q_array, (rows, heads, operands.v.dim))
    if plan is None:
        return result
    output = strided(result, "the result")
    arrays = Struct(
        "arrays",
        q=ffi.cast("float *", operands.q.address),
        **operands.k.fields("k"),
        **operands.v.fields("v"),
        alibi_slopes=_per_head("alibi_slopes", alibi_slopes, heads),
        sinks=_per_head("sinks", sinks, heads),
        scale=scale,
        softcap=softcap,
    )
    with plan._locked() as pointer:
        call("attention_compute", pointer, arrays.pointer, ffi.cast("float *", output.address))
        if operands.q.device is not None:
            call("cuda_wait", operands.q.device, ffi.NULL)
    return result


class AttentionPlan:
    """Plans a batch once, to run the op for each layer of a model. It is a context manager.

    The arguments are those of `attention`. Of q, k and v only the shapes count, so those of any layer will do.
    """

    def __init__(
        self,
        q: Any,
        k: Any,
        v: Any,
        block_tables: ArrayLike,
        kv_lens: ArrayLike,
        q_lens: ArrayLike | None = None,
        *,
        kv_type: str | Sequence[str] | None = None,
        causal: bool = True,
        window: int | None = None,
        chunk: int | None = None,
        threads: int | None = None,
        kernel: str | None = None,
        exact: bool = False,
    ) -> None:
        operands = _Operands(q, k, v, kv_type)
        self._kv_type, self._planned_for = kv_type, operands.describe()
        self._plan = _plan(
            operands,
            block_tables,
            kv_lens,
            q_lens,
            causal=bool(causal),
            window=window,
            chunk=chunk,
            threads=threads,
            kernel=kernel,
            exact=bool(exact),
        )

    def run(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: ArrayLike | None = None,
        sinks: ArrayLike | None = None,
    ) -> Any:
        """Returns what `attention` would for one layer, whose arrays must have the shapes that were planned for."""
        operands = _Operands(q, k, v, self._kv_type)
        if operands.describe() != self._planned_for:
            raise InvalidArgumentError(f"the plan is for {self._planned_for}, not for {operands.describe()}")
        return _compute(self._plan, operands, scale, softcap, alibi_slopes, sinks)

    def close(self) -> None:
        """Frees the plan now, without waiting for garbage collection."""
        if self._plan is not None:
            self._plan.close()

    def __enter__(self) -> "AttentionPlan":
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()


def attention(
    q: Any,
    k: Any,
    v: Any,
    block_tables: ArrayLike,
    kv_lens: ArrayLike,
    q_lens: ArrayLike | None = None,
    *,
    kv_type: str | Sequence[str] | None = None,
    scale: float | None = None,
    causal: bool = True,
    window: int | None = None,
    chunk: int | None = None,
    softcap: float | None = None,
    alibi_slopes: ArrayLike | None = None,
    sinks: ArrayLike | None = None,
    threads: int | None = None,
    kernel: str | None = None,
    exact: bool = False,
) -> Any:
    """Computes paged attention for a ragged batch, whose KV lies in blocks. Returns f32 [queries, heads, v_dim].

    q: [queries, heads, dim], with the sequences end to end. A sequence's queries are its last tokens.
    k, v: [blocks, block_size, kv_heads, dim]. They are never copied. They are float16, float32, bfloat16 or
        float8_e4m3fn, or else the uint8 arrays of `gguf.quants.quantize`.
    block_tables: [sequences, max_blocks], the blocks of each sequence in order. Entries past `kv_lens` are ignored.
    kv_lens: [sequences], each sequence's tokens, its queries included. The queries of an empty sequence give zeros.
    q_lens: [sequences], each sequence's queries. By default each has one, as in decode.
    kv_type: the ggml type of uint8 arrays, such as "q8_0". A pair gives the types of k and v.
    scale: multiplies the scores. The default is 1 / sqrt(dim).
    causal: a query attends to no token after itself.
    window: a sliding window, in which a query attends to itself and the `window - 1` tokens before it.
    chunk: the tokens are divided into chunks of this many, and a query attends only within its own chunk.
    softcap: a score s becomes softcap * tanh(s / softcap).
    alibi_slopes, sinks: [heads], the ALiBi slopes and the attention sinks.
    threads: how many CPU threads compute the result.
    kernel: one of `kernels()`, or on a GPU "cuda-tensor" or "cuda-plain". The default is the fastest.
    exact: makes a query's result the same bits in any batch and for any number of threads. Only the CPU has this mode.

    q, k and v may all be torch's or CuPy's arrays on one GPU. The result is then the same kind of array as q, and is
    complete when the call returns. For torch's CPU tensors it is a numpy array, which `torch.from_numpy` shares.
    """
    operands = _Operands(q, k, v, kv_type)
    plan = _plan(
        operands,
        block_tables,
        kv_lens,
        q_lens,
        causal=bool(causal),
        window=window,
        chunk=chunk,
        threads=threads,
        kernel=kernel,
        exact=bool(exact),
    )
    with plan or nullcontext():
        return _compute(plan, operands, scale, softcap, alibi_slopes, sinks)
