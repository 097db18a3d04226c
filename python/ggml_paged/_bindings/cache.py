"""The block cache, with no model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .native import Handle, Struct, call, ffi, int32_array, pointer_to, to_dataclass
from .prefix import Inputs, Scope, Swap, key_fields, pass_on_warnings


@dataclass(frozen=True)
class BlockCopy:
    """Copy the first `tokens` slots of one block to another, in every layer."""

    from_block: int
    to_block: int
    tokens: int


class Appended(NamedTuple):
    slots: NDArray[np.int32]  # where to write each token: block * block_size + offset
    copy: BlockCopy | None  # to make first


@dataclass(frozen=True)
class CacheStats:
    block_size: int
    total_blocks: int
    used_blocks: int
    cached_blocks: int
    free_blocks: int
    used_slots: int
    sequences: int
    swapped_out_bytes: int  # so far
    swapped_in_bytes: int
    host_bytes: int  # held now
    store_bytes: int
    swap_failures: int

    @property
    def waste(self) -> float:
        """The share of the slots in used blocks that hold no token."""
        return 1 - self.used_slots / (self.used_blocks * self.block_size) if self.used_blocks else 0.0


def _prefix(tokens: Sequence[int], scope: Scope, inputs: Inputs | None) -> Struct:
    array = int32_array(tokens, "tokens")
    return Struct("prefix", tokens=array, length=len(array), **key_fields(scope, inputs))


class Cache(Handle):
    """A pool of blocks and each sequence's table of them. It hands out slots; the KV itself is the caller's.

    A sequence is any id from 0 up, and exists while it holds a token. With `window`, for sliding-window layers, an
    append gives back the blocks that its tokens cannot see. `hash_function(seed, data)` replaces ours.
    """

    def __init__(
        self,
        blocks: int,
        block_size: int = 16,
        *,
        window: int | None = None,
        swap: Swap | None = None,
        hash_function: Callable[[int, bytes], int] | None = None,
    ) -> None:
        def hashed(seed: int, data: Any, size: int) -> int:
            return hash_function(seed, ffi.buffer(data, size)[:]) % 2**64 if hash_function else 0

        callback = ffi.callback("uint64_t(uint64_t, const void *, size_t)", hashed) if hash_function else None
        # C keeps the callbacks in both.
        self._params = Struct("cache_params", blocks=blocks, block_size=block_size, window=window, hash=callback)
        self._swap = None if swap is None else swap._struct()
        super().__init__("cache", self._params.pointer)
        self._slots = blocks * block_size
        if self._swap is not None:
            self._call("set_swap", self._swap.pointer)
            self._warn()

    def append(self, sequence: int, tokens: int) -> Appended:
        """Makes room for that many more tokens, or raises PoolFullError."""
        slots = np.empty(max(0, min(tokens, self._slots)), dtype=np.int32)  # any other count is refused
        copy = ffi.new("struct ggml_paged_copy *")
        self._call("append", sequence, tokens, pointer_to(slots), copy)
        self._warn()
        return Appended(slots, to_dataclass(BlockCopy, copy) if copy.tokens else None)

    def fork(self, parent: int, child: int) -> None:
        """Gives `child` the tokens of `parent`. They share the blocks until one of them appends to a shared one."""
        self._call("fork", parent, child)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the first `length` tokens."""
        self._call("truncate", sequence, length)

    def free(self, sequence: int) -> None:
        """Ends the sequence, and frees the blocks that no other holds."""
        self._call("release", sequence)

    def publish(self, sequence: int, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None) -> None:
        """Offers the sequence's first tokens to others, once their KV is written.

        Prefixes are shared only within a `scope`, which names any adapter, control vector and salt. `inputs` maps a
        position to the content, an image say, for which the tokens from there only stand in.
        """
        prefix = _prefix(tokens, scope, inputs)
        self._call("publish", sequence, prefix.pointer)

    def match(
        self, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None, others: Iterable["Cache"] = ()
    ) -> int:
        """How many of the tokens need no computing, here and in the caches of the model's `others` layers."""
        prefix, length = _prefix(tokens, scope, inputs), ffi.new("int32_t *")
        with ExitStack() as stack:
            caches = [stack.enter_context(cache._locked()) for cache in sorted([self, *others], key=id)]
            call("cache_match", caches, len(caches), prefix.pointer, length)
        return int(length[0])

    def attach(self, sequence: int, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None) -> int:
        """Starts a sequence with as many of the tokens as the cache has, and returns that number."""
        prefix = _prefix(tokens, scope, inputs)
        length = self._value("attach", "int32_t", sequence, prefix.pointer)
        self._warn()
        return length

    def save(self) -> None:
        """Writes every published block to the store, if there is one."""
        self._call("save")
        self._warn()

    def length(self, sequence: int) -> int:
        return self._value("length", "int32_t", sequence)

    def table(self, sequence: int) -> list[int]:
        blocks = ffi.new("int32_t **")
        with self._lock:
            count = self._value("table", "int32_t", sequence, blocks)
            return list(blocks[0][0:count])

    def block_tables(self, sequences: Iterable[int]) -> NDArray[np.int32]:
        """The tables of a batch as `attention` takes them, padded with -1."""
        tables = [self.table(sequence) for sequence in sequences]
        padded = np.full((len(tables), max(map(len, tables), default=0)), -1, dtype=np.int32)
        for row, table in zip(padded, tables, strict=True):
            row[: len(table)] = table
        return padded

    def stats(self) -> CacheStats:
        return to_dataclass(CacheStats, self._struct("get_stats", "cache_stats"))

    def check(self) -> None:
        """Recounts every reference from the tables, and raises Error at the first difference."""
        self._call("check")

    def _warn(self) -> None:
        if self._swap is not None and self._pointer is not None:
            pass_on_warnings(self)
