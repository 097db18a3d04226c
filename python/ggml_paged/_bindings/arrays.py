"""Finds the address and layout of numpy's arrays, and through DLPack those of torch's and CuPy's."""

import ctypes
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._errors import InvalidArgumentError

# These are DLPack's codes for CUDA device memory and managed memory, and for the element types.
_CUDA_KINDS = (2, 13)
_DTYPE_NAMES = {0: "int{}", 1: "uint{}", 2: "float{}", 4: "bfloat{}", 10: "float8_e4m3fn"}

# The op runs on CUDA's default stream. When torch or CuPy is given this number for it in __dlpack__, they make that
# stream wait for their own pending work.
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
    """The address and layout of an array."""

    owner: object  # This reference keeps the memory alive.
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # in bytes
    dtype: str
    itemsize: int
    native: bool  # The data is aligned, and in this machine's byte order.
    device: int | None  # This is the CUDA device's number, or None on the host.

    @property
    def place(self) -> str:
        return "the host" if self.device is None else f"CUDA device {self.device}"


def _device_of(array: Any) -> int | None:
    kind, device = array.__dlpack_device__() if hasattr(array, "__dlpack_device__") else (None, 0)
    return int(device) if kind in _CUDA_KINDS else None


def _is_torch(array: Any) -> bool:
    return hasattr(array, "new_empty")


def strided(given: Any, name: str) -> Strided:
    device = _device_of(given)
    if device is None and not _is_torch(given):
        array = np.asarray(given)
        native = array.flags.aligned and array.dtype.isnative
        return Strided(
            array, array.ctypes.data, array.shape, array.strides, array.dtype.name, array.itemsize, native, None
        )
    try:
        shared = given.detach() if _is_torch(given) else given
        capsule = shared.__dlpack__(stream=None if device is None else _DEFAULT_STREAM)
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
    """Returns an array that numpy can read, as planning needs. An array on a GPU is copied to the host."""
    if _is_torch(array):
        return (array.detach().float() if array.is_floating_point() else array).cpu().numpy()
    return array if _device_of(array) is None else _from_cupy(array).get()


def as_float32(array: Any) -> Any:
    """Returns the array as contiguous float32 on the same device, and copies it only if that is needed."""
    if _device_of(array) is None:
        return np.ascontiguousarray(on_host(array), dtype=np.float32)
    if _is_torch(array):
        return array.detach().float().contiguous()
    return _from_cupy(array).astype(np.float32, order="C", copy=False)


def empty_like(array: Any, shape: tuple[int, ...]) -> Any:
    result = array.new_empty(shape) if _is_torch(array) else np.empty_like(array, order="C", shape=shape)
    if _device_of(result) != _device_of(array):
        raise InvalidArgumentError(f"the arrays are on CUDA device {_device_of(array)}: make it the current one")
    return result


def _from_cupy(array: Any) -> Any:
    if not (hasattr(array, "get") and hasattr(array, "__array_function__")):
        raise InvalidArgumentError(f"an array on a GPU must be torch's or CuPy's, not a {type(array).__name__}")
    return array
