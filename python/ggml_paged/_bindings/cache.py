"""The block manager of the KV cache, which needs no model."""

from collections.abc import Callable, Iterable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from .native import Handle, Struct, call, ffi, int32_array, pointer_to, to_dataclass
from .prefix import Inputs, Scope, Snapshots, Swap, emit_warnings, key_fields


@dataclass(frozen=True)
class BlockCopy:
    """A copy-on-write: the caller must copy the first `tokens` cells of `from_block` to `to_block`, in every layer."""

    from_block: int
    to_block: int
    tokens: int


class Appended(NamedTuple):
    """What `Cache.append` asks the caller to do.

    slots: the cell in which to write each new token's KV, as block * block_size + offset. This is vLLM's slot mapping.
    copy: the copy-on-write to make before writing, or None.
    """

    slots: NDArray[np.int32]
    copy: BlockCopy | None


@dataclass(frozen=True)
class CacheStats:
    """The state of a block pool.

    used_blocks: the blocks that a sequence holds.
    cached_blocks: the blocks that only the prefix cache holds. They are evicted when no block is free.
    used_slots: the cells that hold a token. A shared token counts once.
    swapped_out_bytes, swapped_in_bytes: the totals so far.
    host_bytes, store_bytes: what host memory and the store hold now.
    swap_failures: how many swaps have failed. Each gave a `SwapWarning`.
    snapshots, snapshot_bytes: the snapshots of window and recurrent state in host memory, and their size.
    """

    block_size: int
    total_blocks: int
    used_blocks: int
    cached_blocks: int
    free_blocks: int
    used_slots: int
    sequences: int
    swapped_out_bytes: int
    swapped_in_bytes: int
    host_bytes: int
    store_bytes: int
    swap_failures: int
    snapshots: int
    snapshot_bytes: int

    @property
    def waste(self) -> float:
        """The fraction of the cells in used blocks that hold no token (internal fragmentation)."""
        return 1 - self.used_slots / (self.used_blocks * self.block_size) if self.used_blocks else 0.0


def _prefix(tokens: Sequence[int], scope: Scope, inputs: Inputs | None) -> Struct:
    array = int32_array(tokens, "tokens")
    return Struct("prefix", tokens=array, length=len(array), **key_fields(scope, inputs))


