"""The features that exact mode refuses, in the default mode and in a crowd, against stock alone.

Each visit has a salt of its own. It sends a prompt, may move its slot through a file, and sends a second prompt: either
a continuation, or the first with a part cut out, whose KV `n_cache_reuse` shifts into place.
"""

import functools
import itertools
from dataclasses import dataclass

from ggml_paged._server import local_server

from .server import SLOTS, answer_in, body_of, play, random_setting
from .tally import Tally
from .traffic import Question

RUN = 8  # This is n_cache_reuse.


@dataclass(frozen=True)
class Visit:
    salt: str
    first: Question
    second: Question
    common: int  # The prompts share this many first tokens.
    restores_to: int | None
    stocks: tuple  # These are the first answer, the second computed in full, and the second after a shift.


def _body(question, kind, **fields):
    return body_of(question, kind) | {"n_probs": 4} | fields


def _visit(chance, kind, stock, salt):
    """The parts have no token in common, so stock finds just the run that is meant."""
    ranges = [range(32 * i, 32 * i + 32) for i in range(4)]
    head, cut, tail, end = (tuple(chance.choices(own, k=chance.randint(RUN, 28))) for own in ranges)
    edits = chance.random() < 0.6
    first = Question(head + cut + tail, 1)
    shift = (chance.choice([0, 4, 20]), chance.choice([0, 30])) if kind.context else None
    second = Question((head + tail if edits else first.prompt) + end[:3], chance.randint(1, 24), shift=shift)

    def ask(question, **fields):
        return answer_in([stock.ask("/completion", _body(question, kind, **fields))])

    in_full = ask(second, cache_prompt=False)
    stocks = (ask(first, cache_prompt=False), in_full, ask(second, n_cache_reuse=RUN) if edits else in_full)
    restores_to = chance.randrange(SLOTS) if chance.random() < 0.4 else None
    return Visit(salt, first, second, len(head if edits else first.prompt), restores_to, stocks)


def _make(server, kind, tally, visit, slot):
    def ask(question, salt, slot):
        response = server.ask("/completion", _body(question, kind, cache_salt=salt, id_slot=slot, n_cache_reuse=RUN))
        return answer_in([response]), response["timings"]["cache_n"]

    first, in_full, shifted = visit.stocks
    tally.judge_nearly(visit.first, ask(visit.first, visit.salt, slot)[0], first)
    if visit.restores_to is not None:
        file = {"filename": visit.salt}
        if server.ask(f"/slots/{slot}?action=save", file)["n_saved"] > 0:
            slot = visit.restores_to
            server.ask(f"/slots/{slot}?action=restore", file)
            tally.add(restores=1)
        answer, cached = ask(visit.second, f"not {visit.salt}", -1)
        tally.judge_nearly(visit.second, answer, in_full, cached > 0)
    answer, cached = ask(visit.second, visit.salt, slot)
    tally.judge_nearly(visit.second, answer, shifted if cached > visit.common else in_full)
    tally.add(cached_tokens=cached, shifts=int(cached > visit.common))


def run_default_mode(files, chance, answers, requests_a_run):
    kind, tally, salts = files.kind, Tally(), map(str, itertools.count())
    flags = [*files.server_flags("--kv-paged"), "--slot-save-path", files.folder, "--kv-store", files.folder / "store"]
    with local_server(*files.oracle_flags("--swa-full"), "-fa", "on", "-c", 256, "-np", 1, "--cache-ram", 0) as stock:
        for run in itertools.count():
            if tally.counts["answers"] >= answers and run >= 1:
                break
            setting = random_setting(chance, run, kind)
            tally.setting = f"run {run}, {' '.join(map(str, setting))}"
            with local_server(*flags, *setting) as server:
                for clients in (8, 2):
                    visits = [_visit(chance, kind, stock, next(salts)) for _ in range(requests_a_run // 4)]
                    make = functools.partial(_make, server, kind, tally)
                    actions = [functools.partial(make, visit, i % SLOTS) for i, visit in enumerate(visits)]
                    metrics = play(server, actions, clients)
                tally.add(preemptions=int(metrics["preemptions_total"]), op_runs=int(metrics["op_runs_total"]))
    return tally
