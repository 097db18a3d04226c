"""Times PyTorch's attention on contiguous KV and FlashInfer's on paged KV, as cpp/bench/attention.cpp times the op."""

import statistics
import time
from collections.abc import Callable
from importlib.util import find_spec
from typing import Any

from ggml_paged._bench.attention_row import AttentionRow

BLOCK_SIZE = 16

# An Attend takes a layer's K and V, each f16 [sequences, context, kv_heads, dim].
Attend = Callable[[Any, Any], Any]


def _pytorch(row: AttentionRow, q: Any) -> list[Attend]:
    from torch.nn.attention.bias import causal_lower_right
    from torch.nn.functional import scaled_dot_product_attention as attend

    mask = causal_lower_right(row.queries, row.context) if row.queries > 1 else None
    heads_first = q.transpose(1, 2)
    # This is PyTorch's best layout. The values are noise, so a view needs no transpose.
    by_head = (row.sequences, row.kv_heads, row.context, row.dim)
    variants: list[Attend] = [lambda k, v: attend(heads_first, k.view(by_head), v.view(by_head), mask, enable_gqa=True)]
    if row.queries == 1:  # Passing a GQA group's heads as the queries of one head is often faster.
        folded = q.reshape(row.sequences, row.kv_heads, -1, row.dim)
        variants.append(lambda k, v: attend(folded, k.view(by_head), v.view(by_head)))
    return variants


def _flashinfer(row: AttentionRow, q: Any) -> list[Attend]:
    import flashinfer
    import torch

    integers = {"dtype": torch.int32, "device": q.device}
    blocks = row.context // BLOCK_SIZE
    starts = torch.arange(row.sequences + 1, **integers)
    pages = (
        starts * blocks,
        torch.randperm(row.sequences * blocks, **integers),
        torch.full((row.sequences,), BLOCK_SIZE, **integers),
    )
    sizes = (row.heads, row.kv_heads, row.dim, BLOCK_SIZE)
    workspace = torch.zeros(256 << 20, dtype=torch.uint8, device=q.device)
    if row.queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*pages, *sizes, q_data_type=q.dtype)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(starts * row.queries, *pages, *sizes, causal=True, q_data_type=q.dtype)
    pool = (-1, BLOCK_SIZE, row.kv_heads, row.dim)
    return [lambda k, v: wrapper.run(q.flatten(0, 1), (k.view(pool), v.view(pool)))]


BASELINES = {"torch": _pytorch, "flashinfer": _flashinfer}


def installed() -> list[str]:
    return [name for name in BASELINES if find_spec(name) is not None]


def milliseconds(baseline: str, row: AttentionRow, device: str, rounds: int, layers: int, repeats: int) -> float:
    """Returns the time for one layer, with the baseline's fastest variant."""
    import torch

    def noise(*shape: int) -> Any:
        return torch.randn(*shape, row.dim, dtype=torch.float16, device=device)

    def time_round(attend: Attend) -> float:
        start = time.perf_counter()
        for k, v in kv * repeats:
            attend(k, v)
        if device == "cuda":
            torch.cuda.synchronize()
        return 1e3 * (time.perf_counter() - start) / (layers * repeats)

    kv = [[noise(row.sequences, row.context, row.kv_heads) for _ in "kv"] for _ in range(layers)]
    try:
        variants = BASELINES[baseline](row, noise(row.sequences, row.queries, row.heads))
        return min(statistics.median([time_round(variant) for _ in range(rounds + 1)][1:]) for variant in variants)
    finally:
        kv.clear()
        torch.cuda.empty_cache()  # The op's own benchmark needs the memory next.
