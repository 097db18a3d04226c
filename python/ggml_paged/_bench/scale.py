"""Measures the time and memory of the cache and the scheduler, with no model, as requests and pool grow tenfold."""

import statistics

from .._progress import progress
from . import Figures, ratios, run_program

# A row has the requests, the blocks, and the most requests that run at once. Each row is compared with the first.
SCALE_ROWS = {
    "base": (4000, 4096, 256),
    "requests": (40000, 4096, 256),
    "pool": (4000, 40960, 256),
    "requests, pool": (40000, 40960, 256),
    "requests, pool, running": (40000, 40960, 2560),
}


def time_scale(round_count: int) -> list[Figures]:
    rounds: dict[str, list[Figures]] = {name: [] for name in SCALE_ROWS}
    with progress("Timing", round_count) as show:
        for done in range(1, round_count + 1):
            for name, sizes in SCALE_ROWS.items():
                rounds[name] += run_program("ggml-paged-bench-scale", sizes, 1)[0]
            show(done)

    def each(name: str, key: str) -> list[float]:
        return [figures[key] for figures in rounds[name]]

    return [
        {
            "row": name,
            "requests": requests,
            "blocks": blocks,
            **{key: statistics.median(each(name, key)) for key in rounds[name][0]},
            "memory_ratio": ratios(each(name, "bytes"), each("base", "bytes"))["ratio"],
            **ratios(each(name, "seconds"), each("base", "seconds")),
        }
        for name, (requests, blocks, _) in SCALE_ROWS.items()
    ]
