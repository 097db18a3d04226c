"""No field of an answer depends on what others have sent.

Two servers get the same requests from one salt, one at a time. Before each, another salt or a private request sends the
first server that very prompt and its answer, and the second server other tokens. The others take the same slots and as
much room on both, because the load on a server is no secret.
"""

import functools
import itertools

from ggml_paged._server import local_server

from .server import SLOTS, ask_alone, body_of
from .tally import Tally
from .traffic import Traffic


def _without_times(answer):
    answer["timings"] = {
        name: value for name, value in answer["timings"].items() if "_ms" not in name and "_per_" not in name
    }
    return answer


def _ask(server, kind, request, other, unrelated):
    text = [*request.question.prompt, *request.right.tokens][: (kind.context or 256) - 8]
    prompt = [(token ^ 64) % 256 for token in text] if unrelated else text
    server.ask("/completion", {"prompt": prompt, "n_predict": 1} | other)
    if other["id_slot"] == 0:
        for action in ("save", "restore"):
            server.ask(f"/slots/0?action={action}", {"filename": str(server.port)})
    body = body_of(request.question, kind) | {"cache_salt": request.salt, "cache_prompt": not request.private}
    del body["response_fields"]
    return _without_times(server.ask("/completion", body | {"seed": request.question.seed or 0}))


def run_salts(files, chance, answers, requests_a_run):
    kind, tally = files.kind, Tally()
    flags = [*files.server_flags(), "-c", 256 * requests_a_run, "-np", SLOTS, "--slot-save-path", files.folder]
    flags += ["--kv-target-tbt", 0]  # The clock then has no part in the length of a draft.
    with local_server(*files.oracle_flags(), "-c", 256, "-np", 1) as oracle:
        traffic = Traffic(chance, kind, functools.partial(ask_alone, oracle, kind))
        for run in itertools.count():
            if tally.counts["answers"] >= answers and run >= 1:
                break
            with local_server(*flags) as told, local_server(*flags) as untold:
                for request in (traffic.request() for _ in range(requests_a_run)):
                    other = chance.choice([{"cache_salt": "another"}, {"cache_prompt": False}])
                    other["id_slot"] = chance.randrange(SLOTS)
                    first, second = _ask(told, kind, request, other, False), _ask(untold, kind, request, other, True)
                    tally.judge_fields(request.question, first, second)
                    tally.add(cached_tokens=first["timings"]["cache_n"], drafted=first["timings"].get("draft_n", 0))
                tally.add(op_runs=int(told.metrics()["op_runs_total"]))
    return tally
