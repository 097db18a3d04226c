"""The formats that `ggml-paged generate` reads, and the options of a single record."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion

from ggml_paged import Engine, InvalidArgumentError
from ggml_paged._batches.checkpoint import digest_of
from ggml_paged._batches.prompt_file import read_prompts
from ggml_paged.cli import main
from tiny_models import write_tiny_model

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>"
CLEAN = [("1", "Name a tree, or two.", {"max_tokens": 3, "temperature": 0.5}), ("007", 'Say "é";\nstop', {})]
ROWS = [["id", "prompt", "max_tokens", "temperature"], ["1", CLEAN[0][1], "3", "0.5"], ["007", CLEAN[1][1], "", ""]]


def table(separator=",", header=ROWS[0], rows=ROWS[1:], end=""):
    def quoted(cell):
        return '"{}"'.format(cell.replace('"', '""')) if set(cell) & {*separator.strip(" "), '"', "\n"} else cell

    return "".join(separator.join(map(quoted, row)) + end + "\n" for row in [header, *rows])


def lines(records):
    return "".join(json.dumps(record) + "\n" for record in records)


RECORDS = [{"id": name, "prompt": prompt, **options} for name, prompt, options in CLEAN]
SPELLINGS = {
    "comma.csv": table(),
    "semicolon-and-decimal-comma.csv": table(";").replace("0.5", "0,5"),
    "tabs.tsv": table("\t"),
    "tabs-named-csv.CSV": table("\t"),
    "bars.csv": table("|"),
    "padded.csv": table(", "),
    "crlf-and-mark.csv": table().replace("\n", "\r\n").encode("utf-8-sig"),
    "old-mac.csv": table().replace("\n", "\r"),
    "unicode-text.txt": table("\t").encode("utf-16"),
    "no-mark.tsv": table("\t").encode("utf-16-le"),
    "letter-case.csv": table(header=["ID", " Prompt ", "Max Tokens", "TEMPERATURE"]),
    "another-name.csv": table(header=["id", "Question", "max_new_tokens", "temperature"]),
    "title.csv": "Prompt,,,\nExported on Monday,,,\n,,,\n" + table() + ",,,\n\n",
    "separator-line.csv": "sep=;\n" + table(";"),
    "empty-columns.csv": table(end=",,"),
    "float-column.csv": table().replace(",3,", ",3.0,"),
    "joined.csv": table(rows=ROWS[1:2]) + "\ufeff" + table(rows=ROWS[2:]),
    "markdown.csv": f"```csv\n{table()}```\n",
    "piped": "A title\n" + table(";"),
    "lines.jsonl": lines(RECORDS),
    "upper-case": lines({name.upper(): value for name, value in record.items()} for record in RECORDS),
    "array.json": json.dumps(RECORDS, indent=2),
    "array-on-a-line": json.dumps(RECORDS),
    "wrapped.json": json.dumps({"data": RECORDS}),
}


@pytest.fixture
def read(tmp_path):
    def records(name, content, *options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return read_prompts(str(tmp_path / name), *options).records

    return records


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_gives_the_same_records(read, name):
    records = read(name, SPELLINGS[name], None, None, ["max_tokens", "temperature"])
    assert [(r.ids["id"], r.content, r.options) for r in records] == CLEAN


@pytest.mark.parametrize(
    ("name", "content", "options", "prompts"),
    [
        ("a.csv", 'prompt\nHello, you\n"Two\nlines"\nprompt\n', (), ["Hello, you", "Two\nlines", "prompt"]),
        ("a.csv", "Questions\n\nPrompt\nOne; two\n", (), ["One; two"]),
        ("a.csv", "text,kind\nHello,prompt\n", (), ["Hello"]),
        ("a.csv", "review,text\nGood,Bad\n", (None, "Review"), ["Good"]),
        ("a.jsonl", '{"review": "Good", "prompt": "Bad"}', (None, "review"), ["Good"]),
        ("a.csv", "url,body\na.html,Good\n", (None, "body"), ["Good"]),
        ("a.csv", "A,title\nid,prompt\n1,Good\n", (None, "prompt"), ["Good"]),
        ("a.csv", '"Line\nbreak",prompt\n1,Good\n', (), ["Good"]),
        ("a.csv", "conversations\nA: Hi\n[1]\n", (None, "conversations"), ["A: Hi", "[1]"]),
        ("a.json", '{"review": "Good", "tags": ["a", "b"]}', (None, "review"), ["Good"]),
        ("a.csv", "One, two\n", ("text",), ["One, two"]),
        ("a.txt", "Be clear, prompt, and be kind to all\nYes, no, maybe\n", (), None),
        ("prose", "Summarise this, text, now\nHello\nAgain\n", (), None),
        ("a.txt", "Hello, my name is\nWell, then\nOnce\n", (), None),
        ("a.csv", "sep=;\nquestion\nOne\n", (), ["One"]),
        ("a.json", '["One", "Two"]', (), ["One", "Two"]),
        ("a.jsonl", "[1, 2]", (), [[1, 2]]),
        ("a.csv", "text\nA\n\nprompt\nB\n", (), ["A", "prompt", "B"]),
        ("a.csv", "sep=;\ntext\nprompt\nB\n", (), ["prompt", "B"]),
        ("a.csv", "word\napple\n\ncontent\nfig\n", (None, "word"), ["apple", "content", "fig"]),
        ("a.tsv", 'id\ttext\n1\t"""Long"\n2\the is 6"\n', (), ['"Long', 'he is 6"']),
        ("a.tsv", 'id\ttext\n1\t"if a:\n\tb()"\n', (), ["if a:\n\tb()"]),
        ("a.json", '{"name": "set", "prompts": ["a", "b"]}', (), ["a", "b"]),
        ("a.json", '{"name": "set", "tags": ["a", "b"]}', (None, "tags"), ["a", "b"]),
        ("a.json", '{"train": [{"question": "a"}]}', (), ["a"]),
        ("a.jsonl", '{"text": "a"}\n{"Text": "b", "tags": []}', (), ["a", "b"]),
        ("piped", '{"question": "a", "answer": "7"}', (), ["a"]),
        ("a.jsonl", '{"prompt": "a", "text": "b", "input": "c"}', (), ["a"]),
    ],
)
def test_the_right_text_is_taken_for_the_prompt(read, name, content, options, prompts):
    assert [record.content for record in read(name, content, *options)] == (prompts or content.splitlines())


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.csv", "review,stars\nGood,5\n", "no header has a column named 'prompt'; the first row is 'review,stars'"),
        ("a.csv", "question,text\na,b\n", "'question' or 'text': choose with --column"),
        ("a.csv", "prompt,Prompt\na,b\n", "two columns are named 'prompt'"),
        ("a.csv", 'id,prompt\n1,a\n2,"b\n3,c\n', "line 3: a quote is out of place"),
        ("a.csv", "review,kind\nGood,text\nBad,image\n", "line 2 has the cell 'text', but a row above it could be"),
        ("a.csv", "delivery\nlate\nprompt\nlate\n", "line 3 has the cell 'prompt'"),
        ("a.csv", "id,prompt\n1,a\nprompt,id\nb,2\n", "line 3 repeats the header in another order"),
        ("piped", "review,stars\nGood,5\nBad,1\n", "looks like a table with the header 'review,stars'"),
        ("a.txt", lines(RECORDS), "looks like JSON Lines: add --format json or --format text"),
        ("a.csv", "word\napple\n\ncontent\nfig\n", "line 4 has the cell 'content', but a row above it could be"),
        ("a.csv", "Input\n\nprompt\nfig\n", "line 3 has the cell 'prompt', but a row above it could be"),
        ("a.tsv", 'id\ttext\n1\t"Long\n2\tfine\n3\the is 6"\n4\tok\n', "lines 2 to 4 could each be a row"),
        ("a.tsv", 'text\tid\n"Long\t1\n\nhe is 6"\t2\n', "lines 2 to 4 could each be a row"),
        ("a.json", '{"name": "set", "tags": ["a", "b"], "text": "hello"}', "in 'text' or in the list 'tags'"),
        ("a.json", '{"name": "set", "tags": ["a", "b"]}', "its list 'tags' may not be the prompts"),
        ("a.jsonl", '{"question": "a", "input": "b"}', "'input' or 'question': choose with --column"),
        ("a.csv", "id,prompt\n", "holds no prompts"),
        ("a.xlsx", b"PK\3\4 and so on", "save it as CSV"),
        ("a.json", '[\n{"prompt": "a"},\n]', "line [23]: not JSON"),
    ],
)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_cause(read, name, content, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        read(name, content)


def test_a_bad_row_keeps_its_id_and_loses_no_other(read):
    rows = b'id,prompt,max_tokens,\na,one, two,3\nb,caf\xe9,3\nc,x,many\nd,x,"1,000"\ne,fine,2\n'
    causes = ["4 cells but the header has 3", "not valid utf-8", "must be a whole number", "thousands", "fine"]
    records = read("a.csv", rows, None, None, ["max_tokens"])
    assert [(r.place, r.ids["id"]) for r in records] == [(f"line {n}", name) for n, name in enumerate("abcde", 2)]
    assert [cause in str(record.content) for record, cause in zip(records, causes, strict=True)] == [True] * 5


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(
        tmp_path_factory.mktemp("chat") / "chat.gguf", "llama", chat_template=TEMPLATE, ascii_only=True
    )


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, 512, exact=True) as opened:
        yield opened


