"""Times PyTorch's attention on the CPU, for a row of `bench attention`."""

import importlib.util
import statistics
import time

from .attention_row import AttentionRow

FLUSH_BYTES = 512 << 20


class TorchTimer:
    """Gives PyTorch contiguous KV in its best layout. It times f16 and f32, since either may be the faster."""

    @staticmethod
    def installed() -> bool:
        return importlib.util.find_spec("torch") is not None

    def __init__(self, row: AttentionRow, threads: int) -> None:
        import torch

        torch.set_num_threads(threads)
        # The query heads of a group become rows of their KV head, so that they share each load of K and V.
        group = row.heads // row.kv_heads
        q = torch.randn(row.sequences, row.kv_heads, group * row.queries, row.dim)
        k, v = torch.randn(2, row.sequences, row.kv_heads, row.context, row.dim)
        causal = torch.ones(row.queries, row.context, dtype=torch.bool).tril(row.context - row.queries)
        self._mask = causal.repeat(group, 1) if row.queries > 1 else None
        self._operands = {"f16": (q.half(), k.half(), v.half()), "f32": (q, k, v)}
        self._attend = torch.nn.functional.scaled_dot_product_attention
        self._filler = torch.ones(FLUSH_BYTES // 4)
        self._seconds: dict[str, list[float]] = {kind: [] for kind in self._operands}
        for operands in self._operands.values():
            self._attend(*operands, self._mask)

    def time_round(self) -> None:
        for kind, operands in self._operands.items():
            self._filler.sum()
            start = time.perf_counter()
            self._attend(*operands, self._mask)
            self._seconds[kind].append(time.perf_counter() - start)

    def best(self) -> tuple[str, list[float]]:
        """Returns the faster type, and its seconds in each round."""
        return min(self._seconds.items(), key=lambda pair: statistics.median(pair[1]))
