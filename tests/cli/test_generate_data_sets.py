"""`ggml-paged generate` on records in the shapes of well-known data sets, and on OpenAI's other batches."""

import base64
import json

import numpy as np
import pytest
from openai.types import CreateEmbeddingResponse
from openai.types.chat import ChatCompletion
from openai.types.responses import Response

from ggml_paged import Engine
from ggml_paged._batches.prompt_file import read_prompts
from ggml_paged.cli import main
from scripted_model import ADD, ANSWER, ARGUMENTS, QUESTION, THOUGHT
from tiny_models import write_tiny_model


def user(text):
    return {"role": "user", "content": text}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>"
    return write_tiny_model(tmp_path_factory.mktemp("sets") / "m.gguf", "llama", chat_template=template)


@pytest.fixture
def generate(tmp_path, capsys):
    def run(model, records, *options):
        (tmp_path / "in.jsonl").write_text("".join(json.dumps(record) + "\n" for record in records))
        main(["generate", "-m", str(model), "--prompts", str(tmp_path / "in.jsonl"), "-n", "12", "--exact", *options])
        return [json.loads(line) for line in capsys.readouterr().out.splitlines()]

    return run


@pytest.mark.parametrize(
    ("name", "content"),
    [
        (
            "a.json",
            '[{"instruction": "Sort.", "input": "b a", "output": "a b"}, {"instruction": "Sing.", "input": ""}]',
        ),
        ("a.jsonl", '{"instruction": "Sort.", "context": "b a"}\n{"instruction": "Sing.", "context": null}'),
        ("a.csv", "instruction,input,output\nSort.,b a,a b\nSing.,,La\n"),
    ],
)
@pytest.mark.parametrize("column", [None, "Instruction"])
def test_an_instruction_keeps_its_input(tmp_path, name, content, column):
    (tmp_path / name).write_text(content)
    first, second = read_prompts(str(tmp_path / name), None, column).records
    assert (first.content, second.content) == ("Sort.\n\nb a", "Sing.")
    assert (first.misread.content, second.misread) == ("Sort.", None)


def test_an_instruction_keeps_its_system_message_and_its_history(tmp_path):
    (tmp_path / "a.json").write_text(
        '[{"instruction": "Again.", "input": "", "system": "S", "history": [["Hi", "Ho"]]}]'
    )
    (record,) = read_prompts(str(tmp_path / "a.json")).records
    roles = ("system", "user", "assistant", "user")
    assert [(m["role"], m["content"]) for m in record.content.messages] == list(
        zip(roles, ("S", "Hi", "Ho", "Again."), strict=True)
    )


def test_gsm8k_and_humaneval_run_as_they_are_with_their_ids(generate, model):
    with Engine(model, 256, exact=True) as engine:
        right = engine.generate("def f():", 12)[0].tokens
    (line,) = generate(model, [{"task_id": "Set/0", "prompt": "def f():", "entry_point": "f", "test": ""}])
    assert (line["task_id"], line["tokens"]) == ("Set/0", right)
    assert generate(model, [{"question": "def f():", "answer": "#### 7"}])[0]["tokens"] == right


def test_each_of_mt_benchs_turns_follows_the_models_own_reply(generate, model):
    records = [
        {"question_id": 81, "category": "writing", "turns": ["Write.", "Again."]},
        {"question_id": 82, "turns": ["Sing."]},
    ]
    two, one = generate(model, records)
    with Engine(model, 256, exact=True) as engine:
        first = engine.chat([user("Write.")], 12)
        second = engine.chat([user("Write."), first.message, user("Again.")], 12)
        assert (one["question_id"], one["tokens"]) == (82, engine.chat([user("Sing.")], 12).tokens)
    assert (two["question_id"], two["turns"], two["tokens"]) == (81, [first.text, second.text], second.tokens)


def test_sharegpt_with_tools_reaches_the_template_and_a_call_comes_back_parsed(generate, scripted_model):
    call = json.dumps({"name": "add", "arguments": json.loads(ARGUMENTS)})
    turns = [
        {"from": who, "value": text}
        for who, text in (("human", "Add."), ("function_call", call), ("observation", "5"), ("gpt", "5"))
    ]
    tools = json.dumps([ADD["function"]])
    answered, calling = generate(scripted_model, [{"conversations": turns[:count], "tools": tools} for count in (4, 2)])
    assert (answered["text"], "tool_calls" in answered) == (ANSWER, False)
    assert (calling["reasoning"].strip(), calling["tool_calls"][0]["function"]) == (
        THOUGHT,
        {"name": "add", "arguments": ARGUMENTS},
    )


