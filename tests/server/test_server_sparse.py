"""Sparse-attention models share blocks and are preempted in llama-server, with indexers that select only a few keys."""

import random

import pytest

from differential.default_mode import run_default_mode
from differential.kinds import Files, Kind
from ggml_paged._server import local_server
from serving import FIXED_DRAFTS, NO_DRAFTS, complete, prompts
from tiny_models import with_a_tokenizer, write_tiny_model
from tiny_projectors import IMAGE_TOKENS, image, write_tiny_projector

STEM, OTHER = prompts(200, 200)

# In f16, stock's attention rounds its sums, so their order would change which keys a later layer selects.
FLAGS = ["-t", 1, "-ctk", "bf16", "-ctv", "bf16", "-fa", "on"]


# These are one of each kind of memory: plain, with a sliding window, in streams, and hybrid with pooled keys.
@pytest.fixture(scope="module", params=["deepseek32", "dots3note", "minimax-m3", "glm5-next"])
def model(request, architectures):
    return with_a_tokenizer(architectures / f"{request.param}-moe.gguf", architectures / f"{request.param}.sparse", 8)


def reuse_of(answers):
    return [answer["timings"]["cache_n"] for answer in answers]


def assert_like(answers, stocks):
    """Compares each answer up to its first other token. Rounding may change a selected key, so a few may differ."""
    agree = []
    for answer, right in zip(answers, stocks, strict=True):
        for ours, theirs in zip(answer["completion_probabilities"], right["completion_probabilities"], strict=True):
            agree.append(abs(ours["logprob"] - theirs["logprob"]) < 0.01)
            if ours["id"] != theirs["id"]:
                break
    assert sum(agree) >= 0.9 * len(agree) > 0


def alone(stock, asked, tokens):
    return [complete(stock, prompt, tokens, n_probs=1, cache_prompt=False) for prompt in asked]


def test_no_prompt_reuses_less_than_in_stock(model):
    """Two chats take turns in one slot, and each is continued, repeated and edited."""
    asked = [STEM[:80], OTHER[:90], STEM[:120], OTHER[:90], [*STEM[:118], 1, 2], [*OTHER[:87], 3], [*STEM[:70], 4]]
    flags = ["-m", model, *FLAGS, "-c", 512, "-np", 1]
    with local_server(*flags) as stock:
        stocks = [complete(stock, prompt, 4, n_probs=1) for prompt in asked]
    with local_server(*flags, "--kv-paged") as server:
        ours = [complete(server, prompt, 4, n_probs=1) for prompt in asked]
        assert "(sparse attention)" in server.log()
        assert "whole sequences" not in server.log()
    assert sum(reuse_of(stocks)) > 300
    assert max(theirs - own for own, theirs in zip(reuse_of(ours), reuse_of(stocks), strict=True)) < 16
    assert_like(ours, stocks)


def test_forked_preempted_and_stored_kv_gives_stocks_answers(model, tmp_path):
    asked = [STEM[:40] + rest for rest in prompts(10, 30, 3, 21, seed=1)]
    flags = ["-m", model, *FLAGS, "--kv-paged", *NO_DRAFTS, "-c", 256, "-np", 4, "--kv-store", tmp_path / "store"]
    with local_server(*flags) as server:
        forks = complete(server, asked[1], 8, n_probs=1, n=3)
        together = complete(server, asked, 50, n_probs=1)
        assert server.metrics()["preemptions_total"] > 0
    with local_server(*flags) as server:
        stored = complete(server, asked[1], 8, n_probs=1)
    assert reuse_of([stored])[0] >= 64
    with local_server("-m", model, *FLAGS, "-c", 256, "-np", 1) as stock:
        assert_like(together, alone(stock, asked, 50))
        assert_like([*forks, stored], alone(stock, [asked[1]], 8) * 4)


