"""Loads the C API through cffi, which reads its declarations from the installed headers."""

import ctypes
import dataclasses
import os
import re
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from types import TracebackType
from typing import Any, TypeVar

import cffi
import numpy as np
from numpy.typing import ArrayLike, NDArray

from .. import _errors
from .._errors import Error, InvalidArgumentError
from .._paths import native_path
from . import fork

T = TypeVar("T")
H = TypeVar("H", bound="Handle")


def _declarations(header: str) -> str:
    text = (native_path("include") / "ggml_paged" / f"{header}.h").read_text(encoding="utf-8")
    text = re.sub(r"#ifdef __cplusplus.*?#endif", "", text, flags=re.DOTALL)
    return re.sub(r"^#.*|GGML_PAGED_API", "", text, flags=re.MULTILINE)


def _has_another_ggml() -> bool:
    try:
        ctypes.CDLL("libggml-base.so.paged", os.RTLD_NOLOAD)  # If this works, the preloaded ggml is ours.
    except OSError:
        return hasattr(ctypes.CDLL(None), "ggml_init")
    return False


def _load(path: Path) -> Any:
    """Opens a library, and binds it to our ggml even if llama-cpp-python has made another ggml's symbols global."""
    return ffi.dlopen(str(path), os.RTLD_NOW | (getattr(os, "RTLD_DEEPBIND", 0) if _has_another_ggml() else 0))


ffi: Any = cffi.FFI()
ffi.cdef("".join(map(_declarations, ("common", "host", "attention", "cache", "prefix", "cuda", "scheduler", "engine"))))
# A symbol is also sought in the libraries that this one needs, libggml-paged among them.
lib: Any = _load(native_path("lib") / f"libggml-paged-engine.{'dylib' if sys.platform == 'darwin' else 'so'}")

_EXCEPTIONS: dict[int, type[Error]] = {
    lib.GGML_PAGED_INVALID_ARGUMENT: InvalidArgumentError,
    lib.GGML_PAGED_NOT_FOUND: _errors.NotFoundError,
    lib.GGML_PAGED_EXISTS: InvalidArgumentError,
    lib.GGML_PAGED_POOL_FULL: _errors.PoolFullError,
    lib.GGML_PAGED_TOO_LARGE: _errors.TooLargeError,
    lib.GGML_PAGED_UNSUPPORTED: _errors.UnsupportedError,
    lib.GGML_PAGED_BAD_MODEL: _errors.ModelError,
}


def text_of(pointer: Any) -> str:
    return str(ffi.string(pointer).decode(errors="replace"))


def call(function: str, *args: object) -> None:
    """Calls ggml_paged_`function`. If that fails, raises the exception that matches its status."""
    try:
        status = getattr(lib, f"ggml_paged_{function}")(*args)
    except OverflowError as error:
        raise InvalidArgumentError(f"an argument is out of range: {error}") from None
    if status != lib.GGML_PAGED_OK:
        raise _EXCEPTIONS.get(status, Error)(text_of(lib.ggml_paged_last_error()))


class Struct:
    """A C parameter struct with its defaults, overridden by those `fields` that are not None.

    It keeps alive the strings, arrays and callbacks that the struct points to.
    """

    def __init__(self, name: str, **fields: object) -> None:
        self.pointer = ffi.new(f"struct ggml_paged_{name} *")
        getattr(lib, f"ggml_paged_{name.removesuffix('_params')}_defaults")(self.pointer, ffi.sizeof(self.pointer[0]))
        self._values = {field: to_c(field, value) for field, value in fields.items() if value is not None}
        for field, value in self._values.items():
            try:
                setattr(self.pointer, field, value)
            except (OverflowError, TypeError) as error:
                raise InvalidArgumentError(f"{field} cannot be {fields[field]!r}: {error}") from None


def to_c(field: str, value: object) -> object:
    if isinstance(value, str):
        try:
            value = value.encode(errors="surrogateescape")
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"{field} is not valid Unicode: {error}") from None
    if isinstance(value, bytes):
        if b"\0" in value:
            raise InvalidArgumentError(f"{field} holds a NUL character")
        return ffi.new("char[]", value)
    return pointer_to(value) if isinstance(value, np.ndarray) else value


