"""A stand-in for KV memory, whose cells hold the tokens themselves."""

import numpy as np

from ggml_paged import Cache, Swap


class Storage:
    def __init__(self, cache):
        self.cache = cache
        self.blocks = np.full((cache.stats().total_blocks, cache.stats().block_size), -1)
        self.copies = 0
        self.failing = False

    @classmethod
    def with_cache(cls, blocks, block_size=16, window=None, swap=None, hash_function=None, snapshots=None):
        """`swap` has the settings of a Swap. Copies fail while `failing` is set."""

        def read(block):
            assert not storage.failing
            return storage.blocks[block].tobytes()

        def write(block, content):
            storage.blocks[block] = -2  # A copy that fails may already have overwritten the block.
            assert not storage.failing
            storage.blocks[block] = np.frombuffer(content, storage.blocks.dtype)

        tiers = swap and Swap(8 * block_size, **{"read": read, "write": write, "model_id": "m", "always": True} | swap)
        storage = cls(
            Cache(blocks, block_size, window=window, swap=tiers, hash_function=hash_function, snapshots=snapshots)
        )
        return storage

    def append(self, sequence, tokens):
        cells, copy = self.cache.append(sequence, len(tokens))
        if copy:
            self.blocks[copy.to_block, : copy.tokens] = self.blocks[copy.from_block, : copy.tokens]
            self.copies += 1
        self.blocks.flat[cells] = tokens

    def read(self, sequence):
        return self.blocks[self.cache.table(sequence)].ravel()[: self.cache.length(sequence)].tolist()
