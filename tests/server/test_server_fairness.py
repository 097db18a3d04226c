"""Who waits for whom in llama-server, counted in steps, and the histograms of latency."""

import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import local_server
from serving import assert_stocks, complete, endless, eventually, paged_server, prompts, wait_until
from tiny_models import write_full_lora

ENDLESS = ("--context-shift", "-c", 4096, "-np", 6, "-t", 1)


def write_adapters(model, folder, dtype):
    return [write_full_lora(folder / f"{seed}.gguf", model, seed, dtype=dtype) for seed in range(2)]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_a_short_prompt_ends_before_the_long_one_that_came_first(tiny_model, architecture):
    asked = prompts(1500, 20)
    with paged_server(tiny_model(architecture), "-c", 2048, "-np", 2, "-b", 64) as server:
        body = {"prompt": asked, "n_predict": 1, "logit_bias": [[65, 100]]}
        order = [event["index"] for event in server.stream("/completion", body) if event["stop"]]
        answers = complete(server, asked, 5, cache_prompt=False)
    assert order == [1, 0]
    assert_stocks(tiny_model(architecture), asked, answers, 5)


@pytest.mark.parametrize(("target", "first_chunk"), [(0, 1023), (1, 31), (-1, 31)])
def test_with_a_target_a_prompt_beside_a_stream_starts_with_a_small_chunk(tiny_model, target, first_chunk):
    """Later chunks depend on the times of the steps. test_token_budget.cpp covers those."""
    body = {"prompt": prompts(2000)[0], "n_predict": 1, "logit_bias": [[65, 100]], "return_progress": True}
    with paged_server(tiny_model(), *ENDLESS, "-b", 1024, "--kv-target-tbt", target) as server, endless(server, [1]):
        done = [event.get("prompt_progress", {}).get("processed") for event in server.stream("/completion", body)]
    assert next(filter(None, done)) == first_chunk


@pytest.mark.parametrize(("dtype", "shares_batches"), [("F16", True), ("Q8_0", False)])
def test_adapters_share_a_batch_or_take_turns(tiny_model, tmp_path, dtype, shares_batches):
    adapters, asked = write_adapters(tiny_model(), tmp_path, dtype), prompts(20, 30)
    with paged_server(tiny_model(), *ENDLESS, "--lora", ",".join(map(str, adapters))) as server:

        def ask(index):
            return complete(server, asked[index], 100, lora=[{"id": index, "scale": 0.5}])

        with endless(server, [1], lora=[{"id": 0, "scale": 0}]), ThreadPoolExecutor(2) as pool:
            answers = list(pool.map(ask, range(2)))
        wait_until(server, requests_processing=0)
        metrics = server.metrics()
        assert ("take turns" not in server.log()) == shares_batches
    # With turns, no step has a token of more than one request.
    assert (metrics["inter_token_latency_seconds_count"] > metrics["n_decode_total"] + 150) == shares_batches
    for adapter, prompt, answer in zip(adapters, asked, answers, strict=True):
        assert_stocks(tiny_model(), [prompt], [answer], 100, lora=adapter, lora_scale=0.5)


def test_a_request_with_two_adapters_gets_stocks_probabilities_beside_others(tiny_model, tmp_path):
    flags = ["--lora", ",".join(map(str, write_adapters(tiny_model(), tmp_path, "F32"))), *ENDLESS]

    def logprobs(server, scales):
        lora = [{"id": index, "scale": scale} for index, scale in enumerate(scales)]
        answer = complete(server, prompts(40)[0], 1, lora=lora, n_probs=1, logit_bias=[[65, 100]])
        return answer["completion_probabilities"][0]["top_logprobs"][0]["logprob"]

    scales = [(1, 0.5), (1, 0), (0, 0.5)]
    with local_server("-m", tiny_model(), *flags) as stock:
        right = [logprobs(stock, pair) for pair in scales]
    with paged_server(tiny_model(), *flags) as server, endless(server, [1], lora=[{"id": 1, "scale": 1}]):
        assert [logprobs(server, pair) for pair in scales] == pytest.approx(right, abs=0.02)
    assert min(abs(right[0] - other) for other in right[1:]) > 0.05


def test_the_histograms_count_each_request_and_token_and_outlast_a_sleep(tiny_model):
    with paged_server(tiny_model(), "-c", 512, "-np", 2, "--sleep-idle-seconds", 1) as server:
        complete(server, prompts(30, 40, 50), 7)
        eventually(lambda: server.ask("/props")["is_sleeping"])
        complete(server, [1], 1, n=2)
        text, metrics = server.text("/metrics"), server.metrics()
    expected = {"time_to_first_token_seconds": 5, "inter_token_latency_seconds": 18, "request_queue_time_seconds": 4}
    for name, count in expected.items():
        assert f"# TYPE llamacpp:kv_paged_{name} histogram\n" in text
        buckets = re.findall(rf'^llamacpp:kv_paged_{name}_bucket{{le="(.*)"}} (\d+)$', text, re.MULTILINE)
        bounds, counts = [float(bound) for bound, _ in buckets], [int(count) for _, count in buckets]
        assert (bounds, counts) == (sorted(bounds), sorted(counts))
        assert (bounds[-1], counts[-1], metrics[f"{name}_count"]) == (float("inf"), count, count)
    assert 0 < metrics["request_queue_time_seconds_sum"] < metrics["time_to_first_token_seconds_sum"]


def test_more_answers_than_there_are_idle_slots_wait_for_no_stream_and_stay_the_same(tiny_model):
    (prompt,) = prompts(40)
    options = {"n": 4, "temperature": 1, "seed": 3}
    with paged_server(tiny_model(), "--kv-exact", "-c", 2048, "-np", 4, "--context-shift") as server:
        together = complete(server, prompt, **options)
        with endless(server, [1]):
            apart = complete(server, prompt, **options)
    assert [(a["index"], a["tokens"]) for a in apart] == [(a["index"], a["tokens"]) for a in together]
    assert len({tuple(answer["tokens"]) for answer in together}) == 4


def test_a_request_of_many_prompts_takes_one_place_in_the_queue(tiny_model):
    flags = ["-c", 1024, "-np", 1, "--kv-queue", 2, "--context-shift"]
    with paged_server(tiny_model(), *flags) as server, ThreadPoolExecutor(2) as clients:
        with endless(server, [1]):
            many = clients.submit(complete, server, prompts(*[5] * 50), 1)
            wait_until(server, requests_waiting=50)
            second = clients.submit(complete, server, [2], 1)
            wait_until(server, requests_waiting=51)
        assert (len(many.result()), len(second.result()["tokens"])) == (50, 1)