@pytest.fixture
def generate(model, tmp_path):
    def run(content, *options, name="in.jsonl"):
        (tmp_path / name).write_text(content)
        files = ["--prompts", str(tmp_path / name), "-o", str(tmp_path / "out")]
        status = main(["generate", "-m", str(model), *files, "-n", "5", "--exact", "--ignore-eos", *options])
        written = (tmp_path / "out").read_text() if (tmp_path / "out").exists() else ""
        return status, [json.loads(line) for line in written.splitlines()]

    return run


def test_ids_come_back_and_a_records_options_apply(generate, engine):
    own = {"max_tokens": 9, "temperature": 2, "seed": 4}
    status, (first, second, bad) = generate(
        lines([{"custom_id": 1, "prompt": "a", **own}, {"id": "b", "prompt": "a"}, {"id": 3}])
    )
    assert (status, first["custom_id"], second["id"], bad["id"], bad["finish_reason"]) == (2, 1, "b", 3, "error")
    assert first["tokens"] == engine.generate("a", ignore_eos=True, **own)[0].tokens
    assert second["tokens"] == engine.generate("a", 5, ignore_eos=True)[0].tokens


def test_sharegpt_and_the_system_option_make_chats(generate, engine):
    talk = [{"from": "system", "value": "s"}, {"from": "human", "value": "q"}, {"from": "gpt", "value": "taught"}]
    right = engine.generate("<system>s<user>q>", 5, ignore_eos=True)[0].tokens
    assert generate(lines([{"conversations": talk}]))[1][0]["tokens"] == right
    assert generate("q", "--system", "s", name="in.txt")[1][0]["tokens"] == right


