"""Images in the engine's chats, with every kind of memory."""

import base64
import io

import pytest
from PIL import Image

from ggml_paged import Engine, InvalidArgumentError, ModelError, TooLargeError, UnsupportedError
from ggml_paged._server import local_server
from tiny_models import write_tiny_model
from tiny_projectors import IMAGE_TOKENS, PROJECTORS, image, write_tiny_projector

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>"
INTRO = "Here is a picture: "


def write_model(folder, architecture):
    model = write_tiny_model(folder / "model.gguf", architecture, chat_template=TEMPLATE, ascii_only=True)
    return model, write_tiny_projector(folder / "projector.gguf", PROJECTORS[architecture])


@pytest.fixture(scope="module", params=PROJECTORS)
def files(request, tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("vision"), request.param)


def chat(text, *seeds):
    images = [{"type": "image_url", "image_url": {"url": f"data:image/ppm;base64,{image(seed)}"}} for seed in seeds]
    return [{"role": "user", "content": [{"type": "text", "text": INTRO}, *images, {"type": "text", "text": text}]}]


def logprobs(reply):
    return [token.logprob for token in reply.logprobs]


@pytest.mark.parametrize("paged", [True, False])
def test_a_reply_is_the_servers_and_an_image_is_computed_once(files, paged):
    asked = [chat("What is it, and how large?", 0), chat("What is its colour?", 0), chat("Compare them.", 1, 0)]
    with Engine(files[0], 1024, paged=paged, mmproj=files[1], threads=1) as engine:
        replies = [engine.chat(messages, 1, logprobs=0) for messages in asked]
        assert (engine.stats().op_runs > 0) == paged
    with local_server("-m", files[0], "--mmproj", files[1], "-c", 1024, "-np", 1, "-t", 1) as stock:
        body = {"max_tokens": 1, "temperature": 0, "logprobs": True, "cache_prompt": False}
        answers = [stock.ask("/v1/chat/completions", body | {"messages": messages}) for messages in asked]
    assert [reply.prompt_length for reply in replies] == [answer["usage"]["prompt_tokens"] for answer in answers]
    firsts = [answer["choices"][0]["logprobs"]["content"][0] for answer in answers]
    assert [reply.tokens[0] for reply in replies] == [first["id"] for first in firsts]
    assert [logprobs(reply)[0] for reply in replies] == pytest.approx([first["logprob"] for first in firsts], abs=0.02)
    assert (replies[1].cached_tokens >= len(INTRO) + IMAGE_TOKENS) == paged
    assert replies[2].cached_tokens < len(INTRO) + IMAGE_TOKENS


def test_requests_with_images_are_preempted_and_keep_their_bits(files):
    asked, options = [chat(f"Question {i}", i % 3) for i in range(4)], {"logprobs": 0, "ignore_eos": True}
    with Engine(files[0], 256, 4, exact=True, batch_tokens=64, mmproj=files[1], threads=1) as engine:
        together = engine.chat(asked, 70, repeat_penalty=1.1, **options)
        assert engine.stats().preemptions > 0
        alone = [
            engine.chat(messages, 70, repeat_penalty=1.1, share=False, draft_tokens=0, **options) for messages in asked
        ]
        engine.check()
    assert list(map(logprobs, together)) == list(map(logprobs, alone))


def test_a_stored_image_is_reused_only_under_the_same_projector(tmp_path):
    model, projector = write_model(tmp_path, "llama")
    other = tmp_path / "other.gguf"
    other.write_bytes(projector.read_bytes()[:-64] + bytes(64))
    reused = []
    for mmproj in (projector, projector, other):
        with Engine(model, 512, store=tmp_path / "store", swap_always=True, mmproj=mmproj) as engine:
            reused.append(
                engine.chat(chat("What is it, and how large?", 0), 1).cached_tokens > len(INTRO) + IMAGE_TOKENS
            )
    assert reused == [False, True, False]


def test_each_form_of_an_image_gives_the_same_reply_and_a_bad_one_says_why(tmp_path):
    model, projector = write_model(tmp_path, "llama")
    (tmp_path / "a.ppm").write_bytes(file := base64.b64decode(image(0)))

    def about(picture):
        return [{"role": "user", "content": [{"type": "image", "image": picture}, {"type": "text", "text": "What?"}]}]

    with Engine(model, 512, exact=True, mmproj=projector) as engine:
        forms = [file, tmp_path / "a.ppm", Image.open(io.BytesIO(file)), f"data:image/ppm;base64,{image(0)}"]
        assert len({tuple(logprobs(reply)) for reply in engine.chat(list(map(about, forms)), 4, logprobs=0)}) == 1
        for picture, error, cause in [
            (str(tmp_path / "a.ppm"), InvalidArgumentError, "an image is a pathlib.Path"),
            (tmp_path / "none.png", InvalidArgumentError, "cannot read an image"),
            (b"not a picture", InvalidArgumentError, "is damaged"),
            (b"P6 30000 30000 255\n", TooLargeError, "pixels"),
        ]:
            with pytest.raises(error, match=cause):
                engine.chat(about(picture))
        with pytest.raises(InvalidArgumentError, match="an image has no tokens"):
            engine.chat_prompt(about(file))
    for options, error, cause in [
        ({}, UnsupportedError, "mmproj="),
        ({"mmproj": model}, ModelError, "cannot load the projector"),
        ({"mmproj": projector, "batch_tokens": 16, "max_sequences": 2}, TooLargeError, "raise batch_tokens"),
    ]:
        with Engine(model, 512, **options) as engine, pytest.raises(error, match=cause):
            engine.chat(about(file))
