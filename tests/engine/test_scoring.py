"""Tests `Engine.score` and prompt log-probabilities, against the logits of every position."""

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine, Score
from serving import prompts
from tiny_models import END_OF_TEXT

CONTEXT, OTHER, *CHOICES = prompts(203, 5, 1, 2, 9, 30)


def all_logprobs(engine, tokens):
    """Returns [position, token], from a run that reuses nothing."""
    rows = {}
    engine.generate([tokens], 1, on_logits=lambda _, position, logits: rows.update({position: logits}))
    logits = np.array([rows[position] for position in range(len(tokens))], np.float64)
    return logits - np.logaddexp.reduce(logits, axis=1, keepdims=True)


def assert_right(engine, pairs, scores):
    for (context, continuation), score in zip(pairs, scores, strict=True):
        rows = all_logprobs(engine, context + continuation)[len(context) - 1 : -1]
        assert score.token_logprobs == pytest.approx(rows[range(len(rows)), continuation], abs=1e-4)
        assert score.logprob == pytest.approx(sum(score.token_logprobs))
        assert score.is_greedy == (rows.argmax(axis=1).tolist() == continuation)


@pytest.mark.parametrize(("architecture", "slack"), [("llama", 0), ("gemma3", 16), ("lfm2", 16), ("qwen35", 16)])
def test_a_context_is_computed_once_for_all_its_continuations(tiny_model, architecture, slack):
    pairs = [(context, choice) for choice in CHOICES for context in (CONTEXT, OTHER)]
    with Engine(tiny_model(architecture), 2048, exact=True, threads=1, batch_tokens=50) as engine:
        scores = engine.score(pairs)
        stats = engine.stats()
        assert_right(engine, pairs, scores)
    least = len(CONTEXT) + len(OTHER) - 2 + 2 * sum(map(len, CHOICES))
    assert least <= stats.prefill_tokens <= least + slack * len(pairs)
    assert (stats.used_blocks, stats.op_runs > 0) == (0, True)


def test_a_continuation_that_is_cached_is_still_scored_and_the_greedy_one_is_recognised(tiny_model):
    with Engine(tiny_model(), 2048, exact=True, threads=1) as engine:
        greedy = engine.generate([CONTEXT], 40, ignore_eos=True)[0].tokens
        pairs = [(CONTEXT, greedy), (CONTEXT, [*greedy[:-1], greedy[-1] ^ 1]), (CONTEXT, [greedy[0] ^ 1, *greedy[1:]])]
        scores = engine.score(pairs)
        assert_right(engine, pairs, scores)
    assert [score.is_greedy for score in scores] == [True, False, False]


def test_a_prompt_that_is_preempted_is_scored_once(tiny_model):
    first, second = prompts(100, 140, seed=2)
    with Engine(tiny_model(), 256, 2, exact=True, threads=1, batch_tokens=3) as engine:
        done = engine.generate([first, second], 60, ignore_eos=True, prompt_logprobs=2, n=2)
        assert engine.stats().preemptions > 0
        rows = all_logprobs(engine, second)[:-1]
    assert done[3].prompt_logprobs == done[2].prompt_logprobs
    assert [token.token for token in done[2].prompt_logprobs] == second[1:]
    assert [token.logprob for token in done[2].prompt_logprobs] == pytest.approx(rows[range(139), second[1:]], abs=1e-4)
    assert [list(token.top) for token in done[2].prompt_logprobs] == np.argsort(-rows)[:, :2].tolist()
    assert (len(done[2].tokens), done[2].logprobs) == (60, [])


def test_text_is_tokenized_as_a_whole_and_either_part_may_be_empty(tiny_model):
    with Engine(tiny_model(), 256, exact=True, threads=1) as engine:
        by_text = engine.score([("a~", "~b"), ("", "ab"), ([97], "b"), ("a", "")])
        by_tokens = engine.score([([97], [257, 98]), ([END_OF_TEXT], [97, 98]), ([97], [98])])
    assert by_text == [*by_tokens, Score(0.0, [], True)]


@pytest.mark.parametrize(
    ("bad", "cause"), [("ab", "pairs"), (([1], [999]), "outside the vocabulary"), (([1] * 300, [2]), "the pool holds")]
)
def test_a_bad_pair_is_named_and_no_pair_runs(tiny_model, bad, cause):
    with Engine(tiny_model(), 256, threads=1) as engine:
        with pytest.raises(ggml_paged.Error, match=f"prompt 2: .*{cause}"):
            engine.score([([1], [2]), ([1], [3]), bad])
        assert (engine.stats().steps, engine.stats().waiting) == (0, 0)
