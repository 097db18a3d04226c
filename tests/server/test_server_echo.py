"""The `echo` of /v1/completions, whose log-probabilities must be the engine's."""

import pytest

from ggml_paged import Engine
from ggml_paged._server import ServerError
from serving import body, endless, paged_server, prompts
from tiny_models import write_tiny_model

GREEDY = {key: value for key, value in body([], 0).items() if key in ("temperature", "logit_bias")}


def echo(server, prompt, tokens=1, **fields):
    request = {"prompt": prompt, "max_tokens": tokens, "echo": True, **GREEDY, **fields}
    return server.ask("/v1/completions", request)["choices"]


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("llama", ["-np", 1]),
        ("gemma3", ["-np", 4, "-b", 24]),
        ("lfm2", ["-np", 4]),
        ("llama", ["-np", 4, "--spec-type", "draft-simple", "--spec-draft-p-min", 0, "-md"]),
    ],
    ids=["one slot", "window", "hybrid", "draft"],
)
def test_every_token_of_each_prompt_is_scored_even_if_it_is_cached_or_preempted(tiny_model, architecture, flags):
    model, asked = tiny_model(architecture), prompts(100, 1, 33, 90)
    with paged_server(model, "--kv-exact", "-c", 256, *flags, *([model] if "-md" in flags else [])) as server:
        echo(server, asked)
        choices = echo(server, asked, 60, logprobs=2)
    with Engine(model, 512, exact=True) as engine:
        expected = engine.generate(asked, 1, prompt_logprobs=2)
    for prompt, choice, right in zip(asked, choices, expected, strict=True):
        scores = choice["logprobs"]
        assert scores["token_logprobs"][: len(prompt)] == [None, *(token.logprob for token in right.prompt_logprobs)]
        tops = [max(top.values()) for top in scores["top_logprobs"][1 : len(prompt)]]
        assert tops == [max(token.top.values()) for token in right.prompt_logprobs]
        assert scores["token_logprobs"][len(prompt) :] == pytest.approx([e["logprob"] for e in scores["content"]])
        assert (len(scores["tokens"]), "".join(scores["tokens"])) == (len(prompt) + 60, choice["text"])


def test_the_shape_is_openais_beside_a_stream(tiny_model):
    with paged_server(tiny_model(), "--context-shift", "-c", 1024, "-np", 3) as server, endless(server, [1]):
        (plain,) = echo(server, "aé", 2)
        (scored,) = echo(server, "aé!", 0, logprobs=0)
        first, second = echo(server, "abc", n=2, logprobs=1)
        with pytest.raises(ServerError, match=r"400.*logprobs must be from 0 to 100"):
            echo(server, "a", logprobs=101)
    assert (plain["text"][:2], len(plain["text"]), plain["logprobs"]) == ("aé", 4, None)
    assert (scored["text"], scored["logprobs"]["text_offset"]) == ("aé!", [0, 1, 2, 2])
    assert scored["logprobs"]["tokens"] == ["a", r"bytes:\xc3", r"bytes:\xa9", "!"]
    assert scored["logprobs"]["top_logprobs"] == [None, {}, {}, {}]
    assert first["logprobs"]["token_logprobs"] == second["logprobs"]["token_logprobs"]


@pytest.fixture(scope="module", params=["bytes", "sentencepiece"])
def server(request, tmp_path_factory):
    path = tmp_path_factory.mktemp("echo") / "model.gguf"
    with paged_server(write_tiny_model(path, "llama", request.param), "--kv-exact", "-c", 512, "-np", 2) as server:
        yield server


TEXTS = [
    "Two and two?\nAnswer: four",
    " a space first",
    "  two",
    f"a{' ' * 40}\n\n\t b",
    "a<|endoftext|>b <|endoftext|> c",
    "a\u2581b and more",
]


@pytest.mark.parametrize("text", TEXTS)
def test_the_prompt_comes_back_as_it_was_sent_and_each_token_is_at_its_offset(server, text):
    (choice,) = echo(server, text, 0, logprobs=0)
    scores = choice["logprobs"]
    assert choice["text"] == text
    for token, offset in zip(scores["tokens"], scores["text_offset"], strict=True):
        assert token.startswith("bytes:") or text.startswith(token, offset)
    assert scores["text_offset"][-1] == len(text) - 1


def test_token_ids_come_back_as_the_text_that_they_were_made_from(server):
    tokens = server.ask("/tokenize", {"content": TEXTS[0], "add_special": True})["tokens"]
    assert [choice["text"] for choice in echo(server, [tokens, TEXTS[1]], 0)] == TEXTS[:2]
    with pytest.raises(ServerError, match="400"):
        echo(server, [100000])


@pytest.mark.parametrize("tokens", [0, 5])
def test_a_stream_gives_what_the_whole_answer_gives(server, tokens):
    request = {"prompt": TEXTS[:2], "max_tokens": tokens, "echo": True, "logprobs": 2, "n": 2, **GREEDY}
    chunks = [event["choices"][0] for event in server.stream("/v1/completions", request)]
    for whole in server.ask("/v1/completions", request)["choices"]:
        own = [chunk for chunk in chunks if chunk["index"] == whole["index"]]
        assert "".join(chunk["text"] for chunk in own) == whole["text"]
        for name in ("tokens", "text_offset", "token_logprobs", "top_logprobs"):
            streamed = [value for chunk in own if chunk["logprobs"] for value in chunk["logprobs"][name]]
            assert streamed == whole["logprobs"][name]
