"""Tests chat templates: the engine's prompts against llama-server's, and against those of earlier releases."""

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
CHATS = [
    {"messages": turns("Hi"), "chat_template_kwargs": {}},
    {
        "messages": [{"role": "system", "content": "Be brief."}, *turns("Hi", "Hé", "Go on")],
        "add_generation_prompt": False,
    },
    {"messages": turns("Hi"), "chat_template_kwargs": {"enable_thinking": False, "reasoning_effort": "low"}},
    {"messages": turns("Hi", "Well,"), "continue_final_message": True, "add_generation_prompt": False},
    {"messages": TOOL_USE, "tools": [{"type": "function", "function": WEATHER}]},
]


def without_the_time(tokens):
    """Some templates write the time of day, and the two sides do not run in the same second. A token is a byte here."""
    return re.sub(r"\d\d:\d\d(:\d\d)?", "", "".join(map(chr, tokens)))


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
            ours, right = engine.chat_prompt(**chat), engine.tokenize(text)
            assert without_the_time(ours) == without_the_time(right)
            applied += 1
            if "tools" not in chat:
                assert engine.chat_prompt(chat["messages"])
    assert applied > 0


def test_with_no_arguments_thinking_stays_undefined_and_a_last_reply_is_closed(tmp_path):
    template = "{% for m in messages %}<{{ m.content }}>{% endfor %}{{ 'T' if enable_thinking is defined else 'U' }}"
    with Engine(write_tiny_model(tmp_path / "model.gguf", "llama", chat_template=template), 256) as engine:
        assert bytes(engine.chat_prompt(turns("a", "b"))) == b"<a><b>U"
        assert bytes(engine.chat_prompt(turns("a"), chat_template_kwargs={"enable_thinking": True})) == b"<a>T"


def test_chat_passes_tools_and_arguments_to_a_template_with_generation_tags(tmp_path):
    template = "{% for t in tools or [] %}{{ t.function.name }}{% endfor %}{{ mood }}"
    template += "{% for m in messages %}{% generation %}{{ m.content }}{% endgeneration %}{% endfor %}"
    settings = {"tools": CHATS[-1]["tools"], "chat_template_kwargs": {"mood": "!"}}
    with Engine(write_tiny_model(tmp_path / "model.gguf", "llama", chat_template=template), 256) as engine:
        assert bytes(engine.chat_prompt(turns("Hi"))) == b"Hi"
        assert engine.chat(turns("Hi"), 5, **settings).tokens == engine.generate("weather!Hi", 5)[0].tokens
        with pytest.raises(ValueError, match="refuses these messages"):
            engine.chat(turns("Hi"), tools=[{"type": "other"}])
