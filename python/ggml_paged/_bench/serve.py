"""Times llama-server with --kv-paged, and in stock's settings: throughput, TTFT and time between tokens."""

import dataclasses
import random
import statistics
import tempfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from .._engine.stock import STOCK_MODES, StockMode
from .._errors import Error
from .._progress import progress
from .._server import LocalServer, ServerError, local_server
from . import LARGE_MODEL, NO_PAGED_LAYER, SMALL_MODEL, Figures, genai, interleaved, ratios, thread_flags
from .load import Request, send, summary
from .random_models import write_adapters

PAGED, NO_ADAPTER, OPENVINO = "paged", "paged, no adapter", "OpenVINO GenAI"
SPLIT = tuple(mode for mode in STOCK_MODES if not mode.unified)
# Without flash attention a unified cache multiplies each token by every sequence's keys, and `mixed` takes several
# times as long as in any other mode.
UNIFIED = (StockMode(unified=True, flash=True),)


class Prompts(random.Random):
    """Makes random requests from a fixed seed, so that every side gets the same requests."""

    def __init__(self, vocabulary: int) -> None:
        super().__init__(0)
        self._vocabulary = vocabulary

    def tokens(self, count: int) -> list[int]:
        return self.choices(range(min(32, self._vocabulary // 2), min(self._vocabulary, 20000)), k=count)

    def requests(self, count: int, prompt: tuple[int, int], new: tuple[int, int]) -> list[Request]:
        lengths = [(self.randint(*prompt), self.randint(*new)) for _ in range(count)]
        return [Request(self.tokens(length), tokens) for length, tokens in lengths]


@dataclass(frozen=True)
class ServeRow:
    """A workload, and the servers that run it.

    pool, slots: the server's `-c` and `-np`.
    stock: the `-np` and mode of each stock server. By default every mode runs with the row's `slots`.
    clients: how many requests are in flight at once. By default all are sent at once.
    model: what runs unless the user names a model.
    adapters: the requests take this many random adapters in turn.
    """

    requests: Callable[[Prompts], list[Request]]
    pool: int
    slots: int
    stock: Sequence[tuple[int, StockMode]] = ()
    clients: int | None = None
    model: str = SMALL_MODEL
    adapters: int = 0


def _shared(prompts: Prompts) -> list[Request]:
    common = prompts.tokens(2048)
    return [Request(common + prompts.tokens(16), 32) for _ in range(16)]


def _repeat(prompts: Prompts) -> list[Request]:
    same = Request(prompts.tokens(50), 200)
    return [request for other in prompts.requests(8, (20, 200), (200, 200)) for request in (same, other)]


def _mixed(prompts: Prompts) -> list[Request]:
    return prompts.requests(32, (64, 1023), (32, 191))


def _settings(slots: int, modes: Sequence[StockMode]) -> list[tuple[int, StockMode]]:
    return [(slots, mode) for mode in modes]


def _sweep(clients: int) -> ServeRow:
    def requests(prompts: Prompts) -> list[Request]:
        return prompts.requests(32, (32, 255), (32, 127))[: max(clients, 4)]

    return ServeRow(requests, 4096, 32, _settings(8, SPLIT) + _settings(32, UNIFIED), clients)


SERVE_ROWS = {
    "alone": ServeRow(lambda p: p.requests(2, (200, 200), (200, 200)), 4096, 4, clients=1),
    "pressure": ServeRow(lambda p: p.requests(4, (200, 200), (400, 400)), 1024, 4),
    "skewed": ServeRow(lambda p: [Request(p.tokens(length), 16) for length in (3000, *[100] * 7)], 4096, 8),
    "shared": ServeRow(_shared, 4096, 16, _settings(1, SPLIT) + _settings(16, UNIFIED)),
    "mixed": ServeRow(_mixed, 40960, 32, _settings(32, SPLIT + UNIFIED)),
    # Stock's split cache gets 8 slots of 1,280 tokens, which is what the longest request may need.
    "equal-kv": ServeRow(_mixed, 10240, 32, _settings(8, SPLIT + UNIFIED) + _settings(32, UNIFIED)),
    "repeat": ServeRow(_repeat, 16384, 8, _settings(8, SPLIT[1:])),
    "idle": ServeRow(lambda p: [Request(p.tokens(12), 16)], 262144, 32, _settings(32, UNIFIED)),
    "many": ServeRow(lambda p: p.requests(1024, (8, 8), (8, 8)), 32768, 1024, _settings(256, UNIFIED)),
}
LARGE_SERVE_ROWS = {
    "1.7b-mixed": ServeRow(
        lambda p: p.requests(16, (64, 511), (32, 95)),
        10240,
        16,
        _settings(16, SPLIT + UNIFIED),
        model=f"{LARGE_MODEL}:Q4_K_M",
    ),
    "adapters": ServeRow(
        lambda p: p.requests(16, (64, 64), (128, 128)),
        4096,
        16,
        _settings(16, SPLIT + UNIFIED),
        model=f"{LARGE_MODEL}:Q4_K_M",
        adapters=8,
    ),
}
SWEEP_ROWS = {f"sweep-{clients}": _sweep(clients) for clients in (1, 2, 4, 8, 16, 32)}


def vocabulary_of(server: LocalServer) -> int:
    return int(server.ask("/v1/models")["data"][0]["meta"]["n_vocab"])


def _time_server(row: ServeRow, flags: Sequence[object]) -> tuple[list[Request], Figures]:
    with local_server("-c", row.pool, *flags) as server:
        requests = row.requests(Prompts(vocabulary_of(server)))
        if "--lora" in flags:
            requests = [dataclasses.replace(r, adapter=i % row.adapters) for i, r in enumerate(requests)]
        answers = send(server, requests, row.clients or len(requests))
        figures = summary(requests, answers) | {"resident_mib": server.resident_mib()}
        metrics = server.metrics()
    figures["prefilled"] = metrics["prompt_tokens_total"] + metrics.get("recomputed_tokens_total", 0)
    if "--kv-paged" in flags:
        if not metrics["op_runs_total"]:
            raise Error(NO_PAGED_LAYER)
        figures["preemptions"] = metrics["preemptions_total"]
        # A client counts a preempted request as running, so its figure is capped at the server's own peak.
        figures["peak_concurrency"] = min(figures.get("peak_concurrency", 0), metrics["requests_running_peak"])
    if len(same := [a.tokens for r, a in zip(requests, answers, strict=True) if r == requests[0]]) > 1:
        figures["different_texts"] = len(set(map(tuple, same)))
    return requests, figures


def _medians(rounds: Sequence[Figures]) -> Figures:
    """Returns the median of each figure over the rounds, except that `completed` is the lowest."""
    keys = [key for key in rounds[0] if all(key in figures for figures in rounds)]
    medians = {key: statistics.median(figures[key] for figures in rounds) for key in keys}
    return medians | {"completed": min(figures["completed"] for figures in rounds)}


def _best_stock(rounds: dict[str, list[Figures]]) -> str | None:
    """Returns the fastest stock side among those that completed every request in every round."""
    stock = {
        side: _medians(r)
        for side, r in rounds.items()
        if side not in (PAGED, NO_ADAPTER, OPENVINO) and len(r) == len(rounds[PAGED])
    }
    complete = [side for side, figures in stock.items() if figures["completed"] == figures["requests"]]
    return min(complete, key=lambda side: stock[side]["seconds"], default=None)


def _sides(row: ServeRow, model: Path, threads: int | None, folder: Path) -> dict[str, list[object]]:
    """Returns each server's flags. Any adapters are written into `folder`."""
    plain: list[object] = ["-m", model, *thread_flags(threads)]
    common = plain
    if row.adapters:
        common = [*plain, "--lora", ",".join(map(str, write_adapters(model, folder, row.adapters)))]
    sides = {PAGED: [*common, "--kv-paged", "-np", row.slots]}
    if row.adapters:
        sides[NO_ADAPTER] = [*plain, "--kv-paged", "-np", row.slots]
    for slots, mode in row.stock or _settings(row.slots, STOCK_MODES):
        sides[f"-np {slots} {mode}"] = [*common, "-np", slots, *mode.flags]
    return sides


def time_serve(
    name: str, row: ServeRow, model: Path, round_count: int, threads: int | None = None, *, finalists: bool = False
) -> list[Figures]:
    """Returns a result for each side, with the paged side first.

    That result also has the ratio to the fastest stock side that completed every request. With `finalists`, no
    other stock side goes on after the first round.
    """

    def go_on() -> set[str]:
        return {PAGED, NO_ADAPTER, _best_stock(rounds) or PAGED}

    with tempfile.TemporaryDirectory() as folder:
        sides = _sides(row, model, threads, Path(folder))
        rounds: dict[str, list[Figures]] = {side: [] for side in sides}
        with progress(f"Timing {name}", round_count) as show:
            for side in interleaved(list(sides), round_count, go_on if finalists else None, show):
                try:
                    requests, figures = _time_server(row, sides[side])
                except ServerError:
                    if side == PAGED:
                        raise
                    figures = {"requests": len(requests), "completed": 0}
                rounds[side].append(figures)
                is_plain = not any(request.adapter is not None for request in requests)
                if side == PAGED and genai.is_installed() and is_plain:
                    answers = genai.send(model, requests, row.pool, row.slots, row.clients, threads)
                    rounds.setdefault(OPENVINO, []).append(summary(requests, answers))

    results = {side: {"row": name, "side": side, "clients": row.clients, **_medians(r)} for side, r in rounds.items()}
    if results[PAGED]["completed"] == len(requests) and (best := _best_stock(rounds)):
        seconds = ([figures["seconds"] for figures in rounds[side]] for side in (best, PAGED))
        results[PAGED] |= {"best_stock": best, **ratios(*seconds)}
    if NO_ADAPTER in rounds and all(f["completed"] == len(requests) for f in rounds[PAGED] + rounds[NO_ADAPTER]):
        seconds = ([figures["seconds"] for figures in rounds[side]] for side in (NO_ADAPTER, PAGED))
        results[PAGED]["to_no_adapter"] = ratios(*seconds)
    return list(results.values())
