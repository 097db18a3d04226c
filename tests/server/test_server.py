"""llama-server under the flag: it queues and preempts, and its answers stay stock's."""

import contextlib
import itertools
import json
import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import ServerError, local_server
from serving import (
    assert_stocks,
    body,
    cached,
    complete,
    endless,
    eventually,
    largest_regret,
    paged_server,
    prompts,
    wait_until,
)
from tiny_models import write_tiny_lora

CROWD = prompts(60, 100, 37, 81)
TIGHT = ("-c", 512, "-np", 4)


def drafting(model):
    return ["-md", model, "--spec-type", "draft-simple", "--spec-draft-p-min", 0]


def test_stock_fails_where_the_pool_is_tight(tiny_model):
    with local_server("-m", tiny_model(), "-kvu", *TIGHT) as server:
        with pytest.raises(ServerError, match="Context size has been exceeded"):
            complete(server, CROWD, 200, priority="ignored", cache_salt=3)
        assert "blocks" not in server.metrics()


@pytest.mark.parametrize(
    ("flags", "swaps"),
    [
        ([], None),
        (["--kv-swap", 0], False),
        (["--kv-swap", 0, "-b", 32, "-ub", 16], False),
        (["--kv-block-size", 64, "--kv-watermark", 0.2], None),
        (["--kv-block-size", 1, "--no-cont-batching"], None),
        (["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 1], None),
        (["--cache-reuse", 8], None),
    ],
    ids=str,
)
def test_requests_are_preempted_and_all_get_stocks_tokens(tiny_model, flags, swaps):
    with paged_server(tiny_model(), *TIGHT, *flags) as server:
        answers = complete(server, CROWD, 200)
        metrics = server.metrics()
    assert metrics["preemptions_total"] > 0 == metrics["blocks_used"] == metrics["requests_waiting"]
    if swaps is not None:
        assert (metrics["swapped_in_bytes_total"] > 0, metrics["recomputed_tokens_total"] > 0) == (swaps, not swaps)
    assert_stocks(tiny_model(), CROWD, answers, 200)


def test_other_kinds_of_cache_resume_from_what_the_index_kept(other_kind):
    asked = prompts(30, 50, 17, 41)
    with paged_server(other_kind, "-c", 256, "-np", 4) as server:
        answers = complete(server, asked, 70)
        metrics = server.metrics()
    assert metrics["preemptions_total"] > 0
    assert metrics["recomputed_tokens_total"] < (1 if metrics["snapshots"] else 16 * metrics["preemptions_total"])
    assert_stocks(other_kind, asked, answers, 70)


@pytest.mark.parametrize("kind", ["llama", "gemma2", "draft"])
def test_random_traffic_gets_stocks_tokens(tiny_model, kind):
    """Prompts share stems, and some ask for several answers, have a priority or hang up."""
    model, chance = tiny_model("llama" if kind == "draft" else kind), random.Random(1)
    stems = prompts(150, 150, 70)
    asked = [
        chance.choice(stems)[: chance.randint(1, 150)] + prompts(chance.randint(0, 9), seed=i)[0] for i in range(90)
    ]
    options = [{"n": chance.choice([1, 1, 3]), "priority": chance.choice([0, 0, 1])} for _ in asked]

    def ask(index):
        if index % 10 == 0:
            with endless(server, asked[index]):
                return []
        answers = complete(server, asked[index], 20 + index, cache_prompt=index % 7 > 0, **options[index])
        return [(asked[index], answer) for answer in (answers if isinstance(answers, list) else [answers])]

    flags = drafting(model) if kind == "draft" else ["--kv-swap", 1]
    with paged_server(model, "-c", 512, "-np", 8, "-b", 128, *flags) as server, ThreadPoolExecutor(12) as pool:
        done = [pair for pairs in pool.map(ask, range(len(asked))) for pair in pairs]
        metrics = wait_until(server, requests_processing=0, blocks_used=0)
    assert min(metrics["preemptions_total"], metrics["prefix_hit_ratio"]) > 0
    assert len(done) == sum(options[i]["n"] for i in range(len(asked)) if i % 10)
    assert largest_regret(model, *zip(*done, strict=True)) < 0.05


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_one_request_may_use_the_whole_pool_and_a_larger_is_refused(tiny_model, architecture):
    asked = prompts(500, 40, 40)
    with paged_server(tiny_model(architecture), *TIGHT) as server:
        answers = complete(server, asked, 11)
        with pytest.raises(ServerError, match=r"400.*\(512 tokens\) exceeds the available context size"):
            complete(server, prompts(512)[0])
        assert complete(server, asked[0], 100)["tokens_predicted"] == 12
    assert_stocks(tiny_model(architecture), asked, answers, 11)


def test_a_draft_model_is_preempted_too(tiny_model):
    with paged_server(tiny_model(), *TIGHT, *drafting(tiny_model())) as server:
        answers = complete(server, CROWD, 200)
        assert server.metrics()["preemptions_total"] > 0
        assert server.log().count("paged attention in 3 of 3 layers") == 2
    # The draft model does not know which tokens are banned, so some of its drafts are rolled back.
    drafted, accepted = (sum(a["timings"][key] for a in answers) for key in ("draft_n", "draft_n_accepted"))
    assert 0 < accepted < drafted
    assert_stocks(tiny_model(), CROWD, answers, 200)


def test_each_request_has_its_own_adapter_and_takes_no_kv_of_another(tiny_model, tmp_path):
    lora = write_tiny_lora(tmp_path / "lora.gguf", 1)
    with paged_server(tiny_model(), "-c", 512, "-np", 8, "--lora", lora) as server, ThreadPoolExecutor(2) as pool:
        plain, adapted = pool.map(lambda s: complete(server, CROWD, 200, lora=[{"id": 0, "scale": s}]), (0, 1))
        assert server.metrics()["preemptions_total"] > 0
        first, again, other = (cached(server, CROWD[1], lora=[{"id": 0, "scale": s}]) for s in (0.5, 0.5, 0.25))
    assert (first, again, other) == (0, 99, 0)
    assert_stocks(tiny_model(), CROWD, plain, 200)
    assert_stocks(tiny_model(), CROWD, adapted, 200, lora=lora)
    assert largest_regret(tiny_model(), CROWD, adapted) > 0.05


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_context_shifts_under_pressure_are_stocks_and_harm_no_sharer(tiny_model, architecture):
    model, stem = tiny_model(architecture), prompts(230)[0]
    asked = [[*stem, token] for token in range(3)]
    with local_server("-m", model, "-c", 256, "-np", 1, "-fa", "on", "--context-shift") as stock:
        expected = [complete(stock, prompt, 40, n_keep=5, cache_prompt=False)["tokens"] for prompt in asked]
    with paged_server(model, "-c", 256, "-np", 4, "--context-shift") as server:
        answers = complete(server, asked, 40, n_keep=5)
        long = complete(server, asked, 700, n_keep=5)
        later = complete(server, stem, 12)
    assert [(answer["truncated"], answer["tokens"]) for answer in answers] == [(True, tokens) for tokens in expected]
    assert [answer["tokens_predicted"] for answer in long] == [700] * 3
    assert_stocks(model, [stem], [later], 12)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_slot_is_saved_and_restored_while_others_fill_the_pool(tiny_model, tmp_path, architecture):
    model, (mine, other) = tiny_model(architecture), prompts(200, 400)
    flags = ["--slot-save-path", tmp_path, "--context-shift"]
    with paged_server(model, *TIGHT, *flags) as server:
        first = complete(server, mine, 10, id_slot=0)
        with endless(server, other, id_slot=1, n_keep=380):
            assert server.ask("/slots/0?action=save", {"filename": "mine"})["n_saved"] == 209
            assert server.ask("/slots/0?action=erase", {})["n_erased"] == 209
            assert server.ask("/slots/2?action=restore", {"filename": "mine"})["n_restored"] == 209
            with pytest.raises(ServerError, match="Unable to restore"):
                server.ask("/slots/3?action=restore", {"filename": "missing"})
            asked = [*mine, *first["tokens"], 1, 2]
            second = complete(server, asked, 10, id_slot=2, priority=1000)
            assert server.metrics()["preemptions_total"] > 0
    assert second["timings"]["cache_n"] == 209
    assert_stocks(model, [asked], [second], 10)


def test_every_action_that_waits_for_a_slot_runs_before_the_next_request_takes_it(tiny_model, tmp_path):
    flags = ["-c", 256, "-np", 1, "--slot-save-path", tmp_path, "--context-shift"]
    with ThreadPoolExecutor(4) as pool, paged_server(tiny_model(), *flags) as server:
        server.timeout_seconds = 60
        with endless(server, prompts(200)[0], n_keep=190):
            saves = [pool.submit(server.ask, "/slots/0?action=save", {"filename": name}) for name in "abc"]
            later = pool.submit(complete, server, [1], 1)
            wait_until(server, requests_deferred=4)
        assert [save.result()["n_saved"] > 190 for save in saves] == [True] * 3
        assert later.result()["tokens_predicted"] == 1


def test_a_higher_priority_preempts_a_lower_and_passes_it_in_the_queue(tiny_model):
    first, second = prompts(400, 400)
    with ThreadPoolExecutor(2) as pool, paged_server(tiny_model(), "-c", 512, "-np", 2, "--context-shift") as server:
        with endless(server, first, n_keep=380):
            assert complete(server, second, priority=1000)["tokens_predicted"] == 12
            assert server.metrics()["preemptions_total"] == 1
        with endless(server, first[:9], id_slot=0):
            low = pool.submit(complete, server, second, id_slot=0)
            wait_until(server, requests_deferred=1)
            high = pool.submit(complete, server, [*second, 1], id_slot=0, priority=1000, cache_salt="fresh")
            wait_until(server, requests_deferred=2)
        assert low.result()["tokens_evaluated"] + 1 == high.result()["tokens_evaluated"]
        assert server.ask("/slots")[0]["n_prompt_tokens"] == 400 + 11  # The slot shows the request that ran last.


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_client_that_leaves_while_preempted_frees_what_was_swapped(tiny_model, architecture):
    first, second = prompts(1000, 1900)
    flags = ["-c", 2048, "-np", 2, "--context-shift", "--swa-full"]
    with paged_server(tiny_model(architecture), *flags) as server:
        with contextlib.ExitStack() as leaving:
            leaving.enter_context(endless(server, first, n_keep=900))
            with endless(server, second, n_keep=1880, priority=1000) as events:
                # By then the request has filled the pool, and nothing more is swapped out.
                assert len(list(itertools.islice(events, 600))) == 600
                held = wait_until(server, requests_waiting=1)["swap_bytes"]
                leaving.close()
                left = wait_until(server, requests_waiting=0, requests_processing=1)["swap_bytes"]
        wait_until(server, blocks_used=0)
    token_bytes = 256  # A token takes at least this much in either model.
    assert held - left > 800 * token_bytes


def test_past_the_queues_limit_the_answer_is_503_with_retry_after(tiny_model):
    flags = ["-c", 256, "-np", 1, "--kv-queue", 1, "--context-shift"]
    with ThreadPoolExecutor(1) as pool, paged_server(tiny_model(), *flags) as server:
        with endless(server, [1]):
            with server.open("/tokenize", {"content": ""}) as response:
                assert response.getheader("Retry-After") is None
            waiting = pool.submit(complete, server, [[2], [3], [4]])
            wait_until(server, requests_waiting=3)
            for streams in (False, True):
                with server.open("/completion", body([5], 1, stream=streams)) as response:
                    assert (response.status, response.getheader("Retry-After")) == (503, "1")
                    assert "--kv-queue" in json.load(response)["error"]["message"]
        assert len(waiting.result()) == 3
        assert server.metrics()["requests_refused_total"] == 2


def test_a_client_that_leaves_the_queue_is_never_computed(tiny_model):
    with paged_server(tiny_model(), "-c", 256, "-np", 1, "--context-shift") as server:
        with endless(server, [1]), contextlib.closing(server.connect()) as connection:
            connection.request("POST", "/completion", json.dumps(body(prompts(100)[0], 5)))
            wait_until(server, requests_waiting=1)
            connection.close()
            wait_until(server, requests_waiting=0)
        assert wait_until(server, requests_processing=0)["prompt_tokens_total"] == 1


def test_1024_slots_serve_1024_answers_at_once(tiny_model):
    """A target for the time between tokens would let the first answers end before the last start, on a busy machine."""
    asked = prompts(*[3] * 1024)
    with paged_server(tiny_model(), "-c", 16384, "-np", 1024, "--kv-watermark", 0, "--kv-target-tbt", 0) as server:
        answers = complete(server, asked, 6)
        assert server.metrics()["requests_running_peak"] == 1024
    assert_stocks(tiny_model(), asked[::64], answers[::64], 6)


@pytest.mark.parametrize("pooling", ["mean", "last"])
def test_embeddings_wait_their_turn(tiny_model, pooling):
    asked, flags = prompts(200, 150, 100, 200), ["--embeddings", "--pooling", pooling, "-c", 256]
    with local_server("-m", tiny_model(), "-np", 1, *flags) as stock:
        expected = stock.ask("/v1/embeddings", {"input": asked})["data"]
    with paged_server(tiny_model(), "-np", 4, *flags) as server:
        given = server.ask("/v1/embeddings", {"input": asked})["data"]
    for ours, stocks in zip(given, expected, strict=True):
        assert ours["embedding"] == pytest.approx(stocks["embedding"], abs=2e-3)


def test_it_schedules_again_after_sleeping_and_its_counters_go_on(tiny_model):
    def counters():
        return {name: value for name, value in server.metrics().items() if name.endswith(("_total", "_peak"))}

    with paged_server(tiny_model(), *TIGHT, "--sleep-idle-seconds", 1) as server:
        complete(server, CROWD, 200)
        before = counters()
        eventually(lambda: server.ask("/props")["is_sleeping"])
        assert counters() == before
        answers = complete(server, CROWD, 200)
        after = counters()
    for name in ("preemptions_total", "swapped_out_bytes_total", "op_runs_total"):
        assert after[name] == 2 * before[name] > 0
    assert_stocks(tiny_model(), CROWD, answers, 200)


@pytest.mark.parametrize("route", ["/completion", "/v1/completions", "/v1/chat/completions"])
@pytest.mark.parametrize("limit", ["n_predict", "context"])
def test_a_stream_that_ends_at_a_limit_sends_what_it_held_back_for_a_stop_string(tiny_model, route, limit):
    def text_in(part):
        choice = (part.get("choices") or [part])[0]
        return choice.get("text") or choice.get("delta", choice.get("message", choice)).get("content") or ""

    request = body("x" * 180, 6 if limit == "n_predict" else -1, messages=[{"role": "user", "content": "x" * 180}])
    if "chat" in route:
        del request["prompt"]
    with paged_server(tiny_model(), "--kv-exact", "-c", 256) as server:
        whole = text_in(server.ask(route, request))
        assert len(whole) >= 6
        events = server.stream(route, request | {"stop": [whole[-3:] + "never"]})
        assert "".join(map(text_in, events)) == whole


def test_held_back_text_is_sent_though_the_last_character_is_unfinished(tiny_model):
    request = {"prompt": "a", "n_predict": 2, "grammar": 'root ::= "xé"', "stop": ["xy"]}
    with paged_server(tiny_model(), *TIGHT) as server:
        events = list(server.stream("/completion", request))
    assert ("".join(event["content"] for event in events), events[-1]["stop_type"]) == ("x", "limit")


@pytest.mark.parametrize("flags", [["-b", 4], ["-ub", 4], ["-ub", 4, "--embeddings"]], ids=str)
def test_a_batch_that_is_smaller_than_the_slots_does_not_abort(tiny_model, flags):
    with paged_server(tiny_model(), "-c", 512, "-np", 8, *flags) as server:
        answers = complete(server, CROWD, 5)
    assert_stocks(tiny_model(), CROWD, answers, 5)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["--kv-block-size", 24], "a power of two up to 256"),
        (["--kv-watermark", "1.5"], "from 0 to 1"),
        (["--kv-watermark", "0.1x"], "from 0 to 1"),
        (["-c", 256, "-np", 300], "less than a token for each of -np 300"),
        (["--kv-swap", -2], "it is -2 but must be from 0"),
        (["--kv-queue", 10**6], "must be from 0 to 16384"),
        (["--kv-snapshots", -2], "it is -2 but must be from 0"),
    ],
    ids=str,
)
def test_a_bad_flag_is_refused_with_its_cause(tiny_model, flags, cause):
    with pytest.raises(ServerError, match=cause), local_server("-m", tiny_model(), "--kv-paged", *flags):
        pass


def test_a_bad_field_is_refused_with_its_cause(tiny_model):
    bad = {"priority": [1001, -1001, 0.5, "high", 2**63], "cache_salt": ["", 7, "x" * 1025]}
    with paged_server(tiny_model(), *TIGHT) as server:
        for field, values in bad.items():
            for value in values:
                with pytest.raises(ServerError, match=f"400.*{field} must be"):
                    complete(server, [1], **{field: value})
        assert complete(server, [1], priority=None, cache_salt=None)["tokens_predicted"] == 12
