"""Tests that an answer that ends with "stop" satisfies its JSON schema, and that any other schema is refused."""

import datetime
import enum
import ipaddress
import json
import random
import re
import uuid
from typing import Annotated, Literal

import jsonschema
import pydantic
import pytest

from ggml_paged import Engine, InvalidArgumentError
from ggml_paged._server import ServerError
from serving import body, paged_server
from tiny_models import END_OF_TEXT, write_tiny_model

# These biases make a random model close its strings and lists soon, and try escapes and surrogates.
BIASES = {**dict.fromkeys(b'"', 20), **dict.fromkeys(b"\\u", 14), **dict.fromkeys(b"]},-0dD8c", 10), END_OF_TEXT: 12}
BIASES |= dict.fromkeys(b" \n\t", -8)


@pytest.fixture(scope="module")
def engine(tiny_model):
    with Engine(tiny_model(), 8192, threads=1) as opened:
        yield opened


def checked_answers(engine, schema, count=8, max_tokens=60, **options):
    """Returns the values of the answers that stopped, each of which satisfies the schema."""
    done = engine.generate("a", max_tokens, 4.0, n=count, seed=0, json_schema=schema, **options)
    validator = jsonschema.Draft202012Validator(schema, format_checker=jsonschema.Draft202012Validator.FORMAT_CHECKER)
    texts = [completion.text for completion in done if completion.finish_reason == "stop"]
    for text in texts:
        assert validator.is_valid(json.loads(text)), (schema, text)
    return list(map(json.loads, texts))


def random_pattern(chance, depth=0):
    atoms = ["a", "b", "-", "é", "\\.", "\\x41", "[a-c]", "[0-9é]", '[^"\\\\\\x00-\\x1f]', "[a\\-z]", "[+-]"]
    atoms += [".", "\\d", "\\w", "\\s", "\\D", "\\W", "\\S", "[^a]", "[ -~]", "[^\\w.]", "[\\d\\s]", "[^\\S]", "\\/"]
    atoms += chance.choices(['"', "\\\\", "\\n", "(?=a)", "$"], k=1)
    parts = []
    for _ in range(chance.randint(1, 3)):
        is_group = depth < 2 and chance.random() < 0.2
        atom = f"({random_pattern(chance, depth + 1)})" if is_group else chance.choice(atoms)
        quantifier = chance.choice(["", "", "", "", "?", "*", "+", "{2}", "{1,2}", "{0}", "+?"])
        parts.append(atom + ("" if atom == "$" else quantifier) + ("|" if chance.random() < 0.1 else ""))
    return "".join(parts)


