"""Times the engine's own bookkeeping as a share of its steps, in one pool and in a pool ten times as large."""

import random
import statistics
from contextlib import ExitStack
from pathlib import Path

from .._engine.engine import Engine
from .._progress import progress
from . import Figures, ratios

# Maps the number of sequences to the new tokens of each request.
SCHEDULE_ROWS = {"1": 128, "32": 32, "1024": 6}

# The sequences share a prefix of this length, so that the contexts are long and the prefill is short.
PREFIX_TOKENS = 256


def _seconds(engine: Engine) -> tuple[float, float]:
    stats = engine.stats()
    return stats.scheduling_seconds + stats.planning_seconds, stats.step_seconds


def time_schedule(name: str, model: Path, rounds: int, threads: int | None) -> Figures:
    """Times whole calls of `generate`, so that admitting and releasing requests count too."""
    sequences, new_tokens = int(name), SCHEDULE_ROWS[name]
    kv_tokens = max(4096, 2 * PREFIX_TOKENS + 64 * sequences)
    draw = random.Random(0)
    with ExitStack() as stack, progress(f"Timing {name}", rounds) as show:
        engines = [stack.enter_context(Engine(model, size * kv_tokens, sequences, threads=threads)) for size in (1, 10)]
        vocabulary = range(engines[0].info.vocabulary_size)
        prefix = draw.choices(vocabulary, k=PREFIX_TOKENS)
        overhead: list[list[float]] = [[], []]
        shares = []
        for engine in engines:
            engine.generate([[*prefix, 0]], 1)
        for round_index in range(rounds):
            prompts = [[*prefix, draw.choice(vocabulary)] for _ in range(sequences)]
            for size in (round_index % 2, 1 - round_index % 2):
                before = _seconds(engines[size])
                engines[size].generate(prompts, new_tokens, ignore_eos=True)
                spent, steps = (after - earlier for after, earlier in zip(_seconds(engines[size]), before, strict=True))
                overhead[size].append(spent)
                shares.append(spent / steps)
            show(round_index + 1)
        running = engines[0].stats().peak_running
    in_small_pool, in_large_pool = overhead
    return {
        "sequences": running,
        "kv_tokens": kv_tokens,
        "microseconds": 1e6 * statistics.median(in_small_pool) / new_tokens,
        "share": statistics.median(shares),
        **ratios(in_large_pool, in_small_pool),
    }
