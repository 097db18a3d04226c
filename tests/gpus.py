"""The GPUs that the CUDA tests run on, and arrays in their memory.

The GPUs are emulated (see cuda/emulator/), unless TEST_ON_GPU=1 asks for a real one, which needs a build with CUDA.
"""

import collections
import contextlib
import ctypes
import os
import re
import tempfile
import weakref
from pathlib import Path

import numpy as np
import pytest

import ggml_paged
from ggml_paged._bindings import arrays as _arrays
from ggml_paged._bindings import native as _native
from ggml_paged._server import local_server
from support import BUILD, ROOT, run, with_the_whole_log

REAL = os.environ.get("TEST_ON_GPU") == "1"
EMULATOR = Path(os.environ.get("EMULATOR_LIBRARY", BUILD / "bin" / "libemulator.so"))
KERNELS = TENSOR, PLAIN = ("cuda-tensor", "cuda-plain")

# These index the list in cuda/emulator/driver.h: GPUs of 3 SMs, of 1 and of 132, and an sm_75.
SMALL, SINGLE, LARGE, OLD = (0, 0, 0, None) if REAL else range(4)

# In this environment, a subprocess can import the modules of both tests/ and tests/cuda/.
IMPORTS_CUDA_TESTS = {"PYTHONPATH": os.pathsep.join([str(ROOT / "tests"), str(ROOT / "tests" / "cuda")])}

# The records of the emulator's trials stay out of the user's own cache.
_TRIALS = tempfile.TemporaryDirectory(prefix="ggml-paged-trials-")

emulator_only = pytest.mark.skipif(REAL, reason="needs the emulator")

if not REAL:
    ctypes.CDLL(str(EMULATOR))
_memory = ctypes.CDLL(str(BUILD / "bin" / "libgpu-memory.so"))
_memory.gpu_allocate.argtypes = (ctypes.c_int32, ctypes.c_size_t, ctypes.POINTER(ctypes.c_size_t))
_memory.gpu_copy.argtypes = (ctypes.c_int32, ctypes.c_size_t, ctypes.c_size_t, ctypes.c_size_t)
_memory.gpu_free.argtypes = (ctypes.c_size_t,)


def _check(status):
    assert status == 0, _native.text_of(_native.lib.ggml_paged_last_error())


class GpuArray:
    """Imitates as much of a CuPy array as `attention` uses. numpy keeps the layout, but never reads the memory."""

    def __init__(self, layout, device):
        self._layout, self.device = layout, device
        self.shape, self.dtype, self.address = layout.shape, layout.dtype, layout.ctypes.data

    @classmethod
    def empty(cls, shape, dtype, device=SMALL):
        size = int(np.prod(shape)) * np.dtype(dtype).itemsize
        address = ctypes.c_size_t()
        _check(_memory.gpu_allocate(device, max(size, 1), address))
        memory = (ctypes.c_char * size).from_address(address.value)
        weakref.finalize(memory, _memory.gpu_free, address.value)
        return cls(np.ndarray(shape, dtype, memory), device)

    @classmethod
    def of(cls, values, device=SMALL):
        array = cls.empty(values.shape, values.dtype, device)
        array.set(values)
        return array

    def set(self, values):
        values = np.ascontiguousarray(values, self.dtype)
        assert self._layout.flags.c_contiguous
        assert values.shape == self.shape
        _check(_memory.gpu_copy(self.device, self.address, values.ctypes.data, values.nbytes))

    def get(self):
        assert self._layout.flags.c_contiguous
        values = np.empty(self.shape, self.dtype)
        _check(_memory.gpu_copy(self.device, values.ctypes.data, self.address, values.nbytes))
        return values

    def astype(self, dtype, order, copy):
        return self if self.dtype == dtype and not copy else self.of(self.get().astype(dtype, order), self.device)

    def reshape(self, *shape):
        return GpuArray(self._layout.reshape(*shape), self.device)

    def __getitem__(self, index):
        return GpuArray(self._layout[index], self.device)

    def __array_function__(self, function, types, arguments, options):
        assert function is np.empty_like
        return self.empty(options["shape"], self.dtype, self.device)

    def __dlpack_device__(self):
        return (2, self.device)

    def __dlpack__(self, stream):
        code = {"bfloat16": 4, "float8_e4m3fn": 10}.get(self.dtype.name)  # numpy exports only its own types.
        capsule = (self._layout.view(f"u{self.dtype.itemsize}") if code else self._layout).__dlpack__()
        tensor = _arrays._open_capsule(capsule, b"dltensor").contents
        tensor.device_kind, tensor.device, tensor.code = 2, self.device, code or tensor.code
        return capsule


def attention(q, k, v, *batch, kernel=None, device=SMALL, **options):
    """Calls ggml_paged.attention on numpy arrays. For a CUDA kernel, it copies them to the GPU and the result back."""
    if kernel not in KERNELS:
        return ggml_paged.attention(q, k, v, *batch, kernel=kernel, **options)
    q, k, v = (array if isinstance(array, GpuArray) else GpuArray.of(array, device) for array in (q, k, v))
    return ggml_paged.attention(q, k, v, *batch, kernel=kernel, **options).get()


def on_emulator(devices="0", **variables):
    """Returns an environment in which llama.cpp finds the emulated GPUs `devices`. See cuda/emulator/backend.cpp."""
    return {"LD_PRELOAD": str(EMULATOR), "EMULATOR_GPUS": devices, "GGML_PAGED_CACHE": _TRIALS.name, **variables}


def events_in(log):
    """Returns the totals that the emulator prints at exit under EMULATOR_REPORT, by event. A missing one counts 0."""
    return collections.Counter({name: int(n) for name, n in re.findall(r"^emulator: (.+): (\d+)$", log, re.MULTILINE)})


def compute_buffers_in(log):
    """Returns the MiB that llama.cpp last reserved for computing, by device."""
    found = re.findall(r"(\w+) compute buffer size = +([\d.]+) MiB", log)
    assert found, log[-2000:]
    return {name: float(mib) for name, mib in found}


def launches_in(log, threads):
    """Returns how many launches had each (thread blocks, bytes of shared memory), of those with this many threads."""
    shapes = {
        re.fullmatch(rf"launches of (\d+) x {threads} threads with (\d+) bytes", name): n
        for name, n in events_in(log).items()
    }
    return {(int(shape[1]), int(shape[2])): n for shape, n in shapes.items() if shape}


@contextlib.contextmanager
def emulated_server(*flags, devices="0", **variables):
    """Runs llama-server on emulated GPUs. Afterwards, the server's `final_log` has the emulator's report."""
    with local_server("-t", 1, *flags, variables=on_emulator(devices, EMULATOR_REPORT="1", **variables)) as server:
        server.timeout_seconds = 600
        try:
            yield server
        except OSError as error:
            raise AssertionError(f"the server ended with {server.process.poll()}:\n{server.log()[-2000:]}") from error
        server.process.terminate()
        assert server.process.wait(60) == 0, server.log()[-2000:]
        server.final_log = server.log()


def batched_bench(model, *flags, sequences=1, prompt=100, devices=SMALL, check=True, **variables):
    """Returns the log of a prefill of `prompt` tokens for each sequence, and 3 decode steps."""
    sizes = ["-c", 512, "-npp", prompt, "-ntg", 3, "-npl", sequences, "-t", 1]
    env = with_the_whole_log(on_emulator(str(devices), EMULATOR_REPORT="1", **variables))
    return run(BUILD / "bin" / "llama-batched-bench", "-m", model, *sizes, *flags, env=env, check=check).stderr
