"""The block cache, with no model."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ._native import Handle, Struct, ffi, pointer_to, to_dataclass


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


class Cache(Handle):
    """A pool of blocks and each sequence's table of them. It hands out slots; the KV itself is the caller's.

    A sequence is any id from 0 up, and exists while it holds a token.
    """

    def __init__(self, blocks: int, block_size: int = 16) -> None:
        params = Struct("cache_params", blocks=blocks, block_size=block_size)
        super().__init__("cache", params.pointer)
        self._slots = blocks * block_size

    def append(self, sequence: int, tokens: int) -> Appended:
        """Makes room for that many more tokens, or raises PoolFullError."""
        slots = np.empty(max(0, min(tokens, self._slots)), dtype=np.int32)  # any other count is refused
        copy = ffi.new("struct ggml_paged_copy *")
        self._call("append", sequence, tokens, pointer_to(slots), copy)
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
