"""The shape of a batch in the attention benchmarks."""

from dataclasses import dataclass


@dataclass(frozen=True)
class AttentionRow:
    sequences: int
    context: int
    queries: int  # per sequence
    heads: int
    kv_heads: int
    dim: int
    shared: int = 0  # Every sequence starts with this many tokens in common.
    idle: int = 0  # One more sequence holds this many tokens, and has no query.

    @property
    def flops(self) -> float:
        pairs = self.sequences * self.queries * (self.context - (self.queries - 1) / 2)
        return 4 * pairs * self.heads * self.dim
