"""Times the answers that one client gets: with our drafts, without them, in stock's settings and in rivals'."""

import shlex
import shutil
import statistics
from collections.abc import Iterable, Sequence
from pathlib import Path

from .._errors import Error
from .._progress import progress
from .._server import local_server
from . import LARGE_MODEL, NO_PAGED_LAYER, Figures, interleaved, ratios, thread_flags
from .one_user_chats import KINDS, chats
from .serve import PAGED

ONE_USER_MODEL = f"{LARGE_MODEL}:Q4_K_M"
ONE_USER_ROWS = {f"one-user-{kind}": kind for kind in KINDS}
CHATS = 6

NO_DRAFTS = "paged, no drafts"
STOCK = {
    "no drafts": "",
    "--spec-default": "--spec-default",
    "ngram-simple, 3 by 3": "--spec-type ngram-simple --spec-ngram-simple-size-n 3 --spec-ngram-simple-size-m 3",
    "ngram-simple, 4 by 15": "--spec-type ngram-simple --spec-ngram-simple-size-n 4 --spec-ngram-simple-size-m 15",
    "ngram-mod, 3 by 7": "--spec-type ngram-mod --spec-ngram-mod-n-match 3 --spec-ngram-mod-n-min 1 "
    "--spec-ngram-mod-n-max 7",
}


def _time_chats(flags: Sequence[object], bodies: Sequence[Figures], program: Path | None = None) -> Figures:
    """An answer's first token comes with its prompt, so it counts neither as a token nor in the time."""
    with local_server(*flags, program=program) as server:
        timings = [server.ask("/v1/chat/completions", body)["timings"] for body in bodies]
        if "--kv-paged" in flags and not server.metrics()["op_runs_total"]:
            raise Error(NO_PAGED_LAYER)

    def total(name: str) -> float:
        return float(sum(one.get(name, 0) for one in timings))

    speed = 1000 * (total("predicted_n") - len(timings)) / total("predicted_ms")
    return {"tokens_per_second": speed, "drafted": total("draft_n"), "accepted": total("draft_n_accepted")}


def time_one_user(
    name: str,
    model: Path,
    round_count: int,
    threads: int | None = None,
    *,
    finalists: bool = False,
    stock: bool = True,
    rivals: Sequence[str] = (),
) -> list[Figures]:
    """Returns a result for each side, with the paged side first. Each round has a new server and chats of its own.

    `rivals` are the command lines of other builds' llama-server.
    """
    settings = {PAGED: "--kv-paged", NO_DRAFTS: "--kv-paged --spec-type none"} | (STOCK if stock else {})
    rounds: dict[str, list[Figures]] = {side: [] for side in (*settings, *rivals)}

    def speeds(side: str) -> list[float]:
        return [figures["tokens_per_second"] for figures in rounds[side]]

    def best(sides: Iterable[str]) -> str:
        complete = [side for side in sides if len(rounds.get(side, ())) == len(rounds[PAGED])]
        return max(complete, key=lambda side: statistics.median(speeds(side)), default=PAGED)

    with progress(f"Timing {name}", round_count) as show:
        go_on = (lambda: {PAGED, NO_DRAFTS, best(STOCK), best(rivals)}) if finalists else None
        for side in interleaved(list(rounds), round_count, go_on, show):
            flags = ["-m", model, *thread_flags(threads), "-c", 4096, "-np", 1]
            bodies = chats(ONE_USER_ROWS[name], len(rounds[side]), CHATS)
            if side in settings:
                rounds[side].append(_time_chats([*flags, *settings[side].split()], bodies))
            else:
                program, *own_flags = shlex.split(side)
                rounds[side].append(_time_chats([*flags, *own_flags], bodies, Path(shutil.which(program) or program)))

    results: list[Figures] = [
        {"row": name, "side": side} | {key: statistics.median(one[key] for one in figures) for key in figures[0]}
        for side, figures in rounds.items()
    ]
    results[0]["to_no_drafts"] = ratios(speeds(PAGED), speeds(NO_DRAFTS))
    if stock:
        results[0] |= {"best_stock": best(STOCK), **ratios(speeds(PAGED), speeds(best(STOCK)))}
    if rivals:
        results[0]["rival"] = {"command": best(rivals), **ratios(speeds(PAGED), speeds(best(rivals)))}
    return results
