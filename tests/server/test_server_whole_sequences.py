"""Models whose cache is of its own kind, which share prefixes through snapshots of whole sequences."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import local_server
from serving import OPAQUE_MEMORY, assert_stocks, cached, complete, endless, prompts, wait_until
from tiny_models import with_a_tokenizer

STEM, OTHER = prompts(200, 200)

# DeepSeek-V4's cache is of its own kind, and split by sequence. The others are only treated as such: the first can be
# cut back anywhere, and the rest have a recurrent state or a sliding window.
OWN_KINDS = ["deepseek32-moe", "qwen4exp-moe", "dots3note-moe", "deepseek4-moe"]


def on_whole_sequences(name, architectures, monkeypatch):
    if name != "deepseek4-moe":
        monkeypatch.setenv("LD_PRELOAD", OPAQUE_MEMORY["LD_PRELOAD"])
    path = architectures / f"{name}.whole"
    return path if path.exists() else with_a_tokenizer(architectures / f"{name}.gguf", path)


@pytest.fixture(params=OWN_KINDS)
def model(request, architectures, monkeypatch):
    return on_whole_sequences(request.param, architectures, monkeypatch)


@pytest.fixture
def cuttable(architectures, monkeypatch):
    return on_whole_sequences("deepseek32-moe", architectures, monkeypatch)


def reuse_of(answers):
    return [answer["timings"]["cache_n"] for answer in answers]


def test_no_prompt_reuses_less_than_in_stock(model):
    """Two chats take turns in one slot, and each is continued, repeated and edited."""
    asked = [STEM[:80], OTHER[:90], STEM[:120], OTHER[:90], [*STEM[:118], 1, 2], [*OTHER[:87], 3], [*STEM[:70], 4]]
    flags = ["-m", model, "-c", 512, "-np", 1]
    with local_server(*flags) as stock:
        stocks = [complete(stock, prompt, 4) for prompt in asked]
    with local_server(*flags, "--kv-paged") as server:
        ours = [complete(server, prompt, 4) for prompt in asked]
        reason = "this architecture" if "deepseek4" in model.name else ""
        assert f"reused through whole sequences, because {reason}" in server.log()
    assert sum(reuse_of(stocks)) > 300
    assert [max(own, theirs) for own, theirs in zip(reuse_of(ours), reuse_of(stocks), strict=True)] == reuse_of(ours)
    assert_stocks(model, asked, ours, 4)


def test_a_salt_finds_its_own_prefix_after_a_restart_and_no_other(model, tmp_path):
    flags = ["-m", model, "--kv-paged", "-c", 512, "-np", 2, "--kv-store", tmp_path / "store"]
    with local_server(*flags) as server:
        complete(server, STEM[:100], 8, cache_salt="a")
        complete(server, OTHER[:100], 8, cache_prompt=False)
    asked = [STEM[:100], STEM[:100], OTHER[:100], STEM[:100]]
    with local_server(*flags) as server:
        answers = [complete(server, p, 8, cache_salt=s) for p, s in zip(asked, ["b", None, None, "a"], strict=True)]
    assert reuse_of(answers) in ([0, 0, 0, 99], [0, 0, 0, 96])
    assert_stocks(model, asked, answers, 8)


def test_answers_that_share_a_prompt_each_get_its_kv(model):
    """A split cache copies the prompt's KV only before its next batch, and another request takes a slot by then."""
    with local_server("-m", model, "--kv-paged", "-c", 1024, "-np", 3) as server, ThreadPoolExecutor() as pool:
        complete(server, OTHER[:60], 1)
        others = [pool.submit(complete, server, OTHER[:60], 6) for _ in range(3)]
        answers = complete(server, STEM[:50], 6, n=3) + [other.result() for other in others]
    assert_stocks(model, [STEM[:50]] * 3 + [OTHER[:60]] * 3, answers, 6)


@pytest.mark.parametrize("swap", [64, 0])
def test_a_preempted_request_is_swapped_out_or_recomputed(cuttable, swap):
    asked = prompts(30, 50, 17, 41, seed=1)
    with local_server("-m", cuttable, "--kv-paged", "-c", 256, "-np", 4, "--kv-swap", swap) as server:
        answers = complete(server, asked, 70)
        metrics = server.metrics()
    assert metrics["preemptions_total"] > 0
    assert (metrics["swapped_in_bytes_total"] > 0, metrics["recomputed_tokens_total"] > 0) == (swap > 0, swap == 0)
    assert_stocks(cuttable, asked, answers, 70)