def batch_line(name, url, **body):
    return {"custom_id": name, "method": "POST", "url": url, "body": {"model": "any", **body}}


def test_an_openai_batch_is_answered_in_its_format_and_resumes(generate, engine, tmp_path):
    chat = {"messages": [{"role": "user", "content": "q"}]}
    schema = {"type": "json_schema", "json_schema": {"name": "n", "schema": {"enum": ["only"]}}}
    content = lines(
        [
            batch_line("a", "/v1/chat/completions", **chat, max_completion_tokens=3, logprobs=True, top_logprobs=2),
            batch_line("b", "/v1/moderations", input="q"),
            batch_line("c", "/v1/completions", prompt="q", n=2, temperature=2, seed=1, logprobs=1),
            batch_line("d", "/v1/chat/completions", **chat, max_tokens=6, response_format=schema),
        ]
    )
    status, answers = generate(content + "{broken\n")
    assert (status, [line["custom_id"] for line in answers]) == (2, ["a", "b", "c", "d", None])
    assert [line["error"] and line["error"]["message"][:19] for line in answers] == [
        None,
        "line 2: its url is ",
        None,
        None,
        "line 5: not JSON: E",
    ]
    first, shaped = (ChatCompletion.model_validate(answers[i]["response"]["body"]) for i in (0, 3))
    assert first.choices[0].message.content == engine.generate("<user>q>", 3, ignore_eos=True)[0].text
    assert (first.model, first.usage.prompt_tokens, first.usage.total_tokens) == ("any", 8, 11)
    assert [len(token.top_logprobs) for token in first.choices[0].logprobs.content] == [2, 2, 2]
    assert shaped.choices[0].message.content == '"only"'
    sampled = Completion.model_validate(answers[2]["response"]["body"]).choices
    assert sampled[0].text == engine.generate("q", 5, 2, True, seed=1)[0].text != sampled[1].text

    (tmp_path / "out").write_text(lines(answers[:2]) + '{"id": "batch_re')
    status, resumed = generate(content + "{broken\n", "--resume")
    assert (status, len(resumed), resumed[2]["response"]["body"]["choices"]) == (
        2,
        5,
        answers[2]["response"]["body"]["choices"],
    )


