"""Sends coding agents' traces to llama-server, and counts the tokens that it computes beside stock's."""

import json
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from .._errors import Error
from .._progress import progress
from .._server import LocalServer, local_server
from . import NO_PAGED_LAYER, Figures, interleaved, ratios, thread_flags
from .agent_traces import MAX_LENGTH, TEMPLATE, Call, agent_trace
from .random_models import GEMMA_3_270M, QWEN_3_0_6B_CUT, QWEN_3_5_0_8B_CUT
from .serve import PAGED

SLOTS = 4
CALLS = 80
ROOM = 27  # The default --cache-ram holds this many snapshots of a 27B Qwen 3.5.

# With the first, which is stock's default, agents that share a system prompt take each other's slots.
SLOT_SIMILARITIES = (0.1, 0.5)

AGENT_ROWS = {
    "coding-agent-plain": QWEN_3_0_6B_CUT,
    "coding-agent-window": GEMMA_3_270M,
    "coding-agent-hybrid": QWEN_3_5_0_8B_CUT,
}


def common_flags(model: Path, threads: int | None) -> list[object]:
    return ["-m", model, *thread_flags(threads), "-c", SLOTS * MAX_LENGTH, "-np", SLOTS, "--chat-template", TEMPLATE]


def snapshot_mib(flags: Sequence[object]) -> float | None:
    """Returns the size of a snapshot with a full window, or None for a model that takes no snapshots."""
    with local_server(*flags, "--kv-paged") as server:
        server.ask("/completion", {"prompt": "a " * 2048, "n_predict": 1})
        metrics = server.metrics()
    return metrics["snapshot_bytes"] / metrics["snapshots"] / 2**20 if metrics["snapshots"] else None


def sides(snapshot: float | None, room: int) -> dict[str, list[object]]:
    """Returns the flags of each side, all of which have the same host memory for caches.

    We give half of it to `room` snapshots. Stock's checkpoints lie outside its prompt cache, so it is tried with half
    and with all of the memory in checkpoints. A model without snapshots gets a quarter of a MiB for each of `room`.
    """
    mib = math.ceil(2 * room * (snapshot or 1 / 8))
    settings = [(0, mib)]
    if snapshot:
        counts = [max(1, int(share * mib / snapshot / SLOTS)) for share in (0.5, 1)]
        settings = [(count, max(0, round(mib - count * SLOTS * snapshot))) for count in counts]
    stock: list[list[object]] = [
        ["--ctx-checkpoints", count, "--cache-ram", rest, "-sps", similarity]
        for count, rest in settings
        for similarity in SLOT_SIMILARITIES
    ]
    named = {" ".join(map(str, flags)): ["-no-kvu", "-fa", "on", *flags] for flags in stock}
    return {PAGED: ["--kv-paged", "--cache-ram", mib], **named}


def replay(server: LocalServer, trace: Sequence[Call]) -> list[Figures]:
    """Returns each call's `timings`. A grammar makes the model give the trace's answers."""
    timings = []
    for call in trace:
        body = {"messages": call.messages, "temperature": 0, "grammar": f"root ::= {json.dumps(call.answer)}"}
        timings.append(server.ask("/v1/chat/completions", body)["timings"])
    return timings


def perfect_prefill(server: LocalServer, trace: Sequence[Call]) -> list[int]:
    """Returns how many tokens of each prompt no earlier prompt and answer had. The last token is always computed."""
    texts: list[np.ndarray] = []
    counts = []
    for call in trace:
        text = server.ask("/apply-template", {"messages": call.messages})["prompt"]
        prompt = server.ask("/tokenize", {"content": text, "add_special": True})["tokens"]
        head = np.array(prompt[:-1])
        common = [np.append(head[: len(earlier)] == earlier[: len(head)], False).argmin() for earlier in texts]
        counts.append(len(prompt) - int(max(common, default=0)))
        texts.append(np.array(prompt + server.ask("/tokenize", {"content": call.answer})["tokens"]))
    return counts


def time_agents(name: str, model: Path, round_count: int, threads: int | None = None) -> list[Figures]:
    """Returns a result for each side, with the paged side first. Each round has a trace of its own."""
    common = common_flags(model, threads)
    flags = sides(snapshot_mib(common), ROOM)
    rounds: dict[str, list[Figures]] = {side: [] for side in flags}
    perfect = 0
    with progress(f"Timing {name}", round_count) as show:
        for side in interleaved(list(flags), round_count, show=show):
            trace = agent_trace(len(rounds[side]), CALLS)
            with local_server(*common, *flags[side]) as server:
                start = time.perf_counter()
                prefilled = sum(timings["prompt_n"] for timings in replay(server, trace))
                rounds[side].append({"seconds": time.perf_counter() - start, "prefilled": prefilled})
                if side == PAGED and not server.metrics()["op_runs_total"]:
                    raise Error(NO_PAGED_LAYER)
                perfect += sum(perfect_prefill(server, trace)) if side == PAGED else 0

    results: list[Figures] = []
    for side, figures in rounds.items():
        prefilled = sum(one["prefilled"] for one in figures)
        seconds = statistics.median(one["seconds"] for one in figures)
        results.append({"row": name, "side": side, "seconds": seconds, "prefilled": prefilled})
        results[-1]["over_perfect"] = prefilled / perfect
    paged, *stock = results
    best = min(stock, key=lambda result: result["seconds"])["side"]
    paged |= {"best_stock": best, "over_stock": paged["prefilled"] / min(result["prefilled"] for result in stock)}
    paged |= ratios(*([one["seconds"] for one in rounds[side]] for side in (best, PAGED)))
    return results
