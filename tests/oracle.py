"""Attention in float64 numpy, which shares no code with the library, and random batches to compare the two on."""

from dataclasses import dataclass, replace

import gguf
import numpy as np

import gpus


def dense_attention(
    q, k, v, scale=None, causal=True, window=None, chunk=None, softcap=None, alibi_slopes=None, sinks=None
):
    """Attends within one sequence. q is [queries, heads, dim], for its last tokens. k, v: [tokens, kv_heads, dim]."""
    q, k, v = (np.asarray(array, dtype=np.float64) for array in (q, k, v))
    k, v = (np.repeat(array, q.shape[1] // array.shape[1], axis=1).transpose(1, 0, 2) for array in (k, v))
    scores = q.transpose(1, 0, 2) @ k.transpose(0, 2, 1) * (q.shape[2] ** -0.5 if scale is None else scale)
    tokens = k.shape[1]
    distance = np.arange(tokens - len(q), tokens)[:, None] - np.arange(tokens)
    if softcap is not None:
        scores = softcap * np.tanh(scores / softcap)
    if alibi_slopes is not None:
        scores -= np.asarray(alibi_slopes)[:, None, None] * np.abs(distance)
    scores[:, ((distance < 0) & causal) | (distance >= (window or np.inf))] = -np.inf
    if chunk is not None:
        scores[:, np.arange(tokens - len(q), tokens)[:, None] // chunk != np.arange(tokens) // chunk] = -np.inf
    top = scores.max(axis=2, keepdims=True)
    weights = np.exp(scores - top)
    total = weights.sum(axis=2, keepdims=True)
    if sinks is not None:
        total += np.exp(np.asarray(sinks)[:, None, None] - top)
    return (weights / total @ v).transpose(1, 0, 2)


@dataclass
class Batch:
    """Random sequences in shuffled blocks. Every cell that holds no token is NaN, and so is every spare block."""

    q: np.ndarray
    k: np.ndarray
    v: np.ndarray
    tables: np.ndarray
    kv_lens: list
    q_lens: list

    @classmethod
    def random(cls, lengths, heads=4, kv_heads=2, dim=64, v_dim=None, block_size=16, placement=0):
        """`lengths` has (tokens, queries) for each sequence. `placement` changes only where the blocks lie."""
        values = np.random.default_rng(1)
        kv_lens, q_lens = map(list, zip(*lengths, strict=True))
        counts = [-(-tokens // block_size) for tokens in kv_lens]
        order = iter(np.random.default_rng(placement).permutation(sum(counts) + 3))
        tables = np.full((len(lengths), max(counts) + 1), -1, dtype=np.int32)
        k, v = (np.full((sum(counts) + 3, block_size, kv_heads, d), np.nan, np.float16) for d in (dim, v_dim or dim))
        for table, tokens, count in zip(tables, kv_lens, counts, strict=True):
            table[:count] = [next(order) for _ in range(count)]
            at = np.arange(tokens)
            for pool in (k, v):
                pool[table[at // block_size], at % block_size] = values.standard_normal((tokens, *pool.shape[2:]))
        q = 2 * values.standard_normal((sum(q_lens), heads, dim), dtype=np.float32)
        return cls(q, k, v, tables, kv_lens, q_lens)

    def stored_as(self, k_type, v_type):
        """Returns this batch with K and V stored in those ggml types, and a batch of the values that they decode to."""
        stored, read_back = {}, {}
        for name, kv_type in (("k", k_type), ("v", v_type)):
            kind = gguf.GGMLQuantizationType[kv_type.upper()]
            values = getattr(self, name).astype(np.float32)
            stored[name] = gguf.quants.quantize(np.nan_to_num(values), kind)
            read_back[name] = gguf.quants.dequantize(stored[name], kind)
            stored[name].view(np.uint8)[np.isnan(values[..., 0])] = 0xFF  # These bytes are NaN in every type.
        return replace(self, **stored), replace(self, **read_back)

    def paged(self, **options):
        return gpus.attention(self.q, self.k, self.v, self.tables, self.kv_lens, self.q_lens, **options)

    def expected(self, **options):
        results = []
        for q, table, tokens in zip(np.split(self.q, np.cumsum(self.q_lens)), self.tables, self.kv_lens, strict=False):
            k, v = (pool[table[table >= 0]].reshape(-1, *pool.shape[2:])[:tokens] for pool in (self.k, self.v))
            results.append(dense_attention(q, k, v, **options))
        return np.concatenate(results)


def assert_close(actual, expected, kernel=None, types=()):
    """The tensor cores take q and the softmax weights rounded to 11 bits, or to 8 bits with bf16 KV.

    With a K in q8_0 or q4_0, the CPU kernels round q to 16 bits. The tolerances allow for both.
    """
    if kernel == gpus.TENSOR:
        tolerance = 1.6e-2 if "bf16" in types else 2e-3
    elif kernel not in ("reference", *gpus.KERNELS) and types[:1] in [("q8_0",), ("q4_0",)]:
        tolerance = 2e-4
    else:
        tolerance = 1e-5
    assert np.isfinite(expected).all()
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected).max())
