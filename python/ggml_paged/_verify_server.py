"""Checks a patched tree's llama-server against itself without the flag. docs/equivalence.md gives the rules.

tools/verify.py runs this module in a clone where nothing is built, so it needs only the standard library.
"""

import http.client
import math
import re
import sys
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from ._errors import InvalidArgumentError
from ._samples import PROMPT_LENGTHS, TOLERANCE_FLOOR, has_no_kernel, passages, require_room_to_preempt
from ._server import LocalServer, ServerError, local_server

TOP_TOKENS = 10

REFERENCE_MODE = ("-kvu", "-fa", "off")
OTHER_MODES = (("-kvu", "-fa", "on"), ("-no-kvu", "-fa", "on"), (*REFERENCE_MODE, "-ctk", "f32", "-ctv", "f32"))


@dataclass(frozen=True)
class Position:
    token: int
    logprobs: dict[int, float]  # This maps each of the most likely tokens to its log-probability.


Answer = list[Position]


@dataclass
class ServerRun:
    """One run of the paged server. Its counters are None if the server was patched with --no-server."""

    name: str
    op_runs: int | None
    preemptions: int | None
    cached_tokens: int
    positions: int = 0
    same_texts: int = 0
    largest_difference: float = 0.0
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ServerReport:
    description: str
    sequences: int
    stock_difference: float
    tolerance: float
    runs: list[ServerRun]
    passed: bool

    def __str__(self) -> str:
        lines = [
            self.description,
            f"Stock's own modes differ by up to {self.stock_difference:.3g} in a log-probability, so ours may by "
            f"{self.tolerance:.3g}.",
        ]
        for run in self.runs:
            lines.append(
                f"{run.name}: differs by {run.largest_difference:.3g} over {run.positions} positions; "
                f"{run.same_texts} of {self.sequences} texts are the same; {run.cached_tokens} tokens were cached"
                + ("" if run.preemptions is None else f"; {run.preemptions} preemptions")
            )
            lines += [f"{run.name}: {failure}" for failure in run.failures]
        if self.runs[0].op_runs is None:
            lines.append(
                "This server has no hooks, so it neither shares prefixes nor preempts. Only the op was checked."
            )
        return "\n".join([*lines, "PASSED" if self.passed else "FAILED"])


def _difference(reference: Position, other: Position) -> float:
    """Returns the largest difference between the log-probabilities of the reference's top tokens and `other`'s.

    For a token that `other` does not list, its lowest listed log-probability gives a lower bound on the difference.
    """
    last = min(other.logprobs.values())
    gaps = [
        abs(logprob - other.logprobs[token]) if token in other.logprobs else logprob - last
        for token, logprob in reference.logprobs.items()
    ]
    return sys.float_info.max if any(map(math.isnan, gaps)) else max(gaps)


def differences(reference: Sequence[Answer], answers: Sequence[Answer]) -> list[float]:
    """Compares each answer up to its first token that differs, after which the two sides have different contexts."""
    found = []
    for right, answer in zip(reference, answers, strict=True):
        for expected, position in zip(right, answer, strict=False):
            found.append(_difference(expected, position))
            if position.token != expected.token:
                break
    return found


def _prompts(server: LocalServer, count: int, new_tokens: int) -> list[list[int]]:
    context = server.ask("/props")["default_generation_settings"]["n_ctx"]
    if (longest := context - new_tokens - 1) < 1:
        raise InvalidArgumentError(f"the model takes {context} tokens in all: ask for fewer new ones")
    lengths = [min(PROMPT_LENGTHS[i % len(PROMPT_LENGTHS)], longest) for i in range(count)]
    texts = [server.ask("/tokenize", {"content": text, "add_special": True})["tokens"] for text in passages(count)]
    return [tokens[:length] for tokens, length in zip(texts, lengths, strict=True)]


