"""A stand-in for KV memory, whose slots hold the tokens themselves."""

import numpy as np


class Storage:
    def __init__(self, cache):
        self.cache = cache
        self.blocks = np.full((cache.stats().total_blocks, cache.stats().block_size), -1)
        self.copies = 0

    def append(self, sequence, tokens):
        slots, copy = self.cache.append(sequence, len(tokens))
        if copy:
            self.blocks[copy.to_block, : copy.tokens] = self.blocks[copy.from_block, : copy.tokens]
            self.copies += 1
        self.blocks.flat[slots] = tokens

    def read(self, sequence):
        return self.blocks[self.cache.table(sequence)].ravel()[: self.cache.length(sequence)].tolist()