def greedy(engine, *prompts):
    return [completion.tokens for completion in engine.generate(prompts, 5, ignore_eos=True)]


def tokens_of(outcome):
    status, answers = outcome
    assert status == 0
    return [answer["tokens"] for answer in answers]


def test_each_row_is_answered_or_counted(generate, capsys):
    content = "A title\n,\nid,prompt\n1,a\n\n2,\nID,Prompt\n3,b\n,\n"
    status, answers = generate(content, name="in.csv")
    errors = capsys.readouterr().err
    assert [(answer["id"], answer.get("error")) for answer in answers] == [
        ("1", None),
        ("2", "line 6: the prompt is empty: it needs at least one token"),
        ("3", None),
    ]
    assert "skipped rows above the header: 1, empty rows: 3, repeats of the header: 1" in errors
    assert (status, "1 of 3 prompts were refused" in errors) == (2, True)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.csv", "text,temperature\na,39.2\nb,36.6\n", ["--temperature", "0"]),
        ("in.tsv", "Max Tokens\tprompt\tseed\tstop\tstop\n1\ta\twheat\t\t\n2\tb\trye\t\t\n", []),
        ("in.jsonl", lines({"note": text, "temperature": 39.2} for text in "ab"), ["--column", "note"]),
        ("in.jsonl", lines({"text": text, "temperature": 1.5} for text in "ab"), []),
        ("in.jsonl", lines({"prompt": text, "temperature": 39.2} for text in "ab"), ["--option-columns", "none"]),
    ],
    ids=["csv", "tsv", "data-set", "text-field", "named-as-data"],
)
def test_a_column_named_like_an_option_is_data(generate, engine, capsys, name, content, options):
    assert tokens_of(generate(content, *options, name=name)) == greedy(engine, "a", "b")
    assert "taken as data and not as options" in capsys.readouterr().err


def test_only_the_named_columns_set_options(generate, engine, capsys):
    content = "prompt,Max Tokens,temperature\na,2,39.2\nb,,36.6\n"
    first, second = greedy(engine, "a", "b")
    assert tokens_of(generate(content, "--option-columns", "max_tokens", name="in.csv")) == [first[:2], second]
    assert generate(content, "--option-columns", "seed", name="in.csv")[0] == 2
    assert "has no column or field 'seed'" in capsys.readouterr().err
    with pytest.raises(SystemExit):
        generate(content, "--option-columns", "fever", name="in.csv")
    assert "'fever' is no option" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*are ignored")
@pytest.mark.parametrize(
    ("fields", "options", "doubt"),
    [
        ({"temperature": 1.5, "ward": "B"}, [], "the records also hold data, such as 'ward'"),
        ({"temperature": 1.5}, ["--temperature", "0"], "it would override --temperature 0.0 in every record"),
        ({"temperature": 39.2}, [], "39.2 is not from 0 to 2"),
    ],
)
def test_a_json_field_that_may_be_data_is_refused_with_both_ways_out(generate, engine, capsys, fields, options, doubt):
    content = lines([{"prompt": "a", "max_tokens": 4, **fields}])
    assert generate(content, *options) == (2, [])
    assert (
        f"{doubt}: add --option-columns max_tokens if it is data, or --option-columns max_tokens,temperature if"
        in capsys.readouterr().err
    )
    as_data = tokens_of(generate(content, *options, "--option-columns", "max_tokens"))
    assert as_data == [greedy(engine, "a")[0][:4]]
    as_option = tokens_of(generate(content, *options, "--option-columns", "max_tokens,temperature", "--seed", "1"))
    assert as_option == [engine.generate("a", 4, fields["temperature"], True, seed=1)[0].tokens] != as_data


