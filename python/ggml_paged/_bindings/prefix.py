"""The key of a cached prefix beyond its tokens, and the swap tiers to which a pool evicts blocks."""

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgumentError
from .native import Handle, Struct, ffi, text_of

Scope = str | bytes

# Maps the position of an input's first placeholder token to the input's content, such as an image.
Inputs = Mapping[int, bytes]


class SwapWarning(RuntimeWarning):
    """A swap or a file of the store has failed, or memory is short for the pool. Results are not affected."""


def key_fields(scope: Scope, inputs: Inputs | None) -> dict[str, object]:
    data = scope.encode(errors="surrogatepass") if isinstance(scope, str) else scope
    digests = [(position, hashlib.sha256(content).digest()) for position, content in sorted((inputs or {}).items())]
    try:
        listed = ffi.new("struct ggml_paged_input[]", digests)
    except (OverflowError, TypeError) as error:
        raise InvalidArgumentError(f"an input's position must be a 32-bit integer: {error}") from None
    return {"scope": ffi.new("char[]", data), "scope_bytes": len(data), "inputs": listed, "input_count": len(digests)}


@dataclass(frozen=True)
class Swap:
    """Says where a `Cache` swaps evicted blocks out to: first to host memory, and from there to a folder on disk.

    block_bytes: the size of one block's KV, over all layers.
    read, write: `read(block)` returns a block's KV, and `write(block, content)` puts it back. If either raises, the
        block is recomputed.
    host_bytes: the most host memory to use.
    store, store_bytes: the folder, which outlasts the process, and the most that it may hold.
    model_id: names the model in the store. It must differ whenever the weights or the KV type do.
    always: by default a tier is used only while it is faster than recomputing. True uses it regardless.
    """

    block_bytes: int
    read: Callable[[int], bytes]
    write: Callable[[int, bytes], None]
    host_bytes: int = 0
    store: str | os.PathLike[str] | None = None
    store_bytes: int | None = None
    model_id: str | None = None
    always: bool = False

    def _struct(self) -> Struct:
        def read(_: object, block: int, to: Any) -> bool:
            ffi.buffer(to, self.block_bytes)[:] = self.read(block)
            return True

        def write(_: object, block: int, content: Any) -> bool:
            self.write(block, ffi.buffer(content, self.block_bytes)[:])
            return True

        quietly = {"error": False, "onerror": lambda *_: None}
        return Struct(
            "swap_params",
            block_bytes=self.block_bytes,
            read=ffi.callback("bool(void *, int32_t, void *)", read, **quietly),
            write=ffi.callback("bool(void *, int32_t, const void *)", write, **quietly),
            host_bytes=self.host_bytes,
            store_path=None if self.store is None else os.fsencode(self.store),
            store_bytes=self.store_bytes,
            model_id=self.model_id,
            always=bool(self.always),
        )


def emit_warnings(owner: Handle) -> None:
    """Issues a SwapWarning for each warning that a cache or an engine has queued."""
    text = ffi.new("char **")
    while True:
        with owner._locked():
            owner._call("take_warning", text)
            if not text[0]:
                return
            message = text_of(text[0])
        warnings.warn(message, SwapWarning, stacklevel=3)