def test_a_chat_that_stays_in_its_slot_is_never_copied(model):
    with local_server("-m", model, "--kv-paged", "-c", 512, "-np", 2) as server:
        for length in (60, 90, 120, 150, 150):
            complete(server, STEM[:length], 2)
        assert cached(server, STEM[:180]) >= 146
        assert server.metrics()["swapped_out_bytes_total"] == 0


def test_a_prompt_finds_what_another_idle_slot_holds(cuttable):
    with local_server("-m", cuttable, "--kv-paged", "-c", 512, "-np", 2) as server:
        complete(server, STEM[:100], 1, id_slot=0)
        answer = complete(server, [*STEM[:70], 1], 8, id_slot=1)
    assert reuse_of([answer]) == [70]
    assert_stocks(cuttable, [[*STEM[:70], 1]], [answer], 8)


def test_the_snapshots_stay_within_the_swap_space(cuttable):
    with local_server("-m", cuttable, "--kv-paged", "-c", 256, "-np", 1, "--kv-swap", 1) as server:
        asked = prompts(*[60] * 12, seed=2)
        for prompt in asked:
            complete(server, prompt, 1)
        metrics = server.metrics()
        assert 0 < metrics["swap_bytes"] <= 1 << 20 < metrics["swapped_out_bytes_total"]
        assert [cached(server, asked[-2]), cached(server, asked[0])] == [59, 0]


def test_an_erased_slot_leaves_host_memory_and_the_store(model, tmp_path):
    flags = ["-m", model, "--kv-paged", "-c", 512, "-np", 1, "--kv-store", tmp_path / "store"]
    with local_server(*flags) as server:
        for prompt in (STEM[:100], OTHER[:100]):
            complete(server, prompt, 1)
    with local_server(*flags, "--slot-save-path", tmp_path) as server:
        assert cached(server, STEM[:100]) >= 96
        server.ask("/slots/0?action=erase", {})
    with local_server(*flags) as server:
        assert (cached(server, STEM[:100]), cached(server, OTHER[:100]) >= 96) == (0, True)


def test_a_damaged_snapshot_in_the_store_is_computed_again(cuttable, tmp_path):
    flags = ["-m", cuttable, "--kv-paged", "-c", 512, "-np", 1, "--kv-store", tmp_path / "store"]
    with local_server(*flags) as server:
        complete(server, STEM[:100], 1)
    (file,) = (tmp_path / "store").iterdir()
    file.write_bytes(file.read_bytes()[:-100] + bytes(100))
    with local_server(*flags) as server:
        answer = complete(server, STEM[:100], 8)
        assert "it is damaged" in server.log()
    assert reuse_of([answer]) == [0]
    assert_stocks(cuttable, [STEM[:100]], [answer], 8)


@pytest.fixture
def opaque_model(tiny_model, monkeypatch):
    """A plain model, which can be shifted, and of which a server keeps whole sequences."""
    monkeypatch.setenv("LD_PRELOAD", OPAQUE_MEMORY["LD_PRELOAD"])
    return tiny_model()


def test_a_chat_outlives_a_prompt_that_shifts_a_little_of_it(opaque_model):
    with local_server("-m", opaque_model, "--kv-paged", "-c", 512, "-np", 1, "--cache-reuse", 8) as server:
        complete(server, STEM, 1)
        assert cached(server, [*STEM[:10], *STEM[100:130], 1]) == 40
        assert cached(server, STEM) == 199


def test_a_context_shift_copies_nothing(opaque_model):
    with local_server("-m", opaque_model, "--kv-paged", "-c", 256, "-np", 1, "--context-shift") as server:
        assert complete(server, STEM, 200)["truncated"]
        assert server.metrics()["swapped_out_bytes_total"] == 0


def test_a_client_that_leaves_takes_no_other_chats_snapshot_along(opaque_model):
    with local_server("-m", opaque_model, "--kv-paged", "-c", 256, "-np", 2, "--context-shift") as server:
        complete(server, STEM, 1, id_slot=0)
        with (
            endless(server, [*STEM[:20], *OTHER[:100]], id_slot=0, priority=-1) as preempted,
            endless(server, OTHER[50:], id_slot=1),
        ):
            wait_until(server, requests_waiting=1)
            preempted.close()
            wait_until(server, requests_processing=1)
        wait_until(server, requests_processing=0)
        assert cached(server, STEM) == 199
