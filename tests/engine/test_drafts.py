"""The engine's drafts save steps, and change neither a greedy answer nor the distribution of a sampled one."""

import functools
import random
from collections import Counter

import numpy as np
import pytest

from ggml_paged import Engine, InvalidArgumentError
from ggml_paged._bench.random_models import RandomModel
from support import TAKES_ALL_MATMULS
from tiny_models import write_tiny_model

NEEDS_FUSED_OPS = pytest.mark.skipif(not TAKES_ALL_MATMULS, reason="needs our x86 kernels")
KINDS = ["llama", "gemma3", "qwen2vl", *(pytest.param(kind, marks=NEEDS_FUSED_OPS) for kind in ("qwen35", "mamba2"))]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """model(kind) is the path of a tiny model whose answers have few different tokens, so drafts are often right."""
    folder = tmp_path_factory.mktemp("drafts")

    @functools.cache
    def write(kind):
        if kind == "mamba2":
            return RandomModel("granitehybrid", 4, 64, 64, 2, 1, 32, vocabulary=160).write(folder)
        return write_tiny_model(folder / f"{kind}.gguf", kind, letters="abcd")

    return write


def prompt(seed, length=24):
    return random.Random(seed).choices(range(2, 128), k=length)


def drafts_in(engine, *arguments, **options):
    """Returns the drafted and the accepted tokens of a call, and its first answer."""
    before = engine.stats()
    tokens = engine.generate(*arguments, ignore_eos=True, **options)[0].tokens
    after = engine.stats()
    return after.drafted_tokens - before.drafted_tokens, after.accepted_tokens - before.accepted_tokens, tokens


@pytest.mark.parametrize("options", [{}, {"temperature": 0.7, "seed": 1, "repeat_penalty": 0.8}], ids=str)
@pytest.mark.parametrize("kind", KINDS)
def test_drafts_change_no_bit_in_exact_mode_and_the_right_ones_save_steps(model, kind, options):
    options = options | {"ignore_eos": True, "logprobs": 2}
    with Engine(model(kind), 1024, exact=True) as plain, Engine(model(kind), 1024, exact=True) as drafting:
        for seed in range(3):
            (expected,) = plain.generate([prompt(seed)], 100, draft_tokens=0, **options)
            guess = [token if i % 17 else 5 for i, token in enumerate(expected.tokens, 1)]
            assert drafting.generate([prompt(seed)], 100, prediction=guess, **options) == [expected]
            # The next turn starts from the snapshot of a state that has taken drafts.
            turn = [[*prompt(seed), *expected.tokens, 9]]
            assert drafting.generate(turn, 5, **options) == plain.generate(turn, 5, draft_tokens=0, **options)
        stats, without = drafting.stats(), plain.stats()
        drafting.check()
    assert without.drafted_tokens == 0 < stats.accepted_tokens < stats.drafted_tokens
    assert (stats.steps, stats.prefill_tokens) == (without.steps - stats.accepted_tokens, without.prefill_tokens)
    assert stats.steps < without.steps / 2


def test_several_requests_have_drafts_in_one_step(model):
    prompts = [prompt(seed, 6) * 4 for seed in range(3)]
    with Engine(model("llama")) as plain, Engine(model("llama")) as drafting:
        expected = plain.generate(prompts, 120, ignore_eos=True, draft_tokens=0)
        assert drafting.generate(prompts, 120, ignore_eos=True) == expected
        assert drafting.stats().steps < 100 < plain.stats().steps
        drafting.check()


def test_generate_takes_the_same_steps_in_every_run(model):
    def counts():
        with Engine(model("llama"), 1024) as engine:
            engine.generate([prompt(seed) for seed in range(4)], 150, ignore_eos=True, temperature=0.5, seed=0)
            return engine.stats().steps, engine.stats().drafted_tokens

    first = counts()
    assert [counts() for _ in range(3)] == [first] * 3
    assert first[1] > 0


def test_draft_tokens_limits_each_step(tiny_model):
    answer = list(range(60))
    with Engine(tiny_model(), 256) as engine:
        assert drafts_in(engine, [[99]], 60, forced_tokens=[answer], prediction=answer, draft_tokens=2)[:2] == (39, 39)


def test_an_answer_gives_drafts_only_to_its_own_salt(tiny_model):
    with Engine(tiny_model(), 256) as engine, Engine(tiny_model(), 256, prefix_cache=False) as uncached:

        def drafted(engine=engine, **options):
            return drafts_in(engine, [[99]], 60, forced_tokens=[list(range(60))], **options)[0]

        assert [drafted(share=False), drafted(cache_salt="a"), drafted(cache_salt="b"), drafted()] == [0] * 4
        assert [drafted(share=False), drafted(uncached), drafted(uncached)] == [0] * 3
        assert min(drafted(cache_salt="a"), drafted()) > 40


