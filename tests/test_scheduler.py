import random

import pytest

import ggml_paged
from ggml_paged import Cache, Scheduler
from storage import Storage


def next_token(tokens):
    """A made-up model, whose answer depends on every token that it reads."""
    return hash(tuple(tokens)) % 1000


def run_alone(prompt, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(tokens))
    return tokens[len(prompt) :]


class Runtime:
    def __init__(self, blocks, block_size=16, **options):
        self.cache = Cache(blocks, block_size)
        self.storage = Storage(self.cache)
        self.scheduler = Scheduler(self.cache, **options)
        self.submit = self.scheduler.submit
        self.results = {}

    def step(self):
        chunks = self.scheduler.next_step()
        for chunk in chunks:
            self.storage.append(chunk.sequence, chunk.tokens)
        if chunks:
            sampled = [next_token(self.storage.read(chunk.sequence)) for chunk in chunks if chunk.samples]
            self.results |= {result.request: result for result in self.scheduler.commit(sampled)}
        return [(chunk.request, len(chunk.tokens)) for chunk in chunks]

    def finish(self):
        while self.step():
            pass
        self.cache.check()
        assert self.cache.stats().used_blocks == 0
        return {request: result.tokens for request, result in self.results.items()}


def test_a_long_prompt_is_computed_in_chunks_beside_the_decoding_ones():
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
    for _ in range(6):
        runtime.submit(range(20), 2)
    assert len(runtime.step()) == admitted


def test_a_prompt_is_admitted_only_if_all_of_it_fits():
    runtime = Runtime(4, batch_tokens=20)
    first = runtime.submit(range(17), 3)
    runtime.submit(range(40), 1)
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
    runtime = Runtime(2)
    runtime.submit(range(16), 2)
    runtime.submit(range(15), 4)
    runtime.finish()
    assert runtime.scheduler.stats() == ggml_paged.SchedulerStats(
        waiting=0,
        running=0,
        peak_running=2,
        peak_used_blocks=2,
        steps=5,
        prefill_tokens=16 + 15 + 15,
        generated_tokens=6,
        preemptions=1,
    )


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


def test_after_10000_requests_every_block_is_free():
    runtime = Runtime(16, block_size=4)
    for i in range(10_000):
        runtime.submit([i] * (1 + i % 7), 1 + i % 3)
    assert len(runtime.finish()) == 10_000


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
            prompt = [draw.randrange(1000) for _ in range(draw.randint(1, 30))]
            max_tokens = draw.randint(1, 65 - len(prompt))
            expected[runtime.submit(prompt, max_tokens)] = run_alone(prompt, max_tokens)
        unfinished = sorted(expected.keys() - runtime.results.keys())
        if unfinished and draw.random() < 0.03:
            aborted = unfinished.pop(draw.randrange(len(unfinished)))
            runtime.scheduler.abort(aborted)
            del expected[aborted]
        step = runtime.step()
        assert [request for request, _ in step] == unfinished[: max(1, len(step))]
        assert sum(length for _, length in step) <= budget
        runtime.cache.check()
    assert runtime.finish() == expected
    assert runtime.scheduler.stats().preemptions > 0