def strings(name: str, texts: Sequence[str]) -> Any:
    """Returns an array of C strings, which keeps the strings alive."""
    each = [to_c(name, text) for text in texts]
    return ffi.gc(ffi.new("char *[]", each), lambda _: each.clear())


def pointer_to(array: NDArray[Any]) -> Any:
    """Returns a pointer to a contiguous int32 or float32 array. The pointer keeps the array alive."""
    return ffi.from_buffer({"int32": "int32_t[]", "float32": "float[]"}[array.dtype.name], array)


def int32_array(values: ArrayLike, name: str, dimensions: int = 1) -> NDArray[np.int32]:
    """Converts to a contiguous int32 array, but refuses values that numpy would silently round or wrap."""
    try:
        array = np.asarray(values)
    except ValueError as error:
        raise InvalidArgumentError(f"{name} must be an array of integers: {error}") from None
    if array.ndim != dimensions:
        raise InvalidArgumentError(f"{name} must be a {dimensions}-dimensional array of integers, not {array.shape}")
    if array.size > 0 and array.dtype.kind not in "iu":
        raise InvalidArgumentError(f"{name} must hold 32-bit integers, not {array.dtype} such as {array.flat[0]!r}")
    converted = np.ascontiguousarray(array, dtype=np.int32)
    if (converted != array).any():
        raise InvalidArgumentError(f"{name} holds {array[converted != array][0]}, which is outside the 32-bit range")
    return converted


def to_dataclass(kind: type[T], struct: Any, **given: object) -> T:
    """Builds a dataclass. Each field that is not `given` comes from the struct's field of the same name."""
    names = [field.name for field in dataclasses.fields(kind)]  # type: ignore[arg-type]
    return kind(**{name: given[name] if name in given else getattr(struct, name) for name in names})


class Handle:
    """Owns a C object. The C API allows one call at a time and cffi releases the GIL, so each call takes a lock."""

    # These functions are called on the C object, in order, when the handle is closed or collected.
    _FINALIZERS: tuple[str, ...] = ("free",)

    def __init__(self, kind: str, *args: object, lock: "threading.RLock | None" = None) -> None:
        self._kind = kind
        self._lock = lock or threading.RLock()
        out = ffi.new(f"struct ggml_paged_{kind} **")
        with self._lock:
            call(f"{kind}_create", *args, out)
        finalizers = [getattr(lib, f"ggml_paged_{kind}_{name}") for name in self._FINALIZERS]
        self._pointer = ffi.gc(out[0], _under_lock(self._lock, finalizers))
        fork.register(self)

    def close(self) -> None:
        """Frees the native object now, without waiting for garbage collection. Later calls raise Error."""
        with self._lock:
            if self._pointer is not None:
                ffi.release(self._pointer)
                self._pointer = None

    def __enter__(self: H) -> H:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def _between_calls(self) -> AbstractContextManager[object]:
        return self._lock

    def _forget_other_threads(self) -> None:
        """Runs in the child after `os.fork`, where only the forking thread still exists."""

    @contextmanager
    def _locked(self) -> Iterator[Any]:
        with self._between_calls():
            if self._pointer is None:
                raise Error(f"the {self._kind} is closed")
            yield self._pointer

    def _call(self, function: str, *args: object) -> None:
        with self._locked() as pointer:
            call(f"{self._kind}_{function}", pointer, *args)

    def _value(self, function: str, ctype: str, *args: object) -> int:
        """Calls a function whose last parameter receives one number, and returns that number."""
        out = ffi.new(f"{ctype} *")
        self._call(function, *args, out)
        return int(out[0])

    def _struct(self, function: str, name: str, *args: object) -> Any:
        """Calls a function that fills a struct of a given size, and returns the struct."""
        out = ffi.new(f"struct ggml_paged_{name} *")
        self._call(function, *args, out, ffi.sizeof(out[0]))
        return out

    def _struct_if_found(self, function: str, name: str, *args: object) -> Any | None:
        out = ffi.new(f"struct ggml_paged_{name} *")
        return out if self._value(function, "bool", *args, out, ffi.sizeof(out[0])) else None


def _under_lock(lock: "threading.RLock", functions: Sequence[Callable[[Any], object]]) -> Callable[[Any], None]:
    def locked(pointer: Any) -> None:
        with lock:
            for function in functions:
                function(pointer)

    return locked
