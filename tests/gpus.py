"""The cards that the CUDA tests run on, and arrays in their memory.

They are the twin's (see twin/), unless TEST_ON_CARD=1 asks for the machine's own, which needs a build with CUDA.
"""

import ctypes
import os
import weakref
from pathlib import Path

import numpy as np
import pytest

import ggml_paged
from ggml_paged._bindings import arrays as _arrays
from ggml_paged._bindings import native as _native
from support import BUILD

REAL = os.environ.get("TEST_ON_CARD") == "1"
TWIN = Path(os.environ.get("EMULATOR_LIBRARY", BUILD / "bin" / "libemulator.so"))
KERNELS = TENSOR, PLAIN = ("cuda-tensor", "cuda-plain")

# twin/driver.h: 3 multiprocessors; 1; 132; and one of sm_75.
SMALL, SINGLE, LARGE, OLD = (0, 0, 0, None) if REAL else range(4)

emulator_only = pytest.mark.skipif(REAL, reason="it is about the twin")

if not REAL:
    ctypes.CDLL(str(TWIN))
_memory = ctypes.CDLL(str(BUILD / "bin" / "libgpu-memory.so"))
_memory.card_allocate.argtypes = (ctypes.c_int32, ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t))
_memory.card_copy.argtypes = (ctypes.c_int32, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
_memory.card_free.argtypes = (ctypes.c_size_t,)


def _check(status):
    assert status == 0, _native.text_of(_native.lib.ggml_paged_last_error())


class GpuArray:
    """As much of a CuPy array as `attention` uses. numpy keeps the shape and strides, but never reads the memory."""

    def __init__(self, layout, card):
        self._layout, self.card = layout, card
        self.shape, self.dtype, self.address = layout.shape, layout.dtype, layout.ctypes.data

    @classmethod
    def empty(cls, shape, dtype, card=SMALL):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = ctypes.c_size_t()
        _check(_memory.card_allocate(card, max(size, 1), address))
        memory = (ctypes.c_char * size).from_address(address.value)
        weakref.finalize(memory, _memory.card_free, address.value)
        return cls(np.ndarray(shape, dtype, memory), card)

    @classmethod
    def of(cls, values, card=SMALL):
        array = cls.empty(values.shape, values.dtype, card)
        array.set(values)
        return array

    def set(self, values):
        values = np.ascontiguousarray(values, self.dtype)
        assert self._layout.flags.c_contiguous
        assert values.shape == self.shape
        _check(_memory.card_copy(self.card, self.address, values.ctypes.data, values.nbytes))

    def get(self):
        assert self._layout.flags.c_contiguous
        values = np.empty(self.shape, self.dtype)
        _check(_memory.card_copy(self.card, values.ctypes.data, self.address, values.nbytes))
        return values

    def astype(self, dtype, order, copy):
        return self if self.dtype == dtype and not copy else self.of(self.get().astype(dtype, order), self.card)

    def reshape(self, *shape):
        return GpuArray(self._layout.reshape(*shape), self.card)

    def __getitem__(self, index):
        return GpuArray(self._layout[index], self.card)

    def __array_function__(self, function, types, arguments, options):
        assert function is np.empty_like
        return self.empty(options["shape"], self.dtype, self.card)

    def __dlpack_device__(self):
        return (2, self.card)

    def __dlpack__(self, stream):
        code = {"bfloat16": 4, "float8_e4m3fn": 10}.get(self.dtype.name)  # numpy exports only its own types
        capsule = (self._layout.view(f"u{self.dtype.itemsize}") if code else self._layout).__dlpack__()
        tensor = _arrays._open_capsule(capsule, b"dltensor").contents
        tensor.device_kind, tensor.device, tensor.code = 2, self.card, code or tensor.code
        return capsule


def attention(q, k, v, *batch, kernel=None, card=SMALL, **options):
    """ggml_paged.attention from and to numpy, by way of a card if the kernel is one of its."""
    if kernel not in KERNELS:
        return ggml_paged.attention(q, k, v, *batch, kernel=kernel, **options)
    q, k, v = (array if isinstance(array, GpuArray) else GpuArray.of(array, card) for array in (q, k, v))
    return ggml_paged.attention(q, k, v, *batch, kernel=kernel, **options).get()


def on_emulator(cards="0", **variables):
    """An environment in which llama.cpp finds those of the twin's cards. See twin/backend.cpp."""
    return {"LD_PRELOAD": str(TWIN), "EMULATOR_GPUS": cards, **variables}