@pytest.mark.parametrize("value", [8.5, -3])
@pytest.mark.parametrize("gap", [{}, {"temperature": None}, {"temperature": float("nan")}])
def test_a_gap_does_not_hide_a_temperature_that_may_be_data(generate, capsys, value, gap):
    content = lines([{"prompt": "a", **gap}, {"prompt": "b", "temperature": value}])
    assert generate(content, "--temperature", "0") == (2, [])
    assert "the field 'temperature' may be data" in capsys.readouterr().err


@pytest.mark.filterwarnings("ignore:.*are ignored")
def test_a_requests_own_fields_are_not_data(generate, engine):
    request = {"prompt": "a", "temperature": 2, "seed": 3, "metadata": {"a": 1}, "echo": False, "user": "u"}
    assert tokens_of(generate(lines([request]))) == [engine.generate("a", 5, 2, True, seed=3)[0].tokens]


def test_the_engine_refuses_a_prompts_own_temperature_that_may_be_data(engine):
    rows = [{"prompt": "a", "temperature": 39.2}, {"prompt": "a", "temperature": 2}]
    with pytest.raises(InvalidArgumentError, match=r"own temperature is 39\.2"):
        engine.generate(rows, temperature=0)
    assert [isinstance(outcome, InvalidArgumentError) for outcome in engine.generate_each(rows, 1)] == [True, False]


def test_no_schema_is_dropped(generate):
    own, any_object = {"json_schema": {"const": 1}}, {"response_format": {"type": "json_object"}}
    outcomes = [
        (own | any_object, "1"),
        (any_object, "2"),
        ({"response_format": {"type": "text"}}, "2"),
        ({"response_format": {"type": "json_schema", **own}}, "has no schema where one is read"),
        ({"response_format": {"type": "json_schema"}}, "has no schema where one is read"),
        ({"response_format": {"schema": {"const": 1}}}, "has no schema where one is read"),
        (own | {"response_format": {"type": "json_object", "schema": {"const": 3}}}, "give different schemas"),
        ({"grammar": 'root ::= "a"'}, "cannot also follow --json-schema"),
        (own | {"grammar": 'root ::= "a"'}, "cannot also follow --json-schema"),
    ]
    _, answers = generate(lines({"prompt": "a", **fields} for fields, _ in outcomes), "--json-schema", '{"const": 2}')
    for answer, (_, right) in zip(answers, outcomes, strict=True):
        assert answer["text"].strip() == right if right.isdecimal() else right in answer["error"]


def test_a_batch_call_that_would_not_be_served_as_asked_is_an_error(read):
    unserved = {"functions": [{"name": "f"}], "echo": True, "suffix": "end"}
    harmless = {"functions": None, "echo": False, "suffix": "", "tool_choice": "auto"}
    bodies = [harmless, *({name: value} for name, value in unserved.items())]
    fine, *refused = read("a.jsonl", lines(batch_line("a", "/v1/completions", prompt="q", **body) for body in bodies))
    assert fine.content == "q"
    assert [str(record.content).split(" is ")[0] for record in refused] == list(unserved)


def test_a_flag_is_the_default_for_the_requests_that_lack_the_field(generate, engine):
    content = lines([{"prompt": "a", "temperature": 0}, {"prompt": "a", "seed": 3}])
    sampled = engine.generate("a", 5, 2, True, seed=3)[0].tokens
    assert tokens_of(generate(content, "--temperature", "2")) == [*greedy(engine, "a"), sampled]