def _generate(server: LocalServer, prompts: list[list[int]], new_tokens: int) -> tuple[list[Answer], int]:
    """Returns the greedy answers, and how many of the prompts' tokens were cached.

    The grammar allows only ASCII, because the server gives no probabilities for a token that ends inside a character.
    It never ends, which stands in for `ignore_eos`: the server refuses that option beside a grammar.
    """
    options = {"temperature": 0, "n_probs": TOP_TOKENS, "grammar": r"root ::= [\n -~] root"}
    try:
        results = server.ask("/completion", {"prompt": prompts, "n_predict": new_tokens, **options})
    except (OSError, http.client.HTTPException) as error:
        raise ServerError(f"the server stopped answering:\n{server.log()[-2000:]}") from error
    answers = [
        [
            # The server writes a NaN as null.
            Position(
                at["id"], {t["id"]: math.nan if t["logprob"] is None else t["logprob"] for t in at["top_logprobs"]}
            )
            for at in result["completion_probabilities"]
        ]
        for result in results
    ]
    return answers, sum(result["timings"]["cache_n"] for result in results)


def _run_paged(
    name: str, server: LocalServer, prompts: list[list[int]], new_tokens: int
) -> tuple[ServerRun, list[Answer]]:
    answers, cached_tokens = _generate(server, prompts, new_tokens)
    counters = {counter: int(value) for counter, value in server.metrics().items() if counter.endswith("_total")}
    return ServerRun(name, counters.get("op_runs_total"), counters.get("preemptions_total"), cached_tokens), answers


def _description(log: str) -> str:
    lines = re.findall(r"ggml-paged: (.* paged attention in .*)", log)
    return next((line for line in lines if "paged attention in 0 of" not in line or has_no_kernel(line)), "")


def _judge(run: ServerRun, answers: list[Answer], reference: list[Answer], tolerance: float) -> None:
    found = differences(reference, answers)
    run.positions, run.largest_difference = len(found), max(found)
    run.same_texts = sum(
        [at.token for at in right] == [at.token for at in answer]
        for right, answer in zip(reference, answers, strict=True)
    )
    checks = {
        "an answer was cut short": list(map(len, answers)) == list(map(len, reference)),
        "no token was reused": run.name != "prefix hits" or run.cached_tokens > 0,
        "nothing was preempted": run.name != "pressure" or bool(run.preemptions),
        f"a log-probability differs by {run.largest_difference:.3g}": run.largest_difference <= tolerance,
    }
    run.failures += [failure for failure, holds in checks.items() if not holds]


def verify_server(
    program: Path,
    model: Path,
    sequences: int = 32,
    new_tokens: int = 64,
    threads: int | None = None,
    gpu_layers: int | None = None,
    exact: bool = False,
) -> ServerReport:
    """Runs `program` in stock's modes to set the tolerance, and compares its paged runs with the reference."""
    require_room_to_preempt(sequences, new_tokens)
    common: list[object] = ["-m", model, "-np", sequences, "-lv", 4]
    common += [word for flag, n in (("-t", threads), ("-ngl", gpu_layers)) if n is not None for word in (flag, n)]
    ample = ["-c", sequences * 256 * math.ceil((max(PROMPT_LENGTHS) + new_tokens + 1) / 256)]
    flag = "--kv-exact" if exact else "--kv-paged"

    with local_server(*common, *ample, flag, program=program) as server:
        prompts = _prompts(server, sequences, new_tokens)
        paged = [_run_paged("room", server, prompts, new_tokens)]
        if has_hooks := paged[0][0].op_runs is not None:
            paged.append(_run_paged("prefix hits", server, prompts, new_tokens))
        description = _description(server.log())
    if has_hooks:
        lengths = [len(prompt) + new_tokens + 1 for prompt in prompts]
        # With drafts, one answer could end before the others have filled the pool.
        tight = ["-c", max(*lengths, sum(lengths) // 4), "--spec-type", "none"]
        with local_server(*common, *tight, flag, program=program) as server:
            paged.append(_run_paged("pressure", server, prompts, new_tokens))

    stock = []
    for mode in (REFERENCE_MODE, *OTHER_MODES):
        with local_server(*common, *ample, *mode, program=program) as server:
            stock.append(_generate(server, prompts, new_tokens)[0])
    stock_difference = max(gap for answers in stock[1:] for gap in differences(stock[0], answers))
    tolerance = max(2 * stock_difference, TOLERANCE_FLOOR)

    for run, answers in paged:
        _judge(run, answers, stock[0], tolerance)
        if not description or (run.op_runs == 0 and not has_no_kernel(description)):
            run.failures.append("the paged op never ran")
        if exact and answers != paged[0][1]:
            run.failures.append("the log-probabilities lack the bits of the first run")
    runs = [run for run, _ in paged]
    return ServerReport(description, sequences, stock_difference, tolerance, runs, not any(r.failures for r in runs))
