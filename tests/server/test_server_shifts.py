"""A shift changes no KV but its own request's, and a sliding window has every key that a shift or a rollback needs."""

import random
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import local_server
from serving import complete, paged_server, prompts
from tiny_models import with_a_tokenizer, write_tiny_model

YARN = ["--rope-scaling", "yarn", "--rope-scale", 4]
WIDE_WINDOW = ["--override-kv", "gemma3.attention.sliding_window=int:128"]


def logprobs_of(answer):
    return [position["logprob"] for position in answer["completion_probabilities"]]


@pytest.mark.parametrize(
    ("architecture", "flags"),
    [
        ("llama", YARN),
        ("llama", ["--yarn-attn-factor", 1.3]),
        ("llama", ["-ctk", "q4_0"]),
        ("gemma3", [*YARN, "--swa-full"]),
    ],
    ids=["yarn", "attention factor", "quantised", "window"],
)
def test_shifts_change_no_bit_of_a_cached_or_stored_prefix(tiny_model, tmp_path, architecture, flags):
    cached, head, cut, tail, long = prompts(97, 30, 30, 60, 150)
    flags = [*flags, "-c", 1024, "-np", 1, "--context-shift", "--kv-unified-per-slot", 160]
    flags += ["--kv-store", tmp_path / "store"]

    def reuse(server):
        complete(server, [1], 1)  # The prompt leaves its slot, and is then held by the index alone.
        answer = complete(server, cached, 8, n_probs=1)
        assert answer["timings"]["cache_n"] >= 93
        return logprobs_of(answer)

    with paged_server(tiny_model(architecture), *flags) as server:
        complete(server, cached, 8)
        right = reuse(server)
        complete(server, head + cut + tail, 1, cache_salt="b")
        assert complete(server, [*head, *tail, 1], 1, cache_salt="b", n_cache_reuse=16)["timings"]["cache_n"] == 90
        assert complete(server, long, 20, cache_salt="b")["truncated"]
        assert reuse(server) == right
    with paged_server(tiny_model(architecture), *flags) as server:
        assert reuse(server) == right


def test_keys_that_a_shift_brings_back_are_the_same_in_a_crowd_as_alone(tiny_model):
    asked = prompts(*range(40, 148, 14))
    flags = ["--kv-exact", *WIDE_WINDOW, "-c", 256, "-np", 4, "--context-shift", "--kv-unified-per-slot", 160]
    with paged_server(tiny_model("gemma3"), *flags) as server, ThreadPoolExecutor(4) as clients:

        def ask(prompt):
            return logprobs_of(complete(server, prompt, 170, n_probs=1, n_keep=32, cache_prompt=False))

        alone = list(map(ask, asked))
        assert list(clients.map(ask, asked)) == alone
        assert server.metrics()["preemptions_total"] > 0


@pytest.mark.parametrize("attention", ["sliding", "chunked"])
def test_keys_that_a_snapshot_lacks_are_recomputed_for_a_shift(tiny_model, architectures, tmp_path, attention):
    if attention == "sliding":
        model, flags, length = (
            tiny_model("gemma3"),
            [*WIDE_WINDOW, "--override-kv", "gemma3.context_length=int:256"],
            250,
        )
        options = {"n_keep": 32, "n_discard": 150}
    else:  # Llama 4's chunks have 8,192 tokens, whatever its file says.
        model, length = with_a_tokenizer(architectures / "llama4-moe.gguf", tmp_path / "model.gguf"), 8440
        flags, options = ["--override-kv", "llama4.context_length=int:8448"], {"n_keep": 4, "n_discard": 8150}
    (text,) = prompts(length)
    flags = [*flags, "-c", length + -length % 256, "-np", 1, "--swa-full", "--context-shift"]
    options |= {"n_probs": 1, "logit_bias": []} if attention == "chunked" else {"n_probs": 1}
    with local_server("-m", model, "-kvu", "-fa", "on", *flags) as stock:
        right = complete(stock, text, 16, **options)
    with paged_server(model, *flags) as server:
        computed = complete(server, text, 16, **options)
        assert server.metrics()["recomputed_tokens_total"] == 0
        complete(server, text, 1)
        complete(server, [127 - text[0]], 1)
        resumed = complete(server, text, 16, **options)
        assert server.metrics()["recomputed_tokens_total"] > 0
    assert (right["truncated"], resumed["timings"]["cache_n"] >= length - 4) == (True, True)
    for answer in (computed, resumed):
        assert logprobs_of(answer) == pytest.approx(logprobs_of(right), abs=0.03)


def test_rejected_drafts_find_their_keys_though_every_slot_holds_a_full_window(tiny_model):
    """Four windows of 56 and a micro-batch of 32 fill the window's pool of 256 cells exactly."""
    model, flags = tiny_model("gemma3"), ["--kv-exact", "--override-kv", "gemma3.attention.sliding_window=int:56"]
    drafts = [
        "-md",
        tiny_model("llama"),
        "--spec-type",
        "draft-simple",
        "--spec-draft-p-min",
        0,
        "--spec-draft-n-max",
        8,
    ]
    asked = prompts(*[150, 900, 900] * 3)

    def ask(server, prompt):
        return logprobs_of(complete(server, prompt, 80 if len(prompt) == 150 else 4, n_probs=1, cache_prompt=False))

    with paged_server(model, *flags, "-c", 2048, "-np", 1) as server:
        alone = [ask(server, prompt) for prompt in asked]
    flags += [*drafts, "-c", 8192, "-np", 4, "-ub", 32, "--kv-target-tbt", 0]
    with paged_server(model, *flags) as server, ThreadPoolExecutor(4) as clients:
        assert list(clients.map(lambda prompt: ask(server, prompt), asked)) == alone


def test_an_ngram_map_outlives_a_shift(tiny_model):
    flags = ["-c", 256, "-np", 1, "--context-shift", "--kv-exact"]
    with paged_server(tiny_model(), *flags) as server:
        right = complete(server, prompts(200)[0], 200)["tokens"]
    with paged_server(tiny_model(), *flags, "--spec-type", "ngram-map-k") as server:
        assert complete(server, prompts(200)[0], 200)["tokens"] == right


def test_a_hybrid_replays_rejected_drafts_after_a_shift(tmp_path):
    """The prompt's last snapshot lies among the positions that the answer reaches again."""
    model = write_tiny_model(tmp_path / "model.gguf", "lfm2", ascii_only=True, letters="abcd")
    with paged_server(model, "-c", 512, "-np", 1, "--context-shift", "--spec-type", "ngram-cache") as server:
        for seed in range(30):
            text = "".join(random.Random(str(seed)).choices("abcdefghijklmnopqrstuvwxyz ", k=504)) + "."
            assert len(complete(server, text, 50, n_keep=480)["tokens"]) == 50