def test_sharegpts_tools_become_text_where_the_template_cannot_show_them(generate, model):
    said = [("human", "Add."), ("function_call", '{"name": "add", "arguments": {}}'), ("observation", "5")]
    record = {"conversations": [{"from": who, "value": text} for who, text in said], "tools": [ADD]}
    with pytest.warns(UserWarning, match="written as text"):
        (line,) = generate(model, [record])
    first = f"You can call these functions, by answering in JSON: {json.dumps([ADD])}\n\nAdd."
    chat = [user(first), {"role": "assistant", "content": '{"name": "add", "arguments": "{}"}'}, user("5")]
    with Engine(model, 512, exact=True) as engine:
        assert line["tokens"] == engine.chat(chat, 12).tokens


def batch(url, *bodies):
    return [{"custom_id": str(i), "method": "POST", "url": url, "body": body} for i, body in enumerate(bodies)]


def test_a_batchs_chat_has_its_calls_and_the_bytes_of_its_tokens(generate, scripted_model, model):
    (line,) = generate(
        scripted_model, batch("/v1/chat/completions", {"messages": QUESTION, "tools": [ADD], "tool_choice": "required"})
    )
    (choice,) = ChatCompletion.model_validate(line["response"]["body"]).choices
    assert (choice.finish_reason, choice.message.tool_calls[0].function.arguments) == ("tool_calls", ARGUMENTS)
    (line,) = generate(model, batch("/v1/chat/completions", {"messages": QUESTION, "regex": "é", "logprobs": True}))
    assert [token["bytes"] for token in line["response"]["body"]["choices"][0]["logprobs"]["content"]] == [
        [0xC3],
        [0xA9],
        [],
    ]


def test_a_batch_of_responses_runs_a_tool_loop(generate, scripted_model):
    asked = {"instructions": "Be brief.", "input": "Add.", "tools": [{"type": "function", **ADD["function"]}]}
    call = {"type": "function_call", "call_id": "c", "name": "add", "arguments": ARGUMENTS}
    items = [
        user([{"type": "input_text", "text": "Add."}]),
        call,
        {"type": "function_call_output", "call_id": "c", "output": "5"},
    ]
    schema = {"format": {"type": "json_schema", "name": "n", "schema": {"const": 7}}}
    bodies = [asked, asked | {"input": items}, asked | {"max_output_tokens": 2}, {"input": "a", "text": schema}]
    *lines, refused = generate(scripted_model, batch("/v1/responses", *bodies, asked | {"previous_response_id": "r"}))
    calling, answered, cut, shaped = (Response.model_validate(line["response"]["body"]) for line in lines)
    assert ([item.type for item in calling.output], calling.output[1].arguments) == (
        ["reasoning", "function_call"],
        ARGUMENTS,
    )
    assert (answered.output_text, answered.status, cut.status, shaped.output_text) == (
        ANSWER,
        "completed",
        "incomplete",
        "7",
    )
    assert "previous_response_id names something that OpenAI stores" in refused["error"]["message"]


def test_a_batch_of_embeddings_loses_only_its_bad_calls(generate, model):
    bodies = [
        {"input": ["ab", "c"]},
        {"input": "x" * 9999},
        {"input": [97, 98], "dimensions": 4, "encoding_format": "base64"},
    ]
    both, long, short = generate(model, batch("/v1/embeddings", *bodies))
    with Engine(model, 256, exact=True) as engine:
        right = engine.embed(["ab", "c"])
    body = CreateEmbeddingResponse.model_validate(both["response"]["body"])
    assert ([item.embedding for item in body.data], body.usage.prompt_tokens) == (right.tolist(), 3)
    assert "is longer than" in long["error"]["message"]
    first = np.frombuffer(base64.b64decode(short["response"]["body"]["data"][0]["embedding"]), "<f4")
    assert first == pytest.approx(right[0, :4] / np.linalg.norm(right[0, :4]))
