"""Requests and models that use the prefix index only in part, or not at all."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import ServerError, local_server
from serving import assert_stocks, cached, complete, paged_server, prompts
from tiny_models import with_a_tokenizer, write_tiny_lora, write_tiny_model

STEM, OTHER = prompts(200, 200)
INVOCATION = [200, 201]


def first_logprob(answer):
    return answer["completion_probabilities"][0]["logprob"]


@pytest.fixture(scope="module")
def served(architectures):
    return lambda name: with_a_tokenizer(architectures / f"{name}.gguf", architectures / f"{name}.special")


@pytest.mark.parametrize(("architecture", "flags"), [("llama", []), ("gemma3", ["--swa-full"])])
def test_cache_reuse_shifts_a_slot_as_stock_does_and_publishes_none_of_it(tiny_model, architecture, flags):
    edited = [*STEM[:40], *STEM[60:], 1]

    def scene(server):
        complete(server, STEM, 1, id_slot=0)
        complete(server, [*STEM[:130], 1], 1, id_slot=1)  # This slot shares the cells that are about to be shifted.
        return [complete(server, prompt, 1, n_probs=1, id_slot=0) for prompt in (edited, [*edited, 2, 3])]

    flags = ["-c", 1024, "-np", 3, "--cache-reuse", 8, *flags]
    with local_server("-m", tiny_model(architecture), "-no-kvu", "-fa", "on", *flags) as stock:
        stocks = scene(stock)
    with paged_server(tiny_model(architecture), *flags) as server:
        ours = scene(server)
        others = [complete(server, STEM[:140], 8, id_slot=1), complete(server, edited, 8, id_slot=2)]
    assert [a["timings"]["cache_n"] for a in ours] == [a["timings"]["cache_n"] for a in stocks] == [180, 181]
    assert list(map(first_logprob, ours)) == pytest.approx(list(map(first_logprob, stocks)), abs=0.02)
    assert [answer["timings"]["cache_n"] for answer in others] == [130, 32]
    assert_stocks(tiny_model(architecture), [STEM[:140], edited], others, 8)


def test_a_slot_with_gaps_from_cache_reuse_can_fill_the_whole_pool(tiny_model):
    with paged_server(tiny_model(), "-c", 256, "-np", 1, "--cache-reuse", 8) as server:
        complete(server, STEM, 1)
        answer = complete(server, [*STEM[:40], *STEM[60:], 1], 200)
    assert (answer["timings"]["cache_n"], answer["tokens_predicted"]) == (180, 256 - 181)


def test_an_activated_lora_reuses_the_base_models_prefix_and_publishes_nothing(tiny_model, tmp_path):
    adapter = write_tiny_lora(tmp_path / "adapter.gguf", 0, invocation=INVOCATION)
    invoked = [*STEM[:100], *INVOCATION, *OTHER[:60]]
    base = {"lora": [{"id": 0, "scale": 0}], "n_probs": 1}
    with paged_server(tiny_model(), "--kv-exact", "-c", 256, "-np", 3, "--lora", adapter) as server:
        complete(server, STEM, 1, id_slot=0, **base)
        adapted = complete(server, invoked, 1, n_probs=1, id_slot=1)
        plain = complete(server, invoked, 1, id_slot=2, **base)
        alone = [complete(server, invoked, 1, cache_prompt=False, **options) for options in ({"n_probs": 1}, base)]
    assert [answer["timings"]["cache_n"] for answer in (adapted, plain)] == [96, 96]
    assert first_logprob(adapted) == first_logprob(alone[0]) != first_logprob(alone[1]) == first_logprob(plain)


def test_embeddings_run_beside_cached_prefixes_and_leave_nothing(tiny_model):
    flags = ["-c", 256, "-np", 4, "-b", 256, "-ub", 256, "--embeddings", "--pooling", "mean"]
    texts = prompts(150, 140, 130, 120, seed=1)
    with paged_server(tiny_model(), *flags) as server, ThreadPoolExecutor(5) as pool:
        complete(server, STEM, 1)
        answer = pool.submit(complete, server, STEM, 40, id_slot=3)
        ours = list(pool.map(lambda text: server.ask("/embedding", {"content": text}), texts))
        assert answer.result()["timings"]["cache_n"] >= 192
        assert cached(server, texts[0]) == 0
    with local_server("-m", tiny_model(), "-kvu", *flags) as stock:
        for text, own in zip(texts, ours, strict=True):
            right = stock.ask("/embedding", {"content": text})
            assert own[0]["embedding"][0] == pytest.approx(right[0]["embedding"][0], abs=0.01)


def test_a_recurrent_model_shares_through_snapshots_alone(served, tmp_path):
    model = served("mamba2-dense")
    flags = ["-m", model, "--kv-paged", "-c", 512, "-np", 2, "--kv-store", tmp_path / "store"]
    asked = [[*STEM[:80], own] for own in range(4)]
    with local_server(*flags) as server:
        answers = complete(server, asked, 8)
    with local_server(*flags) as server:
        answers.append(complete(server, asked[0], 8))
    assert [answer["timings"]["cache_n"] for answer in answers] == [0, 80, 80, 80, 80]
    assert_stocks(model, [*asked, asked[0]], answers, 8)


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_a_decisions_questions_share_their_state_within_a_salt_and_get_stocks_answers(tmp_path, architecture):
    template = "{{ state }} {{ instructions }} {% for option in options %}{{ option.key }} {% endfor %}Answer:"
    model = write_tiny_model(tmp_path / "model.gguf", architecture, decision_template=template)
    questions = {word: {"type": "noul", "instructions": f"Is it {word}?"} for word in ("late", "angry", "urgent")}
    body = {"state": "I was charged twice for my order last week, and nobody has replied. " * 2, "questions": questions}

    def decide(server, **fields):
        """Returns the probabilities, and the number of tokens that were computed for them."""
        before = server.metrics()["prompt_tokens_total"]
        answers = server.ask("/v1/systemone", body | fields)["answers"]
        return [answers[word]["noul"] for word in questions], server.metrics()["prompt_tokens_total"] - before

    flags = ["-c", 1024, "-np", 3, "--metrics"]
    with local_server("-m", model, "-kvu", *flags) as stock:
        stocks, stocks_tokens = decide(stock)
    with paged_server(model, *flags) as server:
        results = [decide(server, cache_salt=salt) for salt in "aba"]
    with paged_server(model, "-c", 256, "-np", 3) as server:  # Each question needs most of this pool to itself.
        assert decide(server, cache_prompt=False)[0] == pytest.approx(stocks, abs=0.01)
    assert all(ours == pytest.approx(stocks, abs=0.01) for ours, _ in results)
    first, other_salt, again = (tokens for _, tokens in results)
    assert first == other_salt == stocks_tokens >= again + 128 * (architecture == "llama")


def test_without_causal_attention_no_prompt_is_reused_and_a_store_is_refused(tiny_model, tmp_path):
    flags = [
        "-m",
        tiny_model(),
        "--kv-paged",
        "-c",
        256,
        "--override-kv",
        "llama.attention.causal=bool:false",
        "--embeddings",
        "--pooling",
        "mean",
    ]
    with local_server(*flags) as server:
        assert [cached(server, STEM[:length]) for length in (60, 90)] == [0, 0]
        assert "no prompt is reused, because without causal attention" in server.log()
    with (
        pytest.raises(ServerError, match="--kv-store needs the prefix index"),
        local_server(*flags, "--kv-store", tmp_path),
    ):
        pass
