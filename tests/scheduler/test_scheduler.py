"""Tests admission, chunked prefill, preemption, priorities, forks and drafts, on a made-up model."""

import random
import time

import pytest

import ggml_paged
from ggml_paged import Scheduler
from runtime import Runtime, run_alone


def test_chunked_prefill_of_a_long_prompt_runs_beside_decode():
    runtime = Runtime(32, batch_tokens=10)
    short, long = runtime.submit([1, 2], 9), runtime.submit(range(25), 9)
    assert [runtime.step() for _ in range(4)] == [
        [(short, 2), (long, 8)],
        [(short, 1), (long, 9)],
        [(short, 1), (long, 8)],
        [(short, 1), (long, 1)],
    ]


def test_a_request_joins_as_soon_as_another_ends():
    runtime = Runtime(32, max_sequences=2)
    a, b, c = runtime.submit([1], 1), runtime.submit([2], 5), runtime.submit([3], 5)
    assert [runtime.step(), runtime.step()] == [[(a, 1), (b, 1)], [(b, 1), (c, 1)]]


@pytest.mark.parametrize(("watermark", "admitted"), [(0.0, 5), (0.25, 4), (1.0, 1)])
def test_admission_leaves_the_watermark_free_but_never_idles(watermark, admitted):
    runtime = Runtime(10, watermark=watermark)
    for i in range(6):
        runtime.submit(range(i, i + 20), 2)
    assert len(runtime.step()) == admitted


def test_a_prompt_is_admitted_only_if_all_of_it_fits():
    runtime = Runtime(4, batch_tokens=20)
    first = runtime.submit(range(17), 3)
    runtime.submit(range(1, 41), 1)
    assert runtime.step() == [(first, 17)]


def test_in_4_blocks_two_requests_of_3_finish_and_one_of_5_is_refused_at_once():
    runtime = Runtime(4)
    prompts = [list(range(10)), list(range(50, 60))]
    ids = [runtime.submit(prompt, 38) for prompt in prompts]
    with pytest.raises(ggml_paged.TooLargeError, match="needs 80 tokens of KV but the pool holds 64"):
        runtime.submit(range(70), 11)
    assert runtime.finish() == {i: run_alone(prompt, 38) for i, prompt in zip(ids, prompts, strict=True)}
    assert runtime.scheduler.stats().preemptions == 1


def test_a_request_may_take_the_whole_pool():
    runtime = Runtime(2, watermark=0.5)
    request = runtime.submit(range(30), 3)
    assert runtime.finish() == {request: run_alone(range(30), 3)}


def test_a_stop_token_ends_a_request_but_not_from_its_prompt():
    runtime = Runtime(4)
    answer = run_alone([7], 9)
    stopped, unstopped = runtime.submit([7], 9, [7, answer[3]]), runtime.submit([7], 9, [7])
    assert runtime.finish() == {stopped: answer[:4], unstopped: answer}
    assert [runtime.results[i].finish_reason for i in (stopped, unstopped)] == ["stop", "length"]


def test_statistics_count_a_recomputed_prompt_again():
    runtime, start = Runtime(2), time.monotonic()
    runtime.submit(range(16), 2)
    runtime.submit(range(15), 4)
    runtime.finish()
    stats = runtime.scheduler.stats()
    assert (stats.waiting, stats.running, stats.peak_running, stats.peak_used_blocks) == (0, 0, 2, 2)
    assert (stats.steps, stats.prefill_tokens, stats.generated_tokens, stats.preemptions) == (5, 16 + 15 + 15, 6, 1)
    assert (stats.prompt_tokens, stats.first_tokens, stats.hit_rate) == (31, 2, 0)
    # These bounds hold at any speed: in each step a request waits for a token, and neither request outlasts the test.
    waited, elapsed = 2 * stats.time_to_first_token + 4 * stats.time_per_token, time.monotonic() - start
    assert waited == pytest.approx(stats.first_token_seconds + stats.later_token_seconds)
    assert 0 < stats.step_seconds < waited < 2 * elapsed
    assert 0 < stats.scheduling_seconds < elapsed
    assert min(stats.first_token_seconds, stats.later_token_seconds) > 0


