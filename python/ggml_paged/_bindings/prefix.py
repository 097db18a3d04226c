"""The settings of the prefix cache: a prefix's scope and inputs, swapping, snapshots, and their warnings."""

import hashlib
import inspect
import itertools
import os
import traceback
import warnings
from collections.abc import Callable, Iterable, Mapping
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


def _copy_callbacks(read: Callable[[int], bytes], write: Callable[[int, bytes], None], size: int) -> dict[str, object]:
    """Returns a struct's `read` and `write` callbacks, which report an exception as a failed copy."""

    def read_to(_: object, number: int, to: Any) -> bool:
        ffi.buffer(to, size)[:] = read(number)
        return True

    def write_from(_: object, number: int, content: Any) -> bool:
        write(number, ffi.buffer(content, size)[:])
        return True

    quietly = {"error": False, "onerror": lambda *_: None}
    return {
        "read": ffi.callback("bool(void *, int32_t, void *)", read_to, **quietly),
        "write": ffi.callback("bool(void *, int32_t, const void *)", write_from, **quietly),
    }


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
        return Struct(
            "swap_params",
            block_bytes=self.block_bytes,
            **_copy_callbacks(self.read, self.write, self.block_bytes),
            host_bytes=self.host_bytes,
            store_path=None if self.store is None else os.fsencode(self.store),
            store_bytes=self.store_bytes,
            model_id=self.model_id,
            always=bool(self.always),
        )


@dataclass(frozen=True)
class Snapshots:
    """Lets a `Cache` reuse the prefixes of a model with recurrent or sliding-window layers.

    A snapshot is all that a sequence's whole blocks do not hold: its recurrent state, its window, and the KV in its
    last block if that is partly full.

    snapshot_bytes: the size of one snapshot.
    read, write: `read(sequence)` returns a sequence's snapshot, and `write(sequence, content)` puts it into a sequence
        that has just been given cells for its tokens. They may call the cache's `length` and `table`. If either raises,
        the prefix is recomputed.
    host_bytes: the most host memory for all snapshots, 1 GiB by default. Evicted ones go to the `Swap`'s store.
    """

    snapshot_bytes: int
    read: Callable[[int], bytes]
    write: Callable[[int, bytes], None]
    host_bytes: int | None = None

    def _struct(self) -> Struct:
        callbacks = _copy_callbacks(self.read, self.write, self.snapshot_bytes)
        return Struct("snapshot_params", snapshot_bytes=self.snapshot_bytes, host_bytes=self.host_bytes, **callbacks)


def take_warnings(owner: Handle) -> list[str]:
    """Removes and returns the warnings that a cache or an engine has queued."""
    messages, text = list[str](), ffi.new("char **")
    with owner._locked():
        while True:
            owner._call("take_warning", text)
            if not text[0]:
                return messages
            messages.append(text_of(text[0]))


def warn(messages: Iterable[str]) -> None:
    """Issues each message as a SwapWarning, attributed to the user's line that called into this package."""
    for message in messages:
        modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
        ours = itertools.takewhile(lambda module: module.partition(".")[0] in ("ggml_paged", "contextlib"), modules)
        warnings.warn(message, SwapWarning, stacklevel=1 + len(list(ours)))


def emit_warnings(owner: Handle) -> None:
    warn(take_warnings(owner))