def test_right_and_wrong_drafts_leave_stocks_answers(model):
    with local_server("-m", model, *FLAGS, "-c", 256, "-np", 1) as stock:
        (right,) = alone(stock, [STEM[:50]], 80)
    guess = "".join(letter if i % 13 else "?" for i, letter in enumerate(right["content"], 1))
    with local_server("-m", model, *FLAGS, "--kv-paged", "-c", 256, "-np", 1) as server:
        answer = complete(server, STEM[:50], 80, n_probs=1, cache_prompt=False, prediction={"content": guess})
        assert ("no drafts" in server.log()) != (answer["timings"].get("draft_n", 0) > 0)
    print(answer["timings"])
    assert_like([answer], [right])


def test_a_slot_that_minimax_m3s_split_cache_saved_is_restored(architectures, tmp_path):
    model = with_a_tokenizer(architectures / "minimax-m3-moe.gguf", tmp_path / "model.gguf", 8)
    flags = ["-m", model, *FLAGS, "-c", 768, "-np", 3, "--slot-save-path", tmp_path]
    with local_server(*flags, "-no-kvu") as stock:
        complete(stock, STEM[:100], 1, id_slot=1)
        stock.ask("/slots/1?action=save", {"filename": "chat"})
        stocks = alone(stock, [STEM[:110]], 8)
    with local_server(*flags, "--kv-paged") as server:
        server.ask("/slots/2?action=restore", {"filename": "chat"})
        answer = complete(server, STEM[:110], 8, n_probs=1, id_slot=2)
    assert reuse_of([answer]) == [100]
    assert_like([answer], stocks)


def test_qwen4exps_mtp_head_has_an_indexer_in_blocks_too(tmp_path):
    files = Files(Kind("qwen4exp", kv_type="bf16", drafts="draft-mtp"), tmp_path)
    asked = [STEM[:40] + rest for rest in prompts(10, 30, 3, 21, seed=1)]
    with local_server(*files.server_flags("--kv-paged"), *FIXED_DRAFTS, "-c", 256, "-np", 4) as server:
        answers = complete(server, asked[1], 30, n_probs=1, n=3) + complete(server, asked, 50, n_probs=1)
        assert server.metrics()["preemptions_total"] > 0
        assert "whole sequences" not in server.log()
    assert all(0 < answer["timings"]["draft_n_accepted"] < answer["timings"]["draft_n"] for answer in answers)
    assert max(reuse_of(answers[3:])) >= 64
    with local_server(*files.oracle_flags("--no-kv-paged"), "-c", 256, "-np", 1) as stock:
        assert_like(answers, alone(stock, [asked[1]], 30) * 3 + alone(stock, asked, 50))


def test_qwen4exp_gives_stocks_answers_in_a_crowd(tmp_path):
    tally = run_default_mode(Files(Kind("qwen4exp"), tmp_path), random.Random(0), 0, 60)
    assert not tally.wrong, "\n".join(tally.wrong[:5])
    assert min(tally.counts["cached_tokens"], tally.counts["restores"]) > 0


def test_an_image_in_cached_blocks_gives_stocks_answers(tmp_path):
    """qwen4exp's n-gram embeddings read the ids of the tokens before a token, those of an image included."""
    projector = write_tiny_projector(tmp_path / "projector.gguf", "qwen2vl_merger")
    flags = ["-m", write_tiny_model(tmp_path / "model.gguf", "qwen4exp"), "--mmproj", projector, *FLAGS, "-c", 1024]
    flags += ["-np", 1]
    intro, questions = "Here is a picture: ", ("Why is it so?", "How large is it?")

    def ask(server, **options):
        """The prompt in between takes the slot, so that llama.cpp forgets what the image's cells held."""
        marker = server.ask("/props")["media_marker"]
        first, second = ({"prompt_string": intro + marker + text, "multimodal_data": [image(0)]} for text in questions)
        return [complete(server, prompt, 8, n_probs=1, **options) for prompt in (first, OTHER[:30], second)]

    with local_server(*flags, "--kv-paged", "--kv-block-size", 1) as server:
        ours = ask(server)
    with local_server(*flags) as stock:
        stocks = ask(stock, cache_prompt=False)
    assert reuse_of(ours)[2] >= len(intro) + IMAGE_TOKENS
    assert_like(ours, stocks)