def test_an_abort_between_chunks_or_while_waiting_releases_everything_once():
    runtime = Runtime(8, batch_tokens=20)
    running, waiting = runtime.submit(range(50)), runtime.submit(range(50))
    runtime.step()
    for request in (running, waiting):
        runtime.scheduler.abort(request)
        with pytest.raises(ggml_paged.NotFoundError, match=f"no request {request}"):
            runtime.scheduler.abort(request)
    assert runtime.finish() == {}


def test_a_cancelled_step_loses_no_request():
    runtime = Runtime(8)
    ids = [runtime.submit([i], 6) for i in range(3)]
    runtime.step()
    half_done = runtime.scheduler.next_step()[0]
    runtime.storage.append(half_done.sequence, [999])
    runtime.scheduler.cancel_step()
    assert runtime.finish() == {i: run_alone([i], 6) for i in ids}


def test_calls_out_of_order_are_refused_and_the_step_stays_open():
    runtime = Runtime(4)
    scheduler, request = runtime.scheduler, runtime.submit([1, 2], 1)
    with pytest.raises(ggml_paged.Error, match="no step is open"):
        scheduler.commit([])
    (chunk,) = scheduler.next_step()
    for call in (scheduler.next_step, lambda: scheduler.abort(request)):
        with pytest.raises(ggml_paged.Error, match="while a step is open"):
            call()
    with pytest.raises(ggml_paged.Error, match="holds 0 tokens where the step expects 2"):
        scheduler.commit([5])
    runtime.cache.append(chunk.sequence, 2)
    with pytest.raises(ValueError, match="2 tokens were given but 1 chunks sample"):
        scheduler.commit([5, 6])
    assert scheduler.commit([5]) == [ggml_paged.Result(request, [5], "length", 0)]


@pytest.mark.parametrize(("prompt", "max_tokens", "cause"), [([], 1, "prompt is empty"), ([1], 0, "max_tokens is 0")])
def test_a_request_for_nothing_is_refused(prompt, max_tokens, cause):
    with pytest.raises(ValueError, match=cause):
        Runtime(1).submit(prompt, max_tokens)


def test_a_scheduler_needs_the_cache_to_itself():
    runtime = Runtime(2)
    with pytest.raises(ValueError, match="already has a scheduler"):
        Scheduler(runtime.cache)
    runtime.cache.append(99, 1)
    request = runtime.submit(range(20), 1)
    with pytest.raises(ggml_paged.PoolFullError, match="sequences that the scheduler did not start"):
        runtime.step()
    runtime.cache.free(99)
    assert runtime.finish() == {request: run_alone(range(20), 1)}


def test_closing_a_scheduler_gives_its_blocks_back():
    runtime = Runtime(2)
    runtime.submit(range(20), 5)
    runtime.step()
    runtime.scheduler.close()
    assert runtime.cache.stats().used_blocks == 0


def test_after_10000_requests_every_block_is_free_or_cached():
    runtime = Runtime(16, block_size=4)
    for i in range(10_000):
        runtime.submit([i] * (1 + i % 7), 1 + i % 3)
    assert len(runtime.finish()) == 10_000
    runtime.cache.append(99, 16 * 4)


@pytest.mark.parametrize("seed", range(12))
def test_under_pressure_the_oldest_always_advances_and_each_request_gets_its_own_answer(seed):
    draw = random.Random(seed)
    budget, block_size = draw.choice([7, 40, 500]), draw.choice([1, 4, 16])
    runtime = Runtime(
        64 // block_size, block_size, batch_tokens=budget, max_sequences=6, watermark=draw.choice([0, 0.1])
    )
    expected = {}
    for _ in range(300):
        if draw.random() < 0.3:
            prompt = [draw.randrange(10**9) for _ in range(draw.randint(1, 30))]
            max_tokens = draw.randint(1, 65 - len(prompt))
            expected[runtime.submit(prompt, max_tokens)] = run_alone(prompt, max_tokens)
        unfinished = sorted(expected.keys() - runtime.results.keys())
        if unfinished and draw.random() < 0.03:
            aborted = unfinished.pop(draw.randrange(len(unfinished)))
            runtime.scheduler.abort(aborted)
            del expected[aborted]
        step = runtime.step()
        assert [request for request, _ in step[:1]] == unfinished[:1]
        assert step == sorted(step)
        assert sum(length for _, length in step) <= budget
        runtime.cache.check()
    assert runtime.finish() == expected
    assert runtime.scheduler.stats().preemptions > 0


