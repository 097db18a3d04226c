"""Answers that follow a regex, a list of choices or a pydantic class; and wrong keywords."""

import re
from typing import Literal

import pydantic
import pytest

from ggml_paged import Engine, InvalidArgumentError

PROMPTS = [f"Prompt {i}" for i in range(12)]


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model(), 4096, exact=True) as opened:
        yield opened


@pytest.mark.parametrize(
    "regex", [r"\d{3}-\d{2,4}", r"^(yes|no|)$", r'"[^"\n]{1,5}"\n\\', r"é{2}[β-ω]\$", r"(?:a|bc)?.{2}\s\w", r"a|b$"]
)
@pytest.mark.parametrize("temperature", [0, 1.5])
def test_an_answer_matches_its_regex(engine, regex, temperature):
    answers = engine.generate(PROMPTS, 40, temperature, regex=regex, seed=0)
    assert [a.text for a in answers if a.finish_reason != "stop" or not re.fullmatch(regex, a.text)] == []


def test_an_answer_is_one_of_the_choices(engine):
    choices = ["a+b", 'say "é"', "two\nlines", "^", "$", "(x|y)", "back\\", "# -~&", "\v\f"]
    assert {a.text for a in engine.generate("a", 20, 50, n=200, seed=0, choices=choices)} == set(choices)


def test_a_greedy_answer_under_a_grammar_takes_the_best_token_that_is_allowed(engine):
    for prompt in PROMPTS:
        (answer,) = engine.generate(prompt, 1, regex="[k-m]", logprobs=258)
        assert answer.tokens[0] == next(token for token in answer.logprobs[0].top if chr(token) in "klm")


class Part(pydantic.BaseModel):
    stars: int = pydantic.Field(ge=1, le=5, description="How good it is.")


class Label(pydantic.BaseModel):
    kind: Literal["good", "bad"]
    part: Part


class Impossible(pydantic.BaseModel):
    flag: bool

    @pydantic.field_validator("flag")
    @classmethod
    def refuse(cls, _):
        raise ValueError("never")


def test_a_schema_gives_its_value_and_a_class_an_instance(engine):
    (instance,), (value,) = (engine.generate("a", 200, json_schema=s) for s in (Label, Label.model_json_schema()))
    assert (instance.parsed, value.parsed) == (Label.model_validate_json(instance.text), instance.parsed.model_dump())
    assert engine.generate("a", 3, json_schema=Label)[0].parsed is None
    (refused,) = engine.generate("a", 200, json_schema=Impossible)
    assert (refused.finish_reason, refused.parsed) == ("stop", None)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"regex": "a(?=b)"}, "the regex cannot be followed: a group must start"),
        ({"regex": r"(a)\1"}, r"escape \\1"),
        ({"regex": "a", "grammar": 'root ::= "a"'}, "only one of"),
        ({"choices": "ab"}, "choices must be a list of strings"),
        ({"choices": []}, "choices must be a list of strings"),
        ({"json_schema": int}, "no pydantic class"),
    ],
)
def test_a_constraint_that_cannot_be_followed_is_refused(engine, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.generate("a", **options)


@pytest.mark.parametrize(
    ("method", "arguments", "wrong", "right"),
    [
        ("generate", ["a"], "max_new_tokens", "max_tokens"),
        ("generate", ["a"], "onstep", "on_step"),
        ("generate_each", ["a"], "repetition_penalty", "repeat_penalty"),
        ("stream", ["a"], "temp", "temperature"),
        ("astream", ["a"], "topk", "top_k"),
        ("chat", [[]], "response_format", "json_schema"),
        ("chat_prompt", [[]], "tool", "tools"),
        ("score", [[]], "salt", "cache_salt"),
        ("beam_search", ["a"], "beam_width", "width"),
        ("embed", ["a"], "normalise", "normalize"),
        ("map", [[], "{a}"], "system_prompt", "system"),
        ("__init__", ["a"], "n_ctx", "kv_tokens"),
    ],
)
def test_a_wrong_keyword_names_the_nearest_right_one(engine, method, arguments, wrong, right):
    with pytest.raises(InvalidArgumentError, match=f"no option '{wrong}': did you mean '{right}'"):
        getattr(engine, method)(*arguments, **{wrong: 1})
