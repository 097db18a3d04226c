"""Tests the options that limit or steer a completion, and options for single prompts."""

import json

import pytest

import ggml_paged
from ggml_paged import Engine
from tiny_models import END_OF_TEXT

A, B = b"AB"


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model(), 256, exact=True, threads=1) as opened:
        yield opened


def test_each_prompt_may_have_options_of_its_own(engine):
    own = [{"max_tokens": 3}, {}, {"temperature": 2.0, "seed": 7}, {"stop_token_ids": list(range(258))}]
    together = engine.generate([{"prompt": "abc", **options} for options in own], 9, ignore_eos=True)
    alone = [engine.generate("abc", **{"max_tokens": 9, "ignore_eos": True} | options)[0] for options in own]
    assert [c.tokens for c in together] == [c.tokens for c in alone]
    assert [len(c.tokens) for c in together] == [3, 9, 9, 1]


def test_without_max_tokens_the_pool_is_the_limit(engine):
    done = engine.generate(["a", "b" * 200], None, ignore_eos=True)
    assert [(len(c.tokens), c.finish_reason) for c in done] == [(256, "length"), (57, "length")]


@pytest.mark.parametrize("temperature", [0, 1])
def test_a_bias_forces_or_bans_a_token_but_not_its_logprob(engine, temperature):
    (plain,) = engine.generate("abc", 1, logprobs=258)
    (forced,) = engine.generate("abc", 4, temperature, logit_bias={str(A): 100}, logprobs=0)
    assert (forced.text, forced.logprobs[0].logprob) == ("AAAA", plain.logprobs[0].top[A])
    banned = dict.fromkeys(set(range(258)) - {B}, float("-inf"))
    assert engine.generate("abc", 4, temperature, logit_bias=banned)[0].text == "BBBB"


@pytest.mark.parametrize(
    ("options", "tokens", "text"),
    [
        ({"logit_bias": {END_OF_TEXT: 200, A: 100}}, [A, A, A, END_OF_TEXT], "AAA"),
        ({"logit_bias": {B: 200, A: 100}, "stop_token_ids": [B], "ignore_eos": True}, [A, A, A, B], "AAA"),
        ({"logit_bias": {A: 100}, "stop": "A"}, [A, A, A], "AA"),
        ({"grammar": 'root ::= "A"'}, [A, END_OF_TEXT], "A"),
    ],
    ids=["end of text", "stop token", "stop string", "a grammar's end wins"],
)
def test_nothing_stops_a_text_before_min_tokens(engine, options, tokens, text):
    (done,) = engine.generate("abc", 9, min_tokens=3, **options)
    assert (done.tokens, done.text, done.finish_reason) == (tokens, text, "stop")


def test_answers_follow_a_json_schema(engine):
    schema = {"type": "object", "properties": {"label": {"enum": ["yes", "no"]}}, "required": ["label"]}
    done = engine.generate(list("abcdef"), 100, 1.0, seed=0, json_schema=schema | {"additionalProperties": False})
    assert {json.loads(completion.text)["label"] for completion in done} == {"yes", "no"}


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"min_tokens": 17}, "min_tokens is 17"),
        ({"logit_bias": {999: 1}}, "logit_bias is outside the vocabulary"),
        ({"logit_bias": {1: float("nan")}}, "bias is nan"),
        ({"logit_bias": [1]}, "must map token ids"),
        ({"stop_token_ids": [-1]}, "stop_token_ids is outside the vocabulary"),
        ({"json_schema": "{"}, "json_schema cannot be followed"),
        ({"json_schema": {"type": "nothing"}}, "json_schema cannot be followed"),
        ({"json_schema": "[" * 100_000}, "nesting"),
        ({"json_schema": {}, "grammar": 'root ::= "a"'}, "not both"),
        ({"prompt_logprobs": -1}, "prompt_logprobs is -1"),
        ({"max_token": 1}, "no option 'max_token'"),
    ],
)
def test_a_bad_option_is_refused_with_its_cause(engine, options, cause):
    with pytest.raises(ggml_paged.Error, match=cause):
        engine.generate(["a", {"prompt": "b", **options}])
    assert engine.stats().waiting == 0