def test_a_higher_priority_goes_first_and_preempts_a_lower_priority():
    runtime = Runtime(8, max_sequences=1)
    low = runtime.submit(range(40), 9)
    runtime.step()
    runtime.submit([2], 1)
    high = runtime.submit([1], 2, priority=1)
    assert [runtime.step() for _ in range(3)] == [[(high, 1)], [(high, 1)], [(low, 9)]]
    assert runtime.finish()[low] == run_alone(range(40), 9)


def test_a_long_request_ends_under_a_steady_stream_of_short_ones_of_high_priority():
    runtime = Runtime(4, max_sequences=1, ageing_steps=10)
    long = runtime.submit(range(40), 20)
    for step in range(200):
        if long in runtime.results:
            break
        runtime.submit([step], 1, priority=5)
        runtime.step()
    # The long request waits 10 steps for each level of priority, and then takes one step for each token.
    assert step == 5 * 10 + 20
    assert runtime.results[long].tokens == run_alone(range(40), 20)


def test_a_fork_computes_only_what_it_does_not_share_with_its_parent():
    runtime = Runtime(8)
    parent = runtime.submit(range(20), 9)
    children = [runtime.submit([*range(19), last], 9, parent=parent) for last in (19, 77)]
    assert [runtime.step(), runtime.step()] == [[(parent, 20)], [(parent, 1), (children[0], 1), (children[1], 1)]]
    assert runtime.cache.stats().used_blocks == 4
    same = run_alone(range(20), 9)
    assert runtime.finish() == {parent: same, children[0]: same, children[1]: run_alone([*range(19), 77], 9)}


def test_a_kept_request_can_be_forked_until_it_is_aborted_or_evicted():
    runtime = Runtime(4)
    kept = runtime.submit(range(10), 1, keep=True)
    runtime.step()
    child = runtime.submit(range(11), 1, parent=kept, keep=True)
    assert runtime.step() == [(child, 1)]
    runtime.scheduler.abort(child)
    assert runtime.cache.stats().used_blocks == 1
    large = runtime.submit(range(100, 160), 2)
    assert runtime.finish()[large] == run_alone(range(100, 160), 2)


@pytest.mark.parametrize("right", [0, 2, 5])
def test_wrong_drafts_are_rolled_back(right):
    runtime = Runtime(8, block_size=4)
    answer = run_alone(range(6), 12)
    request = runtime.submit(range(6), 12)
    runtime.step()
    runtime.scheduler.set_draft(request, answer[1 : 1 + right] + [-5] * (5 - right))
    assert runtime.step() == [(request, 6)]
    assert runtime.cache.length(0) == 7 + right
    assert runtime.finish() == {request: answer}
    assert (runtime.scheduler.stats().steps, runtime.scheduler.stats().accepted_tokens) == (12 - right, right)


def test_accepted_drafts_end_at_a_stop_token_and_at_a_stop_that_the_runtime_asks_for():
    runtime = Runtime(8)
    answer = run_alone([7], 9)
    first, second = runtime.submit([7], 9, [answer[3]]), runtime.submit([7], 9)
    runtime.step()
    for request in (first, second):
        runtime.scheduler.set_draft(request, answer[1:])
    runtime.scheduler.stop_after(second, 3)
    assert runtime.finish() == {first: answer[:4], second: answer[:3]}
    assert runtime.results[second].finish_reason == "stop"


def test_under_a_window_a_request_may_be_longer_than_the_pool():
    runtime = Runtime(6, block_size=4, window=8, batch_tokens=8)
    request = runtime.submit(range(100), 50)
    assert runtime.finish() == {request: run_alone(range(100), 50, window=8)}