ASKED = [{"role": role, "content": text} for role, text in [("user", "q"), ("assistant", "a"), ("user", "r")]]
TAUGHT = [*ASKED, {"role": "assistant", "content": "taught", "weight": 1}]


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("in.jsonl", lines([{"messages": TAUGHT}]), []),
        ("in.json", json.dumps([{"messages": [*TAUGHT, TAUGHT[-1]]}], indent=2), []),
        ("in.jsonl", lines([{"chosen": TAUGHT}]), ["--column", "chosen"]),
        ("in.csv", table(header=["messages"], rows=[[json.dumps(TAUGHT)]]), []),
        ("in.csv", table(header=["conversations"], rows=[[json.dumps(TAUGHT)]]), ["--column", "conversations"]),
        ("in.jsonl", lines([batch_line("a", "/v1/chat/completions", messages=TAUGHT)]), []),
    ],
    ids=["fine-tuning", "two-replies", "another-field", "table", "sharegpt-table", "batch"],
)
def test_a_taught_reply_is_dropped_and_counted_in_every_format(generate, engine, capsys, name, content, options):
    status, (answer,) = generate(content, *options, name=name)
    text = answer["text"] if "text" in answer else answer["response"]["body"]["choices"][0]["message"]["content"]
    assert (status, text) == (0, engine.generate("<user>q<assistant>a<user>r>", 5, ignore_eos=True)[0].text)
    assert "dropped the last reply of 1 of the chats" in capsys.readouterr().err


@pytest.mark.parametrize("field", ["messages", "conversations"])
@pytest.mark.parametrize("asks", [{"continue_final_message": True}, {"add_generation_prompt": False}])
def test_a_record_may_ask_to_keep_its_last_reply(read, field, asks):
    (record,) = read("a.jsonl", lines([{field: ASKED[:2], **asks}]))
    assert (record.content.messages, record.options) == (ASKED[:2], asks)


SYSTEM = {"role": "system", "content": "s"}


@pytest.mark.parametrize(
    "record",
    [
        {"system": "s", "messages": ASKED[:1]},
        {"system": "s", "messages": [SYSTEM, ASKED[0]]},
        {"system": "s", "messages": [{"from": "human", "value": "q"}, {"from": "gpt", "value": "taught"}]},
        {"prompt": [SYSTEM, ASKED[0]], "completion": TAUGHT[-1:]},
        batch_line("a", "/v1/chat/completions", system="s", messages=ASKED[:1]),
    ],
)
def test_each_spelling_of_a_chat_gives_the_same_messages(read, record):
    assert read("a.jsonl", lines([record]))[0].content.messages == [SYSTEM, ASKED[0]]


def test_the_messages_of_one_chat_are_not_taken_for_prompts(read):
    assert [type(record.content) for record in read("a.json", json.dumps(ASKED))] == [InvalidArgumentError] * 3


def test_a_chat_in_any_field_keeps_its_tool_calls(read):
    call = {"id": "1", "type": "function", "function": {"name": "add", "arguments": "{}"}}
    chat = [
        ASKED[0],
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": "3", "tool_call_id": "1"},
    ]
    assert read("a.jsonl", lines([{"chat": [*chat, TAUGHT[-1]]}]), None, "chat")[0].content.messages == chat


def test_the_system_option_reaches_each_chat_that_has_no_system_message(generate, engine):
    content = lines([{"messages": ASKED[:1]}, {"messages": [{"role": "system", "content": "own"}, ASKED[0]]}])
    assert tokens_of(generate(content, "--system", "s")) == greedy(engine, "<system>s<user>q>", "<system>own<user>q>")


def test_a_lone_reply_and_tools_without_a_chat_are_refused(generate):
    _, (reply, tools) = generate(lines([{"messages": TAUGHT[-1:]}, {"prompt": "a", "tools": [{"type": "function"}]}]))
    assert "has only the assistant's reply" in reply["error"]
    assert "only a chat can show tools" in tools["error"]


def test_the_digest_covers_ids_and_options(read):
    variants = [{}, {"id": 1}, {"id": 2}, {"seed": 1}]
    assert len({digest_of(read("a.jsonl", lines([{"prompt": "a", **own}]))) for own in variants}) == len(variants)
