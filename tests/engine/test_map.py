"""`Engine.map`: a prompt for each row of a table."""

import random
import sys

import datasets
import pandas
import polars
import pyarrow
import pydantic
import pytest

from ggml_paged import Engine, InvalidArgumentError, _progress
from ggml_paged._tables.order import prefix_order
from ggml_paged._tables.template import Template
from tiny_models import write_tiny_model

pytestmark = pytest.mark.filterwarnings("ignore:.* answers were cut off")

ROWS = [{"Title": "A {body}", "body": "one", "n": 1}, {"Title": None, "body": "two", "n": 2}]
TEMPLATE, PROMPTS = "{{{title}}}: {body} {n}", ["{A {body}}: one 1", "{}: two 2"]
KINDS = {
    "pandas": (lambda rows: pandas.DataFrame(rows, index=[7, 7]), lambda table: table.to_dict("list")),
    "polars": (polars.DataFrame, lambda table: table.to_dict(as_series=False)),
    "arrow": (pyarrow.Table.from_pylist, pyarrow.Table.to_pydict),
    "datasets": (datasets.Dataset.from_list, datasets.Dataset.to_dict),
    "rows": (list, lambda rows: {name: [row[name] for row in rows] for name in rows[0]}),
    "columns": (lambda rows: {name: [row[name] for row in rows] for name in rows[0]}, dict),
}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>"
    model = write_tiny_model(
        tmp_path_factory.mktemp("map") / "m.gguf", "llama", chat_template=template, ascii_only=True
    )
    with Engine(model, 1024, 2, exact=True) as opened:
        yield opened


def texts(completions):
    return [completion.text for completion in completions]


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_of_table_comes_back_with_its_answers(engine, kind):
    make, columns_of = KINDS[kind]
    answered = engine.map(table := make(ROWS), TEMPLATE, 5)
    assert (type(answered), list(columns_of(table))) == (type(table), ["Title", "body", "n"])
    assert list(columns_of(answered)) == ["Title", "body", "n", "answer"]
    assert columns_of(answered)["answer"] == texts(engine.chat([[{"role": "user", "content": p}] for p in PROMPTS], 5))


def test_a_prompt_may_be_plain_or_have_a_system_message(engine):
    for options, form in (({"chat": False}, "{}"), ({"system": "S"}, "<system>S<user>{}>")):
        answers = [row["answer"] for row in engine.map(ROWS, TEMPLATE, 5, **options)]
        assert answers == texts(engine.generate(list(map(form.format, PROMPTS)), 5))


class Label(pydantic.BaseModel):
    is_good: bool
    n: int = pydantic.Field(ge=1, le=5)


@pytest.mark.parametrize("kind", KINDS)
def test_a_schema_gives_typed_columns_that_overwrite_none_and_a_bad_row_loses_no_other(engine, kind):
    make, columns_of = KINDS[kind]
    with pytest.warns(UserWarning, match="column") as caught:
        columns = columns_of(engine.map(make([ROWS[0], ROWS[1] | {"body": "x" * 2000}]), "{body}", json_schema=Label))
    assert [(str(warning.message)[:30], warning.filename) for warning in caught] == [
        ("the table has a column 'n', so", __file__),
        ("1 of 2 rows have no answer: th", __file__),
    ]
    right = engine.chat([{"role": "user", "content": "one"}], json_schema=Label).parsed
    assert (columns["n"], columns["is_good"][0], columns["model_n"][0]) == ([1, 2], right.is_good, right.n)
    assert (columns["is_good"][1], "shorten it" in columns["error"][1]) == (None, True)


def test_an_answer_that_is_cut_off_is_counted(engine):
    with pytest.warns(UserWarning, match="2 of 2 answers were cut off"):
        engine.map(ROWS, "{body}", 2, ignore_eos=True)
    with pytest.warns(UserWarning, match="2 of 2 rows have no answer"):
        assert "raise max_tokens" in engine.map([{"a": 1}] * 2, "{a}", 2, json_schema=Label)[0]["error"]


def test_rows_that_share_a_document_run_together_and_keep_their_place_and_seed(engine):
    documents = ["".join(random.Random(i).choices("abcdef ", k=400)) for i in range(6)]
    rows = [{"document": document, "question": f"Why {i}?"} for i in range(4) for document in documents]
    prompts = [f"{row['document']} {row['question']}" for row in rows]

    def prefill_of(call):
        engine.trim(evict=True)
        before = engine.stats().prefill_tokens
        return call(), engine.stats().prefill_tokens - before

    right, in_given_order = prefill_of(lambda: texts(engine.generate(prompts, 4, 1.0, seed=3)))
    answered, reordered = prefill_of(lambda: engine.map(rows, "{document} {question}", 4, 1.0, seed=3, chat=False))
    assert [row["answer"] for row in answered] == right
    assert (reordered < 7 * 400, in_given_order > 18 * 400) == (True, True)


def test_rows_keep_their_order_unless_they_share_a_long_start():
    instruction, a, b = "i" * 500, "a" * 200, "b" * 200
    assert prefix_order([instruction + text for text in ("z", "a", "z", "m")]) == [0, 1, 2, 3]
    assert prefix_order([instruction + text for text in (b + a, a, b + b, "z", a, b + a)]) == [0, 5, 2, 1, 4, 3]


@pytest.mark.parametrize(
    ("table", "template", "options", "cause"),
    [
        (ROWS, "{titel}", {}, "did you mean 'Title'"),
        (ROWS, '{body} as {"a": 1}', {}, "write a brace that is text as {{"),
        (ROWS, "{body.__class__}", {}, "names the column 'body.__class__'"),
        (ROWS, "{body} }", {}, "a lone }"),
        (ROWS, "Hello", {}, "names no column"),
        (ROWS, "{body}", {"top_p": 7}, "top_p is 7"),
        (["a"], "{a}", {}, "the table is a list, but must be"),
        (pandas.DataFrame([[1, 2]], columns=["a", "a"]), "{a}", {}, "two columns are named 'a'"),
    ],
)
def test_a_call_that_no_row_could_answer_is_refused(engine, table, template, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.map(table, template, **options)


def test_cells_of_any_type_become_text():
    assert Template("{a}|{b}|{c}|{d}").fill([float("nan"), ["é", 1], 2.5, True]) == '|["é", 1]|2.5|True'


def test_an_empty_table_gets_its_column(engine):
    assert list(engine.map(pandas.DataFrame({"a": []}), "{a}").columns) == ["a", "answer"]
    assert engine.map([], "{a}") == []


def test_progress_shows_in_a_notebook_but_not_in_a_log(engine, monkeypatch, capsys):
    monkeypatch.setattr(_progress, "BAR_DELAY_SECONDS", 0)
    monkeypatch.setattr(_progress, "LOG_INTERVAL_SECONDS", 0)
    calls = {
        "Answering": (engine.map, ROWS, "{n}"),
        "Generating": (engine.generate, "a"),
        "Embedding": (engine.embed, "a"),
    }
    for is_notebook, wanted, shows in (
        (False, None, False),
        (False, True, True),
        (True, None, True),
        (True, False, False),
    ):
        if is_notebook:
            monkeypatch.setitem(sys.modules, "ipykernel", None)
        for label, (method, *arguments) in calls.items():
            method(*arguments, progress=wanted)
            assert (label in capsys.readouterr().err) == shows
