"""Paged attention for ggml and llama.cpp.

`Engine` generates text with a model, by continuous batching over a paged KV cache. Its parts also work without a model:
`attention` is the op on arrays, `Cache` manages the blocks, and `Scheduler` decides what each step computes.
`resolve_model` downloads and converts models. Every exception derives from `Error`.
"""

from importlib.metadata import version

from ._bindings.attention import AttentionPlan, attention, kernels
from ._bindings.cache import Appended, BlockCopy, Cache, CacheStats
from ._bindings.prefix import Snapshots, Swap, SwapWarning
from ._bindings.scheduler import Chunk, Result, Scheduler, SchedulerStats
from ._engine.beam import Beam
from ._engine.engine import Engine
from ._engine.results import Completion, EngineInfo, EngineStats, Score, ScoredCompletion, Token
from ._errors import (
    Error,
    InvalidArgumentError,
    ModelError,
    NotFoundError,
    PoolFullError,
    TooLargeError,
    UnsupportedError,
)
from ._models.resolve import resolve_model

__version__ = version("ggml-paged")

__all__ = [
    "Appended",
    "AttentionPlan",
    "Beam",
    "BlockCopy",
    "Cache",
    "CacheStats",
    "Chunk",
    "Completion",
    "Engine",
    "EngineInfo",
    "EngineStats",
    "Error",
    "InvalidArgumentError",
    "ModelError",
    "NotFoundError",
    "PoolFullError",
    "Result",
    "Scheduler",
    "SchedulerStats",
    "Score",
    "ScoredCompletion",
    "Snapshots",
    "Swap",
    "SwapWarning",
    "Token",
    "TooLargeError",
    "UnsupportedError",
    "attention",
    "kernels",
    "resolve_model",
]
