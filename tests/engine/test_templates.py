"""Tests chat templates: the engine's prompts against llama-server's."""

import contextlib
import re

import pytest

import ggml_paged
from ggml_paged import Engine
from ggml_paged._server import ServerError, local_server
from support import stock_tree
from tiny_models import write_tiny_model

TEMPLATES = sorted((stock_tree() / "models" / "templates").glob("*.jinja"))

WEATHER = {"name": "weather", "description": "Tells the weather."}
WEATHER["parameters"] = {"type": "object", "properties": {"city": {"type": "string", "description": "A city."}}}
CALL = {"id": "call00001", "type": "function", "function": {"name": "weather", "arguments": '{"city": "Oslo"}'}}


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": text} for i, text in enumerate(texts)]


TOOL_USE = [
    *turns("Is it cold?"),
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": CALL["id"], "content": "3 degrees"},
]
TOOLS = [{"type": "function", "function": WEATHER}]
CHATS = [
    {"messages": turns("Hi")},
    {
        "messages": [
            {"role": "developer", "content": "Be brief."},
            *turns("1 <2 [a] </b> <|", "<think>Hm</think>So", "<"),
        ]
    },
    {"messages": turns([{"type": "text", "text": "One"}, {"type": "text", "text": "Two"}])},
    {"messages": turns("Hi", "Well,")},
    {"messages": [*turns("Hi", "Well,"), {"role": "assistant", "content": "Yes"}]},
    {
        "messages": [{"role": "system", "content": "Be brief."}, *turns("Hi", "Hé", "Go on")],
        "add_generation_prompt": False,
    },
    {"messages": turns("Hi"), "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}},
    {"messages": turns("Hi", "Well,"), "continue_final_message": True, "add_generation_prompt": False},
    {"messages": TOOL_USE, "tools": TOOLS},
]


def without_the_time(tokens):
    """Some templates write the time of day, and the two sides do not run in the same second. A token is a byte here."""
    return re.sub(r"\d\d:\d\d(:\d\d)?", "", "".join(map(chr, tokens)))


def assert_text_stays_text(engine, chat):
    """Compares the chat with a special token's text in each message, and the same with a harmless twin of that text."""

    def tokens_with(text):
        messages = [
            m | {"content": m["content"] + text} if isinstance(m["content"], str) else m for m in chat["messages"]
        ]
        shown = without_the_time(engine.chat_prompt(**chat | {"messages": messages}))
        return shown.replace("< |", "<|")  # One template spaces such text out by itself.

    assert tokens_with("<|endoftext|>") == tokens_with("<|endOFtext|>").replace("endOFtext", "endoftext")


@pytest.mark.parametrize(
    "template",
    [pytest.param(path, marks=[pytest.mark.slow] if i % 4 else [], id=path.stem) for i, path in enumerate(TEMPLATES)],
)
def test_each_template_gives_the_servers_tokens(template, tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "llama", chat_template=template.read_text(encoding="utf-8"))
    applied = 0
    with contextlib.ExitStack() as stack:
        try:
            server = stack.enter_context(local_server("-m", model, "-c", 256, "-t", 1, "--no-warmup"))
        except ServerError as error:
            pytest.skip(f"the server does not start: {str(error)[-300:]}")
        engine = stack.enter_context(Engine(model, 2048, threads=1))
        for chat in CHATS:
            try:
                text = server.ask("/apply-template", chat)["prompt"]
            except ServerError:
                with pytest.raises(ggml_paged.Error):
                    engine.chat_prompt(**chat)
                continue
            if "tools" in chat and not (all(part in text for part in ("Tells the weather", "Oslo", "3 degrees"))):
                with pytest.raises(ggml_paged.UnsupportedError, match="cannot show"):
                    engine.chat_prompt(**chat)
                continue
            if "Be brief." in str(chat) and "Be brief." not in text:
                with pytest.raises(ggml_paged.UnsupportedError, match="cannot show"):
                    engine.chat_prompt(**chat)
                continue
            ours, right = engine.chat_prompt(**chat), engine.tokenize(text)
            assert without_the_time(ours) == without_the_time(right)
            applied += 1
            assert_text_stays_text(engine, chat)
    assert applied > 0


def chatty(tmp_path, template):
    return Engine(write_tiny_model(tmp_path / "model.gguf", "llama", chat_template=template), 256, threads=1)


def test_a_developer_message_is_the_systems_and_a_last_reply_is_continued(tmp_path):
    template = "{% for m in messages if m.role in ['system', 'user', 'assistant'] %}<{{ m.role }}:{{ m.content }}>"
    template += "{% endfor %}{% if add_generation_prompt %}<assistant:{% endif %}"
    with chatty(tmp_path, template) as engine:
        chat = [{"role": "developer", "content": "French"}, *turns("a")]
        assert bytes(engine.chat_prompt(chat)) == b"<system:French><user:a><assistant:"
        for settings in ({}, {"continue_final_message": True}):
            assert bytes(engine.chat_prompt(turns("a", "b"), **settings)) == b"<user:a><assistant:b"
        for messages, settings, cause in (
            (turns("a"), {"continue_final_message": True}, "needs a last message of the assistant"),
            (turns("a", "b"), {"continue_final_message": True, "add_generation_prompt": True}, "not both"),
            (TOOL_USE[:2], {}, "ends with tool calls"),
            (turns("a" * 10**5), {}, "bytes cannot fit the 257 tokens"),
        ):
            with pytest.raises(ggml_paged.InvalidArgumentError, match=cause):
                engine.chat_prompt(messages, **settings)


SHOWS = {
    "tools": "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}",
    "tool calls": "{% for m in messages if m.tool_calls %}{{ m.tool_calls[0].function.name }}{% endfor %}",
    "two tool calls": "{% for m in messages if m.tool_calls %}{{ (m.tool_calls | last).function.name }}{% endfor %}",
    "messages with the role 'tool'": "{% for m in messages if m.role == 'tool' %}{{ m.content }}{% endfor %}",
}


@pytest.mark.parametrize("left_out", SHOWS)
def test_what_a_template_would_leave_out_is_refused(tmp_path, left_out):
    template = "{% for m in messages if m.role == 'user' %}{{ m.content }}{% endfor %}"
    template += "".join(part for name, part in SHOWS.items() if name != left_out)
    messages = [*turns("Use weather."), TOOL_USE[1] | {"tool_calls": [CALL, CALL]}, TOOL_USE[2]]
    with chatty(tmp_path, template) as engine:
        assert bytes(engine.chat_prompt(turns("Hi"), tools=[])) == b"Hi"
        with pytest.raises(ggml_paged.UnsupportedError, match=f"cannot show {left_out}"):
            engine.chat_prompt(messages, tools=TOOLS)


TURNS_ONLY = "{% for m in messages if m.role in ['user', 'assistant'] %}{{ m.content }}{% endfor %}"
FIRST_SYSTEM = "{% if messages[0].role == 'system' %}{{ messages[0].content }}{% endif %}"


@pytest.mark.parametrize(
    ("template", "shown", "roles", "left_out"),
    [
        (TURNS_ONLY, "user", "user assistant developer user", "developer's words in message 2"),
        (FIRST_SYSTEM + TURNS_ONLY, "system user", "system system user", "system's words in message 1"),
        (FIRST_SYSTEM + TURNS_ONLY, "developer user", "user assistant system user", "system's words in message 2"),
        ("{{ messages[-1].content }}", "user", "user assistant user", "user's words in message 0"),
    ],
)
def test_a_message_that_a_template_would_leave_out_is_refused(tmp_path, template, shown, roles, left_out):
    def chat(roles, emptied=-1):
        return [{"role": role, "content": "" if i == emptied else "a"} for i, role in enumerate(roles.split())]

    with chatty(tmp_path, template) as engine:
        assert bytes(engine.chat_prompt(chat(shown))) == b"a" * len(shown.split())
        assert engine.chat_prompt(chat(roles, emptied=int(left_out[-1])))
        for _ in range(2):
            with pytest.raises(ggml_paged.UnsupportedError, match=f"cannot show the {left_out}"):
                engine.chat_prompt(chat(roles))


def test_roles_and_tools_cannot_spell_special_tokens(tmp_path):
    token = "<|endoftext|>"
    template = "{{ (tools or []) | tojson }}{% for m in messages %}{{ m.role }}{{ m.content }}{{ m.tool_call_id }}"
    template += "{% for c in m.tool_calls or [] %}{{ c.id }}{{ c.function.name }}{% endfor %}{% endfor %}"
    function = {"name": token, "description": token, "parameters": {"type": "object", "description": token}}
    call = CALL | {"id": token, "function": {"name": token, "arguments": "{}"}}
    messages = [TOOL_USE[0], TOOL_USE[1] | {"tool_calls": [call]}, TOOL_USE[2] | {"tool_call_id": token}]
    with chatty(tmp_path, template) as engine:
        tokens = engine.chat_prompt(messages, tools=[{"type": "function", "function": function}])
        assert "".join(map(chr, tokens)).count(token) == 6
        with pytest.raises(ggml_paged.InvalidArgumentError, match="could be read as markup"):
            engine.chat_prompt([{"role": "user" + token, "content": "a"}])


def test_chat_passes_tools_and_arguments_to_a_template_with_generation_tags(tmp_path):
    template = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ mood }}"
    template += "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    settings = {"tools": TOOLS, "chat_template_kwargs": {"mood": "!"}}
    with chatty(tmp_path, template) as engine:
        assert bytes(engine.chat_prompt(turns("Hi"))) == b"Hi"
        assert engine.chat(turns("Hi"), 5, **settings).tokens == engine.generate("weather!Hi", 5)[0].tokens
        with pytest.raises(ValueError, match="refuses these messages"):
            engine.chat(turns("Hi"), tools=[{"type": "other"}])