def random_schema(chance, depth=0):
    """Returns a schema of one kind, which sometimes has keywords of another kind as well."""
    names = ["a", "b", "ab", "a_b", "date_time", "decimal_part", "*", ""]
    values = [None, True, 0, 1, 1.0, 2.5, "a", "bc", [1], {"a": 1}]

    def inner():
        return random_schema(chance, depth + 1)

    def some(share=0.4, **keywords):
        return {name: make() for name, make in keywords.items() if chance.random() < share}

    def bound():
        return chance.choice([chance.randint(-12, 12), chance.randint(-1200, 1200), 100, 105, 2.5, -0.5])

    def count():
        return chance.randint(0, 3)

    def several():
        return [inner() for _ in range(chance.randint(1, 3))]

    def an_object():
        properties = {name: inner() for name in chance.sample(names[: chance.choice([3, 3, 8])], count())}
        required = [name for name in names if chance.random() < (0.6 if name in properties else 0.01)]
        closed = some(additionalProperties=lambda: chance.choice([False, False, True, inner()]))
        return {"type": "object", "required": required} | ({"properties": properties} if properties else {}) | closed

    def a_string():
        pattern = some(pattern=lambda: f"^{random_pattern(chance)}$") | some(
            0.1, format=lambda: chance.choice(["date", "email"])
        )
        return {"type": "string"} | pattern | some(0.1 if pattern else 0.5, minLength=count, maxLength=count)

    kinds = [
        lambda: {"type": chance.choice(["null", "boolean", "number", ["integer", "null"], ["string", "number"]])},
        lambda: {"type": "integer"} | some(0.3, minimum=bound, maximum=bound, exclusiveMinimum=bound),
        lambda: {"type": "integer"} | some(0.5, minimum=bound, exclusiveMaximum=bound),
        lambda: {"type": "number"} | some(0.7, exclusiveMinimum=count, minimum=lambda: -0.125, maximum=count),
        a_string,
        a_string,
        lambda: {"enum": chance.sample(values, 2)},
        lambda: {"const": chance.choice(values)},
        lambda: some(0.2, multipleOf=lambda: 2, uniqueItems=lambda: True, minProperties=count) | {"title": "a"},
    ]
    if depth < 2:
        kinds += [an_object] * 3 + [
            lambda: {"type": "array"} | some(items=inner, minItems=count, maxItems=count),
            lambda: {"prefixItems": several()} | some(0.2, items=inner, minItems=count, maxItems=count),
            lambda: {chance.choice(["anyOf", "oneOf", "allOf"]): several()},
            lambda: {chance.choice(["oneOf", "allOf"]): [an_object(), an_object()]},
            lambda: {"$ref": f"#/$defs/{chance.choice(['A', 'A_a', 'B'])}"},
        ]
    schema = chance.choice(kinds)()
    if chance.random() < 0.15:
        schema |= chance.choice(kinds)()
    if chance.random() < 0.1:
        schema.pop("type", None)
    if depth == 0:
        schema["$defs"] = {name: random_schema(chance, 2) for name in ("A_a", "B")}
        schema["$defs"]["A"] = {"properties": {"a": random_schema(chance, 2)}, "required": ["a"]}
    return schema


@pytest.mark.parametrize("schemas", [300, pytest.param(6000, marks=pytest.mark.slow)])
def test_a_random_schema_is_satisfied_or_refused(engine, schemas):
    answered = refused = 0
    for seed in range(schemas):
        try:
            answered += bool(checked_answers(engine, random_schema(random.Random(seed)), logit_bias=BIASES))
        except InvalidArgumentError:
            refused += 1
    assert answered > schemas / 3
    assert refused > schemas / 10


class Colour(enum.Enum):
    RED = "red"
    GREEN = "green"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(9, gt=0, le=9)


class Dog(pydantic.BaseModel, extra="forbid"):
    kind: Literal["dog"]
    friend: "Dog | None" = None


class Owner(pydantic.BaseModel):
    """Someone with a pet."""

    name: str = pydantic.Field(min_length=1, max_length=5, description="A name.", examples=["Al"])
    code: str = pydantic.Field(pattern=r"^[A-Z]{2}-[0-9]+$")
    colour: Colour = pydantic.Field(Colour.RED, description="A colour.")
    pet: Annotated[Cat | Dog, pydantic.Field(discriminator="kind")]
    age: pydantic.NonNegativeInt | None
    place: tuple[float, bool]
    tags: list[str] = pydantic.Field(max_length=2)
    counts: dict[str, int]
    date_time: datetime.datetime
    key: uuid.UUID
    site: pydantic.AnyUrl


def test_pydantics_usual_schema_is_followed(engine):
    assert checked_answers(engine, Owner.model_json_schema(), 16, 400, logit_bias=BIASES)


def holding(**properties):
    return {"type": "object", "properties": properties, "required": list(properties)}


INTEGER, TEXT = {"type": "integer"}, {"type": "string"}


