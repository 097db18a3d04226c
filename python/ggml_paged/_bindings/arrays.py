"""Arrays on the host or on a card, seen alike. Those on a card are read through DLPack, which copies nothing."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import InvalidArgumentError

# DLPack's numbers for a card's own memory and for managed memory, and for the kinds of element.
_CUDA_KINDS = (2, 13)
_DTYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 10: "float8_e4m3fn"}

# The op runs on CUDA's default stream. Given this, an array's library makes that stream wait for its own.
_DEFAULT_STREAM = 1


class _DLTensor(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_size_t),
        ("device_kind", ctypes.c_int32),
        ("device", ctypes.c_int32),
        ("dimensions", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


_open_capsule = ctypes.PYFUNCTYPE(ctypes.POINTER(_DLTensor), ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


@dataclass(frozen=True)
class Strided:
    owner: object  # keeps the memory alive
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    itemsize: int
    native: bool  # aligned, and in this machine's byte order
    device: int | None  # CUDA's number; None: the host

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"CUDA device {self.device}"


def _card_of(array: Any) -> int | None:
    kind, device = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, 0)
    return int(device) if kind in _CUDA_KINDS else None


def _is_torch(array: Any) -> bool:
    return hasattr(array, "new_empty")


def strided(given: Any, name: str) -> Strided:
    device = _card_of(given)
    if device is None:
        array = np.asarray(given)
        native = array.flags.aligned and array.dtype.isnative
        return Strided(
            array, array.ctypes.data, array.shape, array.strides, array.dtype.name, array.itemsize, native, None
        )
    try:
        capsule = given.__dlpack__(stream=_DEFAULT_STREAM)
    except (BufferError, RuntimeError, TypeError) as error:
        raise InvalidArgumentError(f"{name} cannot be shared: {error}") from None
    tensor = _open_capsule(capsule, b"dltensor").contents
    shape = tuple(tensor.shape[: tensor.dimensions])
    steps = tensor.strides[: len(shape)] if tensor.strides else [math.prod(shape[i + 1 :]) for i in range(len(shape))]
    itemsize = tensor.bits // 8
    dtype = _DTYPE_NAMES.get(tensor.code, f"of DLPack's kind {tensor.code}").format(tensor.bits)
    strides = tuple(step * itemsize for step in steps)
    return Strided(capsule, tensor.data + tensor.byte_offset, shape, strides, dtype, itemsize, True, device)


def on_host(array: Any) -> Any:
    """For the small arguments, which the plan reads."""
    if _card_of(array) is None:
        return array
    if _is_torch(array):
        return (array.detach().float() if array.is_floating_point() else array).cpu().numpy()
    return _from_cupy(array).get()


def as_float32(array: Any) -> Any:
    """Contiguous, where it is. A copy only if it must be."""
    if _card_of(array) is None:
        return np.ascontiguousarray(array, dtype=np.float32)
    if _is_torch(array):
        return array.detach().float().contiguous()
    return _from_cupy(array).astype(np.float32, order="C", copy=False)


def empty_like(array: Any, shape: tuple[int, ...]) -> Any:
    result = array.new_empty(shape) if _is_torch(array) else np.empty_like(array, order="C", shape=shape)
    if _card_of(result) != _card_of(array):
        raise InvalidArgumentError(f"the arrays are on CUDA device {_card_of(array)}: make it the current one")
    return result


def _from_cupy(array: Any) -> Any:
    if not (hasattr(array, "get") and hasattr(array, "__array_function__")):
        raise InvalidArgumentError(f"an array on a card must be torch's or CuPy's, not a {type(array).__name__}")
    return array
