"""llama-server with --kv-exact: one answer to a request, whoever else is being served."""

import pytest

from ggml_paged._bench.serve import SERVE_ROWS, Prompts, vocabulary_of
from ggml_paged._server import ServerError
from serving import cached, complete, paged_server, prompts
from support import llama

SAMPLED = {"temperature": 1.0, "seed": 7}


def bits_of(answer):
    return str([(token["id"], token["logprob"]) for token in answer["completion_probabilities"]])


def answers_to_one_request(model, *flags, **options):
    """Returns the answer alone and four times among other requests, and the number of preemptions."""
    same, *others = prompts(50, 20, 90, 33, 61)
    with paged_server(model, "-np", 8, *flags) as server:
        answers = [complete(server, same, 100, n_probs=1, **options)]
        mixed = [prompt for other in others for prompt in (other, same)]
        answers += complete(server, mixed, 100, n_probs=1, **options)[1::2]
        return set(map(bits_of, answers)), server.metrics()["preemptions_total"]


@pytest.mark.parametrize("options", [{}, SAMPLED])
@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_a_request_gets_the_same_tokens_and_probabilities_in_any_pool(tiny_model, architecture, options):
    model = tiny_model(architecture)
    roomy, _ = answers_to_one_request(model, "--kv-exact", "-c", 2048, **options)
    for flags in (["--kv-swap", 0, "-ub", 19], ["-t", 1, "--kv-block-size", 8]):
        cramped, preemptions = answers_to_one_request(model, "--kv-exact", "-c", 512, *flags, **options)
        assert len(roomy | cramped) == 1
        assert preemptions > 0


def test_without_the_flag_it_does_not(tiny_model):
    assert len(answers_to_one_request(tiny_model(), "-c", 512)[0]) > 1


def test_the_kv_in_a_slots_file_is_computed_again(tiny_model, tmp_path):
    (prompt,) = prompts(70)
    with paged_server(tiny_model(), "-c", 512, "-np", 1, "--slot-save-path", tmp_path) as server:
        complete(server, prompt)
        server.ask("/slots/0?action=save", {"filename": "slot"})
    with paged_server(tiny_model(), "--kv-exact", "-c", 512, "-np", 1, "--slot-save-path", tmp_path) as server:
        assert server.ask("/slots/0?action=restore", {"filename": "slot"})["n_restored"] > 70
        assert cached(server, prompt) == 0 < cached(server, prompt)


@pytest.mark.parametrize("weights", ["Q4_0", "F16"])
def test_a_store_knows_whether_the_weights_were_repacked_where_that_changes_the_bits(
    tiny_model, tmp_path, weights, monkeypatch
):
    monkeypatch.setenv("GGML_PAGED_MATMUL", "stock")  # Our matmul gives the same bits either way.
    model, (prompt,) = tmp_path / "model.gguf", prompts(100)
    llama("llama-quantize", "--pure", tiny_model(), model, weights)
    answers = []
    for flags in ([], ["--no-repack"]):
        with paged_server(model, "--kv-exact", "-c", 256, "--kv-store", tmp_path / "store", *flags) as server:
            answers += [complete(server, prompt, 4, n_probs=1, cache_prompt=reuses) for reuses in (True, False)]
    repacked, _, from_the_store, alone = answers
    assert bits_of(from_the_store) == bits_of(alone)
    assert from_the_store["timings"]["cache_n"] == (96 if bits_of(repacked) == bits_of(alone) else 0)


def test_drafts_that_use_up_random_draws_are_refused(tiny_model):
    with pytest.raises(ServerError, match="probabilistic a seed's answer depends on the load"):
        paged_server(tiny_model(), "--kv-exact", "--spec-draft-sampling", "probabilistic").__enter__()


def test_kv_is_not_moved_from_one_prompt_to_another(tiny_model):
    with pytest.raises(ServerError, match="cannot go with --kv-exact"):
        paged_server(tiny_model(), "--kv-exact", "--cache-reuse", 16).__enter__()
    start, middle, end = prompts(40, 10, 60)
    with paged_server(tiny_model("gemma2"), "--kv-exact", "-c", 512, "-np", 1, "--swa-full") as server:
        complete(server, start + middle + end)
        assert cached(server, start + end, n_cache_reuse=16) == 40


@pytest.mark.slow
@pytest.mark.real_model
def test_the_repeat_workload_gives_one_text_greedy_and_one_sampled_under_preemption(smollm_q8):
    with paged_server(smollm_q8, "--kv-exact", "-c", 1024, "-np", 8) as server:
        asked = [request.prompt for request in SERVE_ROWS["repeat"].requests(Prompts(vocabulary_of(server)))]
        for options in ({"temperature": 0}, SAMPLED):
            request = {"prompt": asked, "n_predict": 200, "ignore_eos": True, "return_tokens": True, **options}
            answers = server.ask("/completion", request)
            assert len({tuple(answer["tokens"]) for answer in answers[::2]}) == 1
        assert server.metrics()["preemptions_total"] > 0
