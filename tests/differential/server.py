"""The traffic against llama-server, which is restarted with other flags from time to time."""

import contextlib
import functools
import itertools
import threading
from concurrent.futures import ThreadPoolExecutor

from ggml_paged._server import local_server
from serving import FIXED_DRAFTS, wait_until

from .tally import Tally, assert_no_secret_in
from .traffic import Answer, Traffic

SLOTS = 6
SLOT_SHARE = 0.12  # This share of the requests name a slot.
SLOT_ACTION_SHARE = 0.06


def body_of(question, kind):
    body = {"prompt": question.prompt, "n_predict": question.tokens, "stop": question.stop, "ignore_eos": True}
    body |= {"temperature": 0} if question.seed is None else {"temperature": 1.5, "seed": question.seed}
    if kind.adapters:
        index, scale = question.adapter or (0, 0)
        body["lora"] = [{"id": index, "scale": scale}]
    if question.shift:
        body["n_keep"], body["n_discard"] = question.shift
    fields = ["tokens", "content", "completion_probabilities", "timings", "truncated"]
    return body | {"return_tokens": True, "n_probs": 2, "response_fields": fields}


def answer_in(parts):
    """Reads a whole response, or the events of a stream."""
    positions = [position for part in parts for position in part.get("completion_probabilities", [])]
    return Answer(
        [token for part in parts for token in part["tokens"]],
        "".join(part["content"] for part in parts),
        [[(top["id"], top["logprob"]) for top in position["top_logprobs"]] for position in positions],
    )


def ask_alone(oracle, kind, question):
    """A stream has the probabilities of every token, and the whole response has the text that is certainly right."""
    body = body_of(question, kind) | {"cache_prompt": False}
    whole = answer_in([oracle.ask("/completion", body)])
    if len(whole.logprobs) == len(whole.tokens):
        return whole
    return Answer(whole.tokens, whole.text, answer_in(list(oracle.stream("/completion", body))).logprobs)


def _ask(server, kind, tally, request, slot):
    body = body_of(request.question, kind) | {"cache_salt": request.salt, "cache_prompt": not request.private}
    body |= {"n": request.n, "priority": request.priority, "id_slot": slot}
    if request.leaves_after is not None:
        with contextlib.closing(server.stream("/completion", body)) as events:
            tally.judge_start(request, answer_in(list(itertools.islice(events, request.leaves_after + 1))).tokens)
        return
    if request.streams:
        answers = [list(server.stream("/completion", body))]
    else:
        response = server.ask("/completion", body)
        answers = [[answer] for answer in (response if request.n > 1 else [response])]
    assert len(answers) == request.n
    for parts in answers:  # An answer that starts later than the first counts what it shares with that as cached.
        timings = parts[-1]["timings"]
        tally.judge(request, answer_in(parts), answers[0][-1]["timings"]["cache_n"])
        tally.add(shifts=int(parts[-1]["truncated"]))
        tally.add(drafted=timings.get("draft_n", 0), accepted=timings.get("draft_n_accepted", 0))


def _move_slot(server, tally, source, target, erases):
    """Saves a slot to a file and restores the file, whatever the slot holds by then."""
    file = {"filename": f"slot-{threading.get_ident()}"}
    saved = server.ask(f"/slots/{source}?action=save", file)["n_saved"]
    if erases:
        server.ask(f"/slots/{source}?action=erase", {})
    if saved > 0:
        assert server.ask(f"/slots/{target}?action=restore", file)["n_restored"] == saved
        tally.add(restores=1)


def random_setting(chance, run, kind):
    """The first runs have the tightest pool, so that the quick form preempts too."""
    flags = ["-np", SLOTS, "-c", 256 if run < 2 else chance.choice(kind.pools)]
    flags += chance.choice([[], ["-b", 64, "-ub", 32], ["-b", 48, "-ub", 19], ["-b", 128, "-ub", 64]])
    if run >= 2:
        flags += chance.choice([[], [], ["--kv-block-size", 4], ["--kv-block-size", 32]])
    return flags + chance.choice(
        [[], [], ["--kv-swap", 1], ["--cache-ram", 0], ["--cache-ram", 1, "--kv-snapshots", 0]]
    )


def play(server, actions, clients):
    server.timeout_seconds = 120  # A request that is lost must fail the test, and not hang it.
    with ThreadPoolExecutor(clients) as pool:
        try:
            list(pool.map(lambda action: action(), actions))
        except Exception:
            print(server.process.args, server.log()[-6000:])
            raise
    return wait_until(server, requests_processing=0, requests_waiting=0, blocks_used=0)


def run_server(files, chance, answers, requests_a_run):
    kind, tally, store = files.kind, Tally(), files.folder / "store"
    flags = [*files.server_flags(), "--kv-store", store]

    def asks(server, request):
        slot = chance.randrange(SLOTS) if chance.random() < SLOT_SHARE else -1
        return functools.partial(_ask, server, kind, tally, request, slot)

    def moves(server):
        source, target = chance.choices(range(SLOTS), k=2)
        return functools.partial(_move_slot, server, tally, source, target, chance.random() < 0.3)

    with local_server(*files.oracle_flags(), "-c", 256, "-np", 1) as oracle:
        traffic = Traffic(chance, kind, functools.partial(ask_alone, oracle, kind))
        for run in itertools.count():
            if tally.counts["answers"] >= answers and run >= 2:
                break
            saves = run % 2 == 1
            setting = [*random_setting(chance, run, kind), *(FIXED_DRAFTS if kind.drafts and run % 3 == 1 else ())]
            tally.setting = f"run {run}, {' '.join(map(str, setting))}"
            with local_server(*flags, *setting, *(["--slot-save-path", files.folder] if saves else [])) as server:
                if not saves:  # With --slot-save-path an idle slot keeps a private request, so that it can be saved.
                    before = server.metrics()["store_bytes"]
                    left = play(server, [asks(server, traffic.request(True)) for _ in range(requests_a_run // 6)], 8)
                    traces = {name: left[name] for name in ("blocks_cached", "swap_bytes", "snapshots", "store_bytes")}
                    assert traces == {"blocks_cached": 0, "swap_bytes": 0, "snapshots": 0, "store_bytes": before}
                for clients in (10, chance.choice([1, 2, 4]) if run else 1):  # A hybrid drafts for one client.
                    actions = [
                        moves(server)
                        if saves and chance.random() < SLOT_ACTION_SHARE
                        else asks(server, traffic.request())
                        for _ in range(requests_a_run // 2)
                    ]
                    metrics = play(server, actions, clients)
                tally.add(preemptions=int(metrics["preemptions_total"]), op_runs=int(metrics["op_runs_total"]))
                assert ("through whole sequences" in server.log()) == kind.is_opaque
            assert server.process.returncode == 0
            assert_no_secret_in(store)
    return tally