@pytest.mark.parametrize(
    "schema",
    [
        {"allOf": [{"$ref": "#/definitions/A"}], "description": "a", "definitions": {"A": {"enum": ["x", "y"]}}},
        {"allOf": [holding(a=INTEGER), holding(b={"type": "null"})]},
        {"oneOf": [INTEGER, TEXT, {"const": None}]},
        {"type": "object", "oneOf": [holding(a=INTEGER), holding(b=INTEGER)]},
        {"type": ["string", "null"], "maxLength": 2, "$id": "a", "x-order": 1},
        {"type": "string", "const": "a", "enum": ["a"]},
        {"type": "integer", "minimum": 0, "maximum": 2**63 - 1},
        {"type": "object", "additionalProperties": True},
        holding(a=INTEGER) | {"additionalProperties": True},
        holding(a=TEXT) | {"additionalProperties": INTEGER},
        holding(date_time={"enum": ["now"]}, then={"format": "date"}),
        holding(a=INTEGER | {"minimum": 1900}),
        holding(a=INTEGER | {"exclusiveMaximum": 0}),
        {"type": "number", "minimum": 0, "maximum": 1},
        {"type": ["number", "null"], "exclusiveMinimum": -0.1, "exclusiveMaximum": 0.015},
        {"type": "number", "minimum": 0, "maximum": 10},
        TEXT | {"maxLength": 5000},
        {"type": "array", "items": {"type": "null"}, "maxItems": 5000},
        *({"pattern": p} for p in (r"^\d{5}$", r"^\w+\s\S$", "^.+$", "^[^a]$", r"^a\.?$", "^é*$")),
    ],
    ids=json.dumps,
)
def test_a_schema_that_the_grammar_enforces_is_accepted(engine, schema):
    assert checked_answers(engine, schema, 16, logit_bias=BIASES)


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        ("date", datetime.date),
        ("time", datetime.time),
        ("date-time", pydantic.AwareDatetime),
        ("ipv4", ipaddress.IPv4Address),
        ("ipv6", ipaddress.IPv6Address),
        ("uuid4", pydantic.UUID4),
        ("email", Annotated[str, pydantic.Field(pattern=r"^[^@]+@[^@]+\.[A-Za-z]+$")]),
        ("hostname", Annotated[str, pydantic.Field(pattern=r"^[A-Za-z0-9.-]+$")]),
        ("uri", Annotated[str, pydantic.Field(pattern=r"^[a-z0-9]+://\S+$")]),
        ("duration", Annotated[str, pydantic.Field(pattern=r"^P(\d+[YMDW])*(T(\d+[HMS])+)?$")]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_string_has_its_format(engine, name, kind):
    values = checked_answers(engine, TEXT | {"format": name}, 16, 200, logit_bias=BIASES)
    assert pydantic.TypeAdapter(list[kind]).validate_python(values)


@pytest.mark.parametrize(("digits", "rare"), [(b"029", "-02-29"), (b"0134", "-31")])
def test_a_date_is_in_the_calendar(engine, digits, rare):
    favoured = dict.fromkeys(digits, 100)
    done = engine.generate("a", 20, 20.0, n=600, seed=0, json_schema={"format": "date"}, logit_bias=favoured)
    dates = [datetime.date.fromisoformat(json.loads(completion.text)) for completion in done]
    assert any(str(date).endswith(rare) for date in dates)


REFUSED = [
    ("format", TEXT | {"format": "regex"}),
    ("format", TEXT | {"format": "date", "pattern": "^a$"}),
    ("format", {"format": "date", "anyOf": [TEXT]}),
    ("minimum", {"type": "number", "minimum": 0, "maximum": 100}),
    ("minimum", {"type": "number", "minimum": 0.25}),
    ("multipleOf", INTEGER | {"multipleOf": 2}),
    ("maximum", INTEGER | {"maximum": 2**64 - 1}),
    ("exclusiveMinimum", INTEGER | {"minimum": 0, "exclusiveMinimum": 5}),
    ("uniqueItems", {"type": "array", "uniqueItems": True}),
    ("minItems", {"minItems": 1}),
    ("minItems", {"prefixItems": [TEXT], "minItems": 2}),
    ("prefixItems", {"prefixItems": [TEXT], "items": INTEGER}),
    ("minLength", TEXT | {"minLength": 2001}),
    ("maxLength", TEXT | {"maxLength": 2, "pattern": "^a+$"}),
    ("maxLength", TEXT | {"maxLength": 2, "format": "date"}),
    *(("pattern", {"pattern": p}) for p in ("a", r"^\p{L}$", '^"$', "^a+?$", "^a{3000}$")),
    ("required", {"type": "object", "required": ["a"]}),
    ("oneOf", {"oneOf": [holding(a=TEXT, b=TEXT), holding(a=TEXT) | {"additionalProperties": True}]}),
    ("oneOf", {"oneOf": [INTEGER, {"type": "number"}]}),
    ("allOf", {"allOf": [TEXT, {"maxLength": 1}]}),
    ("properties", {"anyOf": [holding(a=TEXT)], "properties": {"b": TEXT}}),
    ("maxLength", {"enum": ["abc"], "maxLength": 1}),
    ("type", TEXT | {"enum": [1]}),
    ("not", {"not": TEXT}),
    ("maxlength", TEXT | {"maxlength": 1}),
    ("$ref", {"$ref": "#/$defs/absent"}),
]


@pytest.mark.parametrize(("keyword", "schema"), REFUSED, ids=json.dumps)
def test_a_refusal_names_the_keyword_and_its_place(engine, keyword, schema):
    with pytest.raises(InvalidArgumentError, match=re.escape(f'"{keyword}" at #/properties/x cannot be enforced: ')):
        engine.generate("a", json_schema=holding(x=schema))


@pytest.mark.parametrize(
    "schema",
    [
        holding(a={"$ref": "#/$defs/猫"}, b={"$ref": "#/$defs/犬"}) | {"$defs": {"猫": {"const": 1}, "犬": TEXT}},
        holding(a={"$ref": "#/$defs/A"}, b={"$ref": "#/$defs/A_x"})
        | {"$defs": {"A": holding(x={"const": 1}), "A_x": TEXT}},
        holding(integral_part={"const": "a"}, b=INTEGER),
    ],
)
def test_names_that_the_converter_would_confuse_are_refused(engine, schema):
    with pytest.raises(InvalidArgumentError, match=r"confuses it with|rename the property"):
        engine.generate("a", json_schema=schema)


@pytest.mark.parametrize("options", [{"stop": ["b", '"']}, {"stop_token_ids": list(b'b"')}], ids=str)
def test_only_the_end_of_the_json_stops_an_answer(engine, options):
    assert checked_answers(engine, {"const": "abc"}, 1, logit_bias={END_OF_TEXT: 100}, **options) == ["abc"]


def test_an_escaped_surrogate_pair_is_one_character(engine):
    escapes = dict.fromkeys(b'\\ud8c"', 100)
    values = checked_answers(engine, TEXT | {"minLength": 2, "maxLength": 2}, 128, logit_bias=escapes)
    assert max("".join(values).encode()) >= 0xF0


def test_an_answer_that_no_token_can_continue_is_cut_short(tmp_path):
    with Engine(write_tiny_model(tmp_path / "ascii.gguf", "llama", ascii_only=True), 256, threads=1) as ascii_only:
        for options in ({"json_schema": {"const": "aé"}}, {"grammar": r'root ::= "\"aé"'}):
            (done,) = ascii_only.generate("a", 20, **options)
            assert (done.text, done.finish_reason) == ('"a', "length")


def test_the_server_refuses_the_same_schemas_but_not_those_of_tools(tiny_model):
    bad, cause = holding(x={"type": "number", "minimum": 0.25}), r"400.*minimum.* at #/properties/x cannot be enforced"
    chat = {"messages": [{"role": "user", "content": "a"}], **body("", 4), "max_tokens": 4}
    del chat["prompt"]
    with paged_server(tiny_model(), "-c", 1024, "-t", 1) as server:
        for route, request in (
            ("/completion", body("a", 4, json_schema=bad)),
            ("/v1/completions", body("a", 4, json_schema=bad)),
            ("/v1/chat/completions", chat | {"json_schema": bad}),
            ("/v1/chat/completions", chat | {"response_format": {"type": "json_object", "schema": bad}}),
            (
                "/v1/chat/completions",
                chat | {"response_format": {"type": "json_schema", "json_schema": {"schema": bad}}},
            ),
            ("/v1/responses", {"input": "a", "text": {"format": {"type": "json_schema", "name": "a", "schema": bad}}}),
        ):
            with pytest.raises(ServerError, match=cause):
                server.ask(route, request)
        for fields, ignored in (
            ({"json_schema": TEXT, "grammar": 'root ::= "a"'}, "not both"),
            ({"response_format": {"type": "json_object"}}, "applies only to chats"),
        ):
            with pytest.raises(ServerError, match=f"400.*{ignored}"):
                server.ask("/completion", body("a", 4, **fields))
        good = body("a", 9, json_schema={"const": "abc"}, ignore_eos=False, logit_bias=[], stop=["b"])
        assert server.ask("/completion", good)["content"] == '"abc"'
        good |= {"messages": chat["messages"], "max_tokens": 40, "n_predict": 40, "logit_bias": [[ord('"'), 100]]}
        assert server.ask("/v1/chat/completions", good)["choices"][0]["message"]["content"] == '"abc"'
        tools = [{"type": "function", "function": {"name": "f", "description": "f", "parameters": bad}}]
        assert server.ask("/v1/chat/completions", chat | {"tools": tools})["usage"]["completion_tokens"] == 4


def test_every_route_of_the_server_follows_a_rewritten_schema_past_the_servers_stop_strings(tiny_model):
    schema = holding(x={"type": "number", "minimum": 0.25, "maximum": 0.75}, y={"pattern": r"^\d\.$"})
    options = {"max_tokens": 200, "temperature": 0, "logit_bias": [[ord("{"), 100], [ord(" "), -20], [ord("\n"), -20]]}
    chat = {"messages": [{"role": "user", "content": "a"}], **options}
    form = {"type": "json_schema", "schema": schema}
    with paged_server(tiny_model(), "-c", 1024, "-t", 1, "-r", ".") as server:
        texts = [server.ask("/completion", {"prompt": "a", "json_schema": schema, **options})["content"]]
        for fields in ({"json_schema": schema}, {"response_format": form}):
            texts.append(server.ask("/v1/chat/completions", chat | fields)["choices"][0]["message"]["content"])
        for fields in ({"output_config": {"format": form}}, {"output_format": form}):
            texts.append(server.ask("/v1/messages", chat | fields)["content"][0]["text"])
        for text in texts:
            jsonschema.validate(json.loads(text), schema)
        for fields, cause in (
            ({"response_format": {"type": "json_schema", "json_schema": schema}}, "has no schema"),
            ({"response_format": form, "json_schema": TEXT}, "not both"),
        ):
            with pytest.raises(ServerError, match=f"400.*{cause}"):
                server.ask("/v1/chat/completions", chat | fields)


def test_a_schema_on_the_servers_command_line_is_enforced_or_refused(tiny_model, tmp_path):
    share = json.dumps({"type": "number", "minimum": 2, "maximum": 3})
    (tmp_path / "schema.json").write_text(share)
    for flags in (["-j", share], ["--json_schema_file", tmp_path / "schema.json"]):
        with paged_server(tiny_model(), "-c", 256, *flags) as server:
            for seed in range(10):
                answer = server.ask("/completion", {"prompt": "a", "n_predict": 50, "seed": seed, "stop": ["2", "3"]})
                assert 2 <= json.loads(answer["content"]) <= 3
    unique = json.dumps({"type": "array", "uniqueItems": True})
    with pytest.raises(ServerError, match="uniqueItems"), paged_server(tiny_model(), "-j", unique):
        pass