class Cache(Handle):
    """Manages a pool of KV blocks and each sequence's block table, with copy-on-write and a prefix cache.

    The cache assigns cells, and the caller stores the KV itself. A sequence is any id from 0 up, and exists while it
    holds a token. The cache is a context manager, and takes calls from any thread.

    blocks, block_size: the size of the pool, and the tokens in each block.
    window: the sliding window of the layers. An append then frees the blocks that lie before its tokens' window.
    swap: where evicted blocks are swapped out to. By default they are discarded.
    hash_function: is called as `hash_function(seed, data)` in place of the built-in hash of blocks. A poor hash costs
        time and hits, but never gives a wrong hit.
    snapshots: how to copy the state of recurrent or sliding-window layers. A prefix is then reused up to a snapshot.
    """

    def __init__(
        self,
        blocks: int,
        block_size: int = 16,
        *,
        window: int | None = None,
        swap: Swap | None = None,
        hash_function: Callable[[int, bytes], int] | None = None,
        snapshots: Snapshots | None = None,
    ) -> None:
        def hashed(seed: int, data: Any, size: int) -> int:
            return hash_function(seed, ffi.buffer(data, size)[:]) % 2**64 if hash_function else 0

        callback = ffi.callback("uint64_t(uint64_t, const void *, size_t)", hashed) if hash_function else None
        # The C object keeps pointers to the callbacks in these structs, so they must live as long as it does.
        self._params = Struct("cache_params", blocks=blocks, block_size=block_size, window=window, hash=callback)
        self._swap = None if swap is None else swap._struct()
        self._snapshots = None if snapshots is None else snapshots._struct()
        super().__init__("cache", self._params.pointer)
        self._cells = blocks * block_size
        if self._snapshots is not None:
            self._call("set_snapshots", self._snapshots.pointer)
        if self._swap is not None:
            self._call("set_swap", self._swap.pointer)
            self._emit_warnings()

    def append(self, sequence: int, tokens: int) -> Appended:
        """Allocates cells for `tokens` more tokens of the sequence. Raises PoolFullError if they do not fit now."""
        slots = np.empty(max(0, min(tokens, self._cells)), dtype=np.int32)  # C refuses a count outside this range.
        copy = ffi.new("struct ggml_paged_copy *")
        self._call("append", sequence, tokens, pointer_to(slots), copy)
        self._emit_warnings()
        return Appended(slots, to_dataclass(BlockCopy, copy) if copy.tokens else None)

    def fork(self, parent: int, child: int) -> None:
        """Gives `child` the tokens of `parent`. No KV is copied until either appends to a shared block."""
        self._call("fork", parent, child)

    def truncate(self, sequence: int, length: int) -> None:
        """Keeps the sequence's first `length` tokens, and releases the rest."""
        self._call("truncate", sequence, length)

    def free(self, sequence: int) -> None:
        """Ends the sequence, and releases its blocks. Blocks that are shared or published keep their KV."""
        self._call("release", sequence)

    def publish(self, sequence: int, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None) -> None:
        """Adds the sequence's first `tokens` to the prefix cache. Call it once their KV is written.

        scope: prefixes are shared only within a scope, so it should name any adapter, control vector and salt.
        inputs: maps a position to the content, such as an image, for which the tokens from there on are placeholders.
        """
        prefix = _prefix(tokens, scope, inputs)
        self._call("publish", sequence, prefix.pointer)

    def take_snapshot(
        self, sequence: int, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None
    ) -> None:
        """Publishes the sequence, all of whose `tokens` are given, and takes a snapshot for `attach` to restore."""
        prefix = _prefix(tokens, scope, inputs)
        self._call("take_snapshot", sequence, prefix.pointer)
        self._emit_warnings()

    def match(
        self, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None, others: Iterable["Cache"] = ()
    ) -> int:
        """Returns how many of the first `tokens` the prefix cache has.

        `others` are the caches of the model's other layers, which must have those tokens too. `scope` and `inputs` are
        as in `publish`.
        """
        prefix, length = _prefix(tokens, scope, inputs), ffi.new("int32_t *")
        with ExitStack() as stack:
            caches = [stack.enter_context(cache._locked()) for cache in sorted([self, *others], key=id)]
            call("cache_match", caches, len(caches), prefix.pointer, length)
        return int(length[0])

    def attach(self, sequence: int, tokens: Sequence[int], scope: Scope = b"", inputs: Inputs | None = None) -> int:
        """Starts a sequence with as many of the first `tokens` as the prefix cache has, and returns that number."""
        prefix = _prefix(tokens, scope, inputs)
        length = self._value("attach", "int32_t", sequence, prefix.pointer)
        self._emit_warnings()
        return length

    def save(self) -> None:
        """Writes every published block and every snapshot to the store, if the cache has a store."""
        self._call("save")
        self._emit_warnings()

    def length(self, sequence: int) -> int:
        """Returns the number of tokens in the sequence, which is 0 if it does not exist."""
        return self._value("length", "int32_t", sequence)

    def table(self, sequence: int) -> list[int]:
        """Returns the sequence's block table. A block that has left the sliding window is -1."""
        blocks = ffi.new("int32_t **")
        with self._lock:
            count = self._value("table", "int32_t", sequence, blocks)
            return list(blocks[0][0:count])

    def block_tables(self, sequences: Iterable[int]) -> NDArray[np.int32]:
        """Returns the block tables of a batch as `attention` takes them, padded with -1."""
        tables = [self.table(sequence) for sequence in sequences]
        padded = np.full((len(tables), max(map(len, tables), default=0)), -1, dtype=np.int32)
        for row, table in zip(padded, tables, strict=True):
            row[: len(table)] = table
        return padded

    def stats(self) -> CacheStats:
        """Returns the state of the pool as it is now."""
        return to_dataclass(CacheStats, self._struct("get_stats", "cache_stats"))

    def check(self) -> None:
        """Recounts every reference from the block tables, for debugging. Raises Error at the first difference."""
        self._call("check")

    def _emit_warnings(self) -> None:
        if (self._swap or self._snapshots) and self._pointer is not None:
            emit_warnings(self)
