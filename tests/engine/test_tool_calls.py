"""A chat's tool calls and reasoning, in the engine and through `ggml-paged serve`."""

import json
import sys

import openai
import pytest

from ggml_paged import Engine, InvalidArgumentError, UnsupportedError
from ggml_paged._engine.driver import calls_tools
from ggml_paged._server import Client, free_ports, running
from scripted_model import ADD, ANSWER, ARGUMENTS, CALL, HALT, QUESTION, THOUGHT, token_of
from support import stock_tree
from tiny_models import write_tiny_model

PLAIN_TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}"


@pytest.fixture(scope="module")
def engine(scripted_model):
    with Engine(scripted_model, 4096) as opened:
        yield opened
        assert opened.stats().op_runs > 0


def tool_loop(ask):
    """`ask` returns the assistant's message for a chat. This returns the later turns, without their ids."""
    chat = [*QUESTION]
    while (message := ask(chat)).get("tool_calls") and len(chat) < 9:
        chat.append(message)
        for call in message["tool_calls"]:
            total = sum(json.loads(call["function"]["arguments"]).values())
            chat.append({"role": "tool", "tool_call_id": call["id"], "content": str(total)})
    return [
        (m["content"], m.get("reasoning_content", "").strip(), [call["function"] for call in m.get("tool_calls", ())])
        for m in [*chat[1:], message]
    ]


LOOP = [("", THOUGHT, [{"name": "add", "arguments": ARGUMENTS}]), ("5", "", []), (ANSWER, "", [])]


def serve(model, log):
    client = Client(*free_ports(1))
    command = [sys.executable, "-m", "ggml_paged", "serve", "-m", model, "-c", 2048, "-t", 1, "--port", client.port]
    return client, running(list(map(str, command)), log)


def test_a_tool_loop_runs_on_the_engine(engine):
    assert tool_loop(lambda chat: engine.chat(chat, tools=[ADD]).message) == LOOP


def test_the_same_loop_runs_with_the_openai_client(scripted_model, tmp_path):
    def ask(chat):
        reply = api.chat.completions.create(model="any", messages=chat, tools=[ADD], temperature=0)
        return reply.choices[0].message.model_dump(exclude_none=True)

    with (tmp_path / "log").open("wb") as log:
        client, server = serve(scripted_model, log)
        direct = openai.DefaultHttpxClient(trust_env=False)
        with server as process, openai.OpenAI(base_url=f"{client.url}/v1", api_key="none", http_client=direct) as api:
            assert client.wait_for(process)
            assert tool_loop(ask) == LOOP
            assert client.metrics()["op_runs_total"] > 0
    assert "cannot call tools" not in (tmp_path / "log").read_text()


def test_serve_says_if_the_template_cannot_call_tools(tmp_path):
    with (tmp_path / "log").open("wb") as log:
        client, server = serve(write_tiny_model(tmp_path / "m.gguf", "llama", chat_template=PLAIN_TEMPLATE), log)
        with server as process:
            assert client.wait_for(process)
    assert (tmp_path / "log").read_text().startswith("ggml-paged: this model's chat template cannot call tools")


@pytest.mark.parametrize(
    ("name", "can"),
    [
        ("Qwen3.5-4B", True),
        ("openai-gpt-oss-120b", True),
        ("meta-llama-Llama-3.1-8B-Instruct", True),
        ("google-gemma-2-2b-it", False),
    ],
)
def test_it_is_known_which_templates_call_tools(name, can):
    assert calls_tools((stock_tree() / f"models/templates/{name}.jinja").read_text(encoding="utf-8")) is can


def test_a_named_function_is_called_though_the_model_would_call_another(engine):
    reply = engine.chat(QUESTION, tools=[ADD, HALT], tool_choice={"type": "function", "function": {"name": "halt"}})
    assert [(c["function"]["name"], json.loads(c["function"]["arguments"])) for c in reply.tool_calls] == [("halt", {})]


def test_a_required_call_keeps_the_model_from_ending_without_one(engine):
    ends_at_once = {"tools": [ADD], "logit_bias": {token_of("<|im_end|>"): 1e5}}
    assert engine.chat(QUESTION, **ends_at_once).tool_calls == []
    assert len(engine.chat(QUESTION, tool_choice="required", **ends_at_once).tool_calls) == 1


def test_a_call_can_only_be_of_a_tool_that_was_given(engine):
    assert [call["function"]["name"] for call in engine.chat(QUESTION, tools=[HALT]).tool_calls] == ["halt"]
    assert engine.chat(QUESTION, tools=[ADD], tool_choice="none").tool_calls == []


def test_a_reply_that_is_cut_short_has_no_half_call(engine):
    thinking, calling = (engine.chat(QUESTION, count, tools=[ADD]) for count in (2, len(CALL) - 1))
    assert (thinking.text, thinking.reasoning.strip(), calling.tool_calls) == ("", THOUGHT, [])


def test_a_stop_string_cuts_the_parsed_reply(engine):
    assert engine.chat(QUESTION, stop="needs").reasoning.strip() == "A sum"


def test_a_continued_reply_has_only_its_new_text(engine):
    start = [*QUESTION, {"role": "assistant", "content": "Well: "}]
    assert engine.chat(start, 2, forced_tokens=[[token_of(ANSWER), token_of("<|im_end|>")]]).text == ANSWER


def test_the_tokens_of_a_chat_still_give_the_raw_text(engine):
    (raw,) = engine.generate([engine.chat_prompt(QUESTION, tools=[ADD])], 20)
    assert (raw.text.startswith("<think>"), ARGUMENTS in raw.text, raw.tool_calls) == (True, True, [])


def test_a_list_of_chats_gives_a_list(engine):
    replies = engine.chat([QUESTION, {"messages": QUESTION, "tools": [HALT]}], tools=[ADD])
    assert [(reply.index, reply.tool_calls[0]["function"]["name"]) for reply in replies] == [(0, "add"), (1, "halt")]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"tool_choice": "required"}, "has no function"),
        ({"tools": [ADD], "tool_choice": {"type": "function", "function": {"name": "sub"}}}, "has no function sub"),
        ({"tools": [ADD], "tool_choice": "any"}, 'tool_choice must be "auto"'),
        ({"tools": [ADD], "tool_choice": "required", "regex": "a"}, "cannot also follow"),
    ],
)
def test_a_choice_that_cannot_hold_is_refused(engine, options, cause):
    with pytest.raises(InvalidArgumentError, match=cause):
        engine.chat(QUESTION, **options)


def test_a_call_is_not_promised_where_llama_cpp_has_no_grammar_for_it(tmp_path):
    model = write_tiny_model(
        tmp_path / "m.gguf",
        "llama",
        chat_template="{% for t in tools %}{{ t.function.name }}{% endfor %}" + PLAIN_TEMPLATE,
    )
    with Engine(model, 1024) as engine, pytest.raises(UnsupportedError, match="cannot enforce tool_choice"):
        engine.chat(QUESTION, tools=[ADD], tool_choice="required")