# No token of this text comes twice.
TEXT = "".join(map(chr, range(35, 91)))


@pytest.mark.parametrize("kind", ["llama", KINDS[3]])
@pytest.mark.parametrize(
    "rule",
    [
        {"grammar": f'root ::= [a-d]{{3}} "{TEXT[:30]}é" [a-d] "{TEXT[30:]}"'},
        {"choices": [f"a{TEXT}", f"b{TEXT}"]},
        {"json_schema": {"properties": {TEXT: {"type": "boolean"}}, "required": [TEXT], "additionalProperties": False}},
    ],
    ids=lambda rule: next(iter(rule)),
)
def test_a_grammars_forced_tokens_are_drafted_and_change_no_bit(model, kind, rule):
    options = {"temperature": 1, "seed": 1, "logprobs": 2, "share": False, **rule}
    with Engine(model(kind), 512, exact=True) as engine:
        expected = engine.generate([prompt(0)], 150, draft_tokens=0, **options)
        assert engine.generate([prompt(0)], 150, **options) == expected
        assert engine.stats().accepted_tokens > 45


def test_no_draft_is_one_that_the_grammar_forbids(tiny_model):
    """The prompt has the whole alphabet, of which the grammar allows every other letter."""
    answer, grammar = list(b"acegikmoqsuwy"), "root ::= [acegikmoqsuwy]+"
    with Engine(tiny_model(), 256) as engine:
        options = {"forced_tokens": [answer], "share": False}
        alphabets = [list(range(97, 123)) * 3]
        assert drafts_in(engine, alphabets, len(answer), **options)[0] > 0
        assert drafts_in(engine, alphabets, len(answer), grammar=grammar, **options)[0] == 0


def test_a_grammar_with_too_many_readings_is_left_out_of_the_drafts(tiny_model):
    def drafted(readings):
        rules = "".join(f'\nr{i} ::= [a-z]{{0,{i + 1}}} "{TEXT}"' for i in range(readings))
        grammar = f"root ::= {' | '.join(f'r{i}' for i in range(readings))}{rules}"
        return drafts_in(engine, [[99]], len(TEXT), forced_tokens=[list(TEXT.encode())], grammar=grammar, share=False)[
            0
        ]

    with Engine(tiny_model(), 256) as engine:
        assert drafted(100) == 0 < drafted(3)


def test_a_state_that_no_fused_op_computes_gets_no_drafts(model):
    with Engine(model("lfm2"), 256) as engine:
        answer = drafts_in(engine, [prompt(0)], 40)[2]
        assert drafts_in(engine, [prompt(0)], 40, prediction=answer)[0] == 0


def test_sampled_tokens_keep_their_frequencies_when_one_of_them_is_always_drafted(model):
    """Each second token is drawn in a step that has a draft for it, and is compared with the model's own odds."""
    start, options, draws = [*prompt(0), 97], {"temperature": 1, "ignore_eos": True, "share": False}, 1500
    with Engine(model("llama"), 256, 1) as engine:
        (likeliest,) = engine.generate([start], 3, ignore_eos=True, logprobs=258, draft_tokens=0)
        logits = likeliest.logprobs[1].top
        options |= {"prediction": likeliest.tokens}
        answers = [c.tokens for c in engine.generate([start] * draws, 3, seed=0, **options)]
        stats = engine.stats()
    seconds = Counter(tokens[1] for tokens in answers if tokens[0] == likeliest.tokens[0])
    assert stats.drafted_tokens >= seconds.total() > 300
    assert 0 < stats.accepted_tokens < stats.drafted_tokens
    odds = {token: np.exp(logit) for token, logit in logits.items()}
    for token in sorted(odds, key=odds.get)[-3:]:
        expected = seconds.total() * odds[token] / sum(odds.values())
        assert abs(seconds[token] - expected) < 3.5 * np.sqrt(expected * (1 - expected / seconds.total())) + 1


@pytest.mark.parametrize(
    ("prediction", "message"),
    [([5, 999], "token 999 at position 1 of the prediction"), (7, "the prediction"), ([1] * 999, "prediction")],
)
def test_a_bad_prediction_is_refused(tiny_model, prediction, message):
    with Engine(tiny_model(), 256) as engine, pytest.raises(InvalidArgumentError, match=message):
        engine.generate(["a"], prediction=prediction)
