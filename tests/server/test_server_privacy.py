"""Salts on each of llama-server's routes, and what a private request leaves behind."""

import struct

import pytest

from ggml_paged._server import ServerError, local_server
from serving import cached, complete, endless, paged_server, prompts, wait_until
from tiny_models import write_tiny_model

TEXT = "The same long question, from two users. " * 5
CHAT = [{"role": "user", "content": TEXT}]

# Each route has a request, and the place in its answer that counts the reused tokens.
ROUTES = {
    "/completion": ({"prompt": TEXT, "n_predict": 1}, "timings.cache_n"),
    "/v1/completions": ({"prompt": TEXT, "max_tokens": 1}, "usage.prompt_tokens_details.cached_tokens"),
    "/v1/chat/completions": ({"messages": CHAT, "max_tokens": 1}, "usage.prompt_tokens_details.cached_tokens"),
    "/v1/responses": ({"input": TEXT, "max_output_tokens": 1}, "usage.input_tokens_details.cached_tokens"),
    "/v1/messages": ({"messages": CHAT, "max_tokens": 1}, "usage.cache_read_input_tokens"),
}


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("chat") / "model.gguf", "llama", ascii_only=True)


def hits(server, route, **fields):
    request, path = ROUTES[route]
    found = server.ask(route, request | fields)
    for key in path.split("."):
        found = found[key]
    assert found == 0 or found >= 192
    return found > 0


@pytest.mark.parametrize("route", ROUTES)
def test_each_route_honours_the_salt_and_cache_prompt_and_checks_the_priority(chat_model, route):
    with paged_server(chat_model, "-c", 2048) as server:
        assert [hits(server, route, cache_salt=salt) for salt in "abab"] == [False, False, True, True]
        assert [hits(server, route, metadata={"cache_salt": salt}) for salt in "ac"] == [True, False]
        assert [hits(server, route, cache_prompt=shares) for shares in (False, True, False)] == [False] * 3
        with pytest.raises(ServerError, match=r"400.*priority must be"):
            hits(server, route, priority="high")


@pytest.mark.parametrize("architecture", ["llama", "gemma3"])
def test_where_a_salt_is_required_a_request_without_one_shares_nothing(tiny_model, architecture):
    (prompt,) = prompts(100)
    with paged_server(tiny_model(architecture), "-c", 1024, "--kv-require-salt") as server:
        assert [cached(server, prompt) for _ in range(2)] == [0, 0]
        assert [cached(server, prompt, cache_salt=salt) for salt in "aab"] == [0, 99, 0]


def test_a_salt_cannot_be_required_of_stock(tiny_model):
    with pytest.raises(ServerError, match="--kv-require-salt needs --kv-paged"):
        local_server("-m", tiny_model(), "--kv-require-salt").__enter__()


@pytest.mark.parametrize(
    ("fields", "shows"), [({}, True), ({"cache_salt": "a"}, False), ({"cache_prompt": False}, False)]
)
def test_the_list_of_slots_shows_nothing_of_a_salted_or_private_request(chat_model, fields, shows):
    messages = [*CHAT, {"role": "assistant", "content": "The PIN is 73915"}]
    with paged_server(chat_model, "-c", 1024, "-np", 1) as server:
        server.ask("/v1/chat/completions", {"messages": messages, "max_tokens": 1, "seed": 73915} | fields)
        (slot,) = server.ask("/slots")
    assert ("73915" in str(slot), "n_prompt_tokens" in slot, slot["is_processing"]) == (shows, shows, False)


def assert_no_trace(server):
    metrics = wait_until(server, requests_processing=0)
    assert [metrics[name] for name in ("blocks_used", "blocks_cached", "swap_bytes", "store_bytes")] == [0] * 4
    assert min(metrics["preemptions_total"], metrics["swapped_out_bytes_total"]) > 0


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_private_requests_that_were_preempted_leave_nothing(tiny_model, tmp_path, architecture):
    flags = ["--kv-store", tmp_path / "store"] if architecture == "llama" else []
    with paged_server(tiny_model(architecture), "-c", 256, "-np", 4, *flags) as server:
        complete(server, prompts(*[92] * 4), 120, cache_prompt=False)
        assert_no_trace(server)
    assert list(tmp_path.rglob("*.kv")) == []


def test_private_requests_that_shift_and_leave_leave_nothing(tiny_model, tmp_path):
    first, second = prompts(100, 200)
    with paged_server(tiny_model(), "-c", 256, "-np", 2, "--context-shift", "--kv-store", tmp_path / "store") as server:
        complete(server, [first, second], 400, cache_prompt=False)
        with endless(server, first, cache_prompt=False), endless(server, second, cache_prompt=False, priority=1000):
            wait_until(server, requests_waiting=1)
        assert_no_trace(server)
    assert list(tmp_path.rglob("*.kv")) == []


def test_a_private_request_that_runs_at_shutdown_is_not_stored(tiny_model, tmp_path):
    with local_server("-m", tiny_model(), "--kv-paged", "--context-shift", "--kv-store", tmp_path / "store") as server:
        complete(server, prompts(40, seed=1)[0], 1)
        with endless(server, prompts(100)[0], cache_prompt=False, n_keep=100):
            server.process.terminate()
        assert server.process.wait(60) == 0
    assert len(list(tmp_path.rglob("*.kv"))) == 2  # Those are the shared request's blocks.


def test_a_private_request_can_still_be_saved_from_its_slot(tiny_model, tmp_path):
    with paged_server(tiny_model(), "-c", 256, "-np", 1, "--slot-save-path", tmp_path) as server:
        complete(server, prompts(50)[0], 1, cache_prompt=False)
        assert server.ask("/slots/0?action=save", {"filename": "mine"})["n_saved"] == 50


def drafts_of_a_guess(server, known, **fields):
    """Counts the drafts after `known`, which do not come from the request's own text."""
    return complete(server, known[:-1], 3, logit_bias=[[known[-1], 100]], **fields)["timings"].get("draft_n", 0)


@pytest.mark.parametrize("drafter", ["ngram-mod", "ngram-cache"])
def test_drafts_come_from_the_same_salts_text_and_from_no_other(tiny_model, tmp_path, drafter):
    (text,) = prompts(100)
    flags = ["-c", 1024, "-np", 1, "--spec-type", drafter, "--lookup-cache-dynamic", tmp_path / "ngrams"]
    owner = {"cache_salt": "a"} if drafter == "ngram-mod" else {}
    with paged_server(tiny_model(), *flags) as server:
        for writer in ({"cache_salt": "b"}, {"cache_prompt": False}, {"cache_prompt": False, **owner}):
            for reader in ({"cache_salt": "c"}, {"cache_prompt": False}, owner):
                complete(server, text * 4, 3, **writer)
                assert drafts_of_a_guess(server, text[:30], **reader) == 0, (writer, reader)
        complete(server, text * 4, 3, **owner)
        assert drafts_of_a_guess(server, text[:30], **owner) > 0
        complete(server, [201, 202, 203, 204] * 20, 3, cache_salt="b")
    assert drafter == "ngram-mod" or struct.pack("2i", 201, 202) not in (tmp_path / "ngrams").read_bytes()


def test_the_oldest_salts_table_of_ngrams_makes_way_for_a_new_salt(tiny_model):
    (text,) = prompts(100)
    with paged_server(tiny_model(), "-c", 1024, "-np", 1, "--spec-default") as server:
        for salt in range(20):
            complete(server, text, 3, cache_salt=str(salt))
        assert [drafts_of_a_guess(server, text[:30], cache_salt=salt) > 0 for salt in ("19", "5", "0")] == [1, 1, 0]
