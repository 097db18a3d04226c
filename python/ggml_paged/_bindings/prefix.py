"""What a prefix's KV depends on beside its tokens, and the tiers below a pool."""

import hashlib
import os
import warnings
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

from .._errors import InvalidArgumentError
from .native import Handle, Struct, ffi, text_of

Scope = str | bytes

# The content of each input that is no token, by the position of the first token that stands in for it.
Inputs = Mapping[int, bytes]


class SwapWarning(RuntimeWarning):
    """A copy or a file of the store has failed, or memory is short for the pool. No answer changes."""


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
    """Where a Cache's evicted blocks go: to `host_bytes` of memory, and from there to the folder `store`.

    read(block) gives the block's `block_bytes`, and write(block, content) puts them back. Either may raise, and the
    block is then computed again. `model_id` must differ whenever the weights or the KV type do. Unless `always`, a
    tier is used only while it is quicker than computing.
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


def pass_on_warnings(owner: Handle) -> None:
    """Those of a cache or an engine."""
    text = ffi.new("char **")
    while True:
        with owner._locked():
            owner._call("take_warning", text)
            if not text[0]:
                return
            message = text_of(text[0])
        warnings.warn(message, SwapWarning, stacklevel=3)
