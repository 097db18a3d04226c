"""Images go through the prefix index, with every kind of memory."""

import pytest

from ggml_paged._server import local_server
from serving import complete, paged_server
from tiny_models import write_tiny_model
from tiny_projectors import IMAGE_TOKENS, PROJECTORS, image, write_tiny_projector

INTRO = "Here is a picture: "


@pytest.fixture(scope="module", params=PROJECTORS)
def model(request, tmp_path_factory):
    """Gives the model's path, and the flags for its projector."""
    folder = tmp_path_factory.mktemp("vision")
    projector = write_tiny_projector(folder / "projector.gguf", PROJECTORS[request.param])
    return write_tiny_model(folder / "model.gguf", request.param), "--mmproj", projector, "-t", 1


def question(server, text, *seeds):
    markers = server.ask("/props")["media_marker"] * len(seeds)
    return {"prompt_string": INTRO + markers + text, "multimodal_data": list(map(image, seeds))}


def logprobs(answer):
    return [position["logprob"] for position in answer["completion_probabilities"]]


def test_two_questions_on_one_image_compute_it_once_and_another_image_misses(model):
    asked = [("What is it?", 0), ("How large is it?", 0), ("What is it?", 1)]
    with paged_server(*model, "-c", 1024, "-np", 3) as server:
        answers = [complete(server, question(server, *each), 1, n_probs=1, id_slot=i) for i, each in enumerate(asked)]
    with local_server("-m", *model, "-c", 1024, "-np", 1) as stock:
        stocks = [complete(stock, question(stock, *each), 1, n_probs=1, cache_prompt=False) for each in asked]
    first, second, third = (answer["timings"]["cache_n"] for answer in answers)
    assert (first, second >= len(INTRO) + IMAGE_TOKENS, third < len(INTRO) + 16) == (0, True, True)
    assert [logprobs(answer)[0] for answer in answers] == pytest.approx(
        [logprobs(right)[0] for right in stocks], abs=0.02
    )


def test_images_come_back_from_the_store_with_the_same_bits(model, tmp_path):
    answers = []
    for _ in range(2):
        with paged_server(*model, "--kv-exact", "-c", 512, "--kv-store", tmp_path / "store") as server:
            asked = question(server, "Which of the two is larger, and by how much?", 0, 1)
            answers.append(complete(server, asked, 8, n_probs=1))
    assert answers[1]["timings"]["prompt_n"] <= 16
    assert logprobs(answers[1]) == logprobs(answers[0])


def test_requests_with_images_are_preempted_and_keep_their_bits(model):
    with paged_server(*model, "--kv-exact", "-c", 256, "-np", 4, "-b", 64, "-ub", 64) as server:
        asked = [question(server, f"Question {i}", i % 3) for i in range(4)]
        together = complete(server, asked, 70, n_probs=1)
        assert server.metrics()["preemptions_total"] > 0
        alone = [complete(server, prompt, 70, n_probs=1, cache_prompt=False) for prompt in asked]
    assert list(map(logprobs, together)) == list(map(logprobs, alone))
