"""Tests who gets a step's tokens: decoding requests first, then prompts by priority and length."""

import random

import pytest

from runtime import Runtime, run_alone

UNREACHABLE, GENEROUS = 1e-12, 1e6  # With these targets the steps do not depend on their times.


def prompt(first, length):
    return range(10_000 * first, 10_000 * first + length)


def test_a_short_prompt_overtakes_a_long_one_and_then_decodes_in_every_step():
    runtime = Runtime(128, batch_tokens=40)
    long = runtime.submit(prompt(1, 1000), 1)
    runtime.step()
    short = runtime.submit(prompt(2, 50), 3)
    assert [dict(runtime.step()) for _ in range(5)] == [
        {long: 10, short: 30},
        {long: 20, short: 20},
        {long: 39, short: 1},
        {long: 39, short: 1},
        {long: 40},
    ]
    assert runtime.finish() == {long: run_alone(prompt(1, 1000), 1), short: run_alone(prompt(2, 50), 3)}


def test_the_shortest_prompt_overtakes_first_and_one_of_similar_length_does_not():
    runtime = Runtime(256, batch_tokens=40)
    long, _, medium, short = (runtime.submit(prompt(i, n), 1) for i, n in enumerate((1000, 900, 100, 20)))
    assert dict(runtime.step()) == {long: 10, short: 20, medium: 10}


def test_a_long_prompt_that_is_mostly_cached_counts_as_short():
    runtime = Runtime(256, batch_tokens=40)
    runtime.submit(prompt(1, 960), 1)
    runtime.finish()
    long, follow_up = runtime.submit(prompt(2, 500), 1), runtime.submit(prompt(1, 970), 1)
    assert dict(runtime.step()) == {long: 30, follow_up: 10}


def test_a_long_prompt_finishes_under_a_steady_stream_of_short_ones():
    runtime = Runtime(256, batch_tokens=40)
    long = runtime.submit(prompt(0, 1000), 1)
    for step in range(1000 // 10):
        runtime.submit(prompt(step + 1, 35), 1)
        runtime.step()
    assert long in runtime.results


def test_others_pass_a_prompt_that_only_a_stream_keeps_out():
    runtime = Runtime(128, batch_tokens=2000)
    runtime.submit(prompt(1, 1200), 800)
    runtime.step()
    long, short = runtime.submit(prompt(2, 1200), 1), runtime.submit(prompt(3, 50), 1)
    for _ in range(34):
        runtime.step()
    assert list(runtime.results) == [short]
    assert long in runtime.finish()


@pytest.mark.parametrize(("answer", "preempts"), [(100, False), (600, True)])
def test_those_that_have_passed_a_prompt_do_not_keep_it_out(answer, preempts):
    """The long prompt fits beside the stream once the first request has ended."""
    runtime = Runtime(512, batch_tokens=8000)
    stream = runtime.submit(prompt(1, 1000), 2000)
    runtime.submit(prompt(2, 2000), 60)
    runtime.step()
    long = runtime.submit(prompt(3, 6000), 1)
    for step in range(340):
        if step % 20 == 0:
            runtime.submit(prompt(4 + step, 800), answer)
        runtime.step()
        if long in runtime.results:
            break
    assert long in runtime.results
    assert stream not in runtime.results
    assert (runtime.scheduler.stats().preemptions > 0) == preempts


@pytest.mark.parametrize(("head_start", "share"), [(1, 40), (12, 30)])
def test_a_higher_priority_takes_the_step_from_a_prompt_under_way_even_once_that_has_aged(head_start, share):
    runtime = Runtime(256, batch_tokens=40, ageing_steps=10)
    runtime.submit(prompt(1, 1000), 1)
    for _ in range(head_start):
        runtime.step()
    high = runtime.submit(prompt(2, 1000), 1, priority=1)
    assert dict(runtime.step())[high] == share
    assert (len(runtime.finish()), runtime.scheduler.stats().preemptions) == (2, 0)


def test_a_short_prompt_does_not_overtake_a_higher_priority():
    runtime = Runtime(128, batch_tokens=40)
    high = runtime.submit(prompt(1, 1000), 1, priority=1)
    runtime.submit(prompt(2, 5), 1)
    assert runtime.step() == [(high, 40)]


def test_an_overtaker_does_not_take_the_blocks_that_the_long_prompt_still_needs():
    runtime = Runtime(10, batch_tokens=40)
    long = runtime.submit(prompt(1, 140), 1)
    runtime.submit(prompt(2, 20), 1)
    assert runtime.step() == [(long, 40)]


def test_a_prefix_that_an_overtaken_prompt_is_computing_is_computed_once():
    runtime = Runtime(256, batch_tokens=40)
    for asked in (prompt(1, 1000), prompt(2, 100), prompt(1, 330), [*prompt(2, 96), 1]):
        runtime.submit(asked, 1)
    runtime.finish()
    assert runtime.scheduler.stats().prefill_tokens == 1000 + 100 + 10 + 1


@pytest.mark.parametrize(("target", "sizes"), [(None, {512}), (UNREACHABLE, {1, 32}), (GENEROUS, {1, 32, 512})])
def test_a_target_limits_prefill_only_while_a_request_decodes(target, sizes):
    runtime = Runtime(1024, target_tbt=target)
    stream = runtime.submit(prompt(1, 4), 20)
    runtime.step()
    runtime.submit(prompt(2, 15_000), 1)
    steps = [dict(runtime.step()) for _ in range(20)]
    assert [step.get(stream) for step in steps] == [1] * 19 + [None]
    assert ({sum(step.values()) for step in steps[:-1]}, sum(steps[-1].values())) == (sizes, 512)


@pytest.mark.parametrize("target", [-0.5, float("nan"), float("inf")])
def test_a_bad_target_is_refused(target):
    with pytest.raises(ValueError, match=f"target_tbt is {target}"):
        Runtime(4, target_tbt=target)


@pytest.mark.parametrize("seed", range(20))
def test_under_any_traffic_each_request_gets_its_own_answer_and_no_stream_stalls(seed):
    draw = random.Random(seed)
    budget, target = draw.choice([9, 40, 100]), draw.choice([None, UNREACHABLE, -1])
    runtime = Runtime(
        draw.choice([52, 200]), 4, batch_tokens=budget, max_sequences=8, target_tbt=target, ageing_steps=5
    )
    expected, decoding = {}, set()
    for _ in range(300):
        if draw.random() < 0.3:
            asked, tokens = prompt(draw.randrange(9), draw.randint(1, draw.choice([10, 180]))), draw.randint(1, 20)
            expected[runtime.submit(asked, tokens, priority=draw.choice([0, 0, 1]))] = run_alone(asked, tokens)
        before = runtime.scheduler.stats().preemptions
        step = dict(runtime.step())
        assert sum(step.values()) <= budget
        assert len(decoding - step.keys()) <= runtime.scheduler.stats().preemptions - before
        decoding = runtime.sampled - runtime.results.keys()
        runtime.cache.check()
    assert runtime.finish() == expected
