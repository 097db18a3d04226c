"""In exact mode, a prompt that resumes from a window or a recurrent state gets the bits of a whole prefill."""

import contextlib

import pytest

from ggml_paged._server import local_server
from serving import assert_stocks, body, complete, endless, paged_server, prompts
from tiny_models import WINDOW, write_tiny_model


def reused_rightly(server, prompt, **options):
    """Checks the logits, and returns how many tokens were reused. The slot then holds nothing."""
    reused, alone = (complete(server, prompt, 1, n_probs=3, cache_prompt=reuse, **options) for reuse in (True, False))
    assert reused["completion_probabilities"] == alone["completion_probabilities"]
    return reused["timings"]["cache_n"]


def test_a_recurrent_state_is_shared_without_its_rejected_drafts(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "qwen35", mtp=True)
    flags = ["--kv-exact", "-c", 512, "-np", 2, "--spec-type", "draft-mtp", "--spec-draft-p-min", 0]
    with paged_server(model, *flags) as server:
        for prompt in prompts(40, 41, 42):
            free = complete(server, prompt, 12, cache_prompt=False)
            stopped = complete(server, prompt, 50, stop=[free["content"][4:6]], id_slot=0)
            assert stopped["timings"]["draft_n"] > stopped["timings"]["draft_n_accepted"]
            longer = [*prompt, *stopped["tokens"], 1]
            assert reused_rightly(server, longer, id_slot=1) == len(longer) - 2


def test_drafts_are_rolled_back_though_prompts_on_either_side_share_their_batch(tmp_path):
    """The drafts of slot 1 get a micro-batch of their own. The next, of slots 0 and 2, would move that slot's state."""
    model = write_tiny_model(tmp_path / "model.gguf", "qwen35", mtp=True)
    flags = ["--kv-exact", "-c", 4096, "-np", 3, "-ub", 8, "--spec-type", "draft-mtp", "--spec-draft-p-min", 0]
    first, middle, *others = prompts(30, 30, 40, 40)
    with paged_server(model, *flags) as server:
        alone = complete(server, middle, 400, n_probs=1, cache_prompt=False)
        with contextlib.closing(server.stream("/completion", body(middle, 400, n_probs=1, id_slot=1))) as events:
            with endless(server, first, id_slot=0, cache_prompt=False):  # This keeps the first state in place.
                streamed = [next(events)]
            for _ in range(10):
                complete(server, others, 1, cache_prompt=False)
            streamed += events
    assert [event["completion_probabilities"][0] for event in streamed[:-1]] == alone["completion_probabilities"]


def test_a_full_window_that_was_preempted_is_not_cut_back_past_what_it_kept(tiny_model):
    first, second = prompts(120, 120)
    flags = ["--kv-exact", "--swa-full", "--cache-ram", 0, "-c", 256, "-np", 2]
    with paged_server(tiny_model("gemma3"), *flags) as server:
        complete(server, [first, second], 20)
        assert server.metrics()["preemptions_total"] > 0
        assert reused_rightly(server, [*second[:110], 1]) == 0


@pytest.mark.parametrize(("kept", "reused"), [(100, 100), (99, 96), (96, 96), (95, 0)])
def test_a_window_that_has_left_its_slot_resumes_from_a_snapshot(tiny_model, kept, reused):
    first, second = prompts(100, 100)
    with paged_server(tiny_model("gemma3"), "--kv-exact", "--swa-full", "-c", 256, "-np", 1) as server:
        complete(server, first, 1)
        assert complete(server, [*first[:WINDOW], 1], 1)["timings"]["cache_n"] == WINDOW
        for prompt in (first, second):
            complete(server, prompt, 1)
        assert reused_rightly(server, [*first[:kept], 127 - first[kept % 100]]) == reused


def test_a_window_is_shared_with_another_slot_that_still_has_it(tiny_model):
    (text,) = prompts(200)
    with paged_server(tiny_model("gemma3"), "--kv-exact", "-c", 1024, "-np", 2, "--kv-snapshots", 0) as server:
        complete(server, text, 1, id_slot=0)
        assert reused_rightly(server, text[:100], id_slot=1) == 96


def test_restored_windows_take_room_once(tiny_model):
    """The window's pool has 256 cells, like the other. Twelve windows of their own would take 288."""
    (stem,) = prompts(64)
    asked = [[*stem, own] for own in range(12)]
    with paged_server(tiny_model("gemma3"), "--kv-exact", "-c", 256, "-np", 12, "--kv-watermark", 0) as server:
        for prompt in (stem, prompts(250, seed=1)[0]):
            complete(server, prompt, 1)
        together = complete(server, asked, 12, n_probs=1)
        assert server.metrics()["requests_running_peak"] == 12
        alone = [complete(server, prompt, 12, n_probs=1, cache_prompt=False) for prompt in asked]
    assert {answer["timings"]["cache_n"] for answer in together} == {64}
    assert [a["completion_probabilities"] for a in together] == [a["completion_probabilities"] for a in alone]


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_a_new_chat_resumes_after_the_system_prompt_of_one_other(tmp_path, architecture):
    model = write_tiny_model(tmp_path / "model.gguf", architecture, ascii_only=True)
    system = {"role": "system", "content": "Answer briefly. " * 20}
    with paged_server(model, "-c", 1024, "-np", 1, "-b", 64, "-ub", 64, "--chat-template", "chatml") as server:
        chats = [
            {"messages": [system, {"role": "user", "content": word * 100}], "max_tokens": 1} for word in ("ab", "cd")
        ]
        first, second = (server.ask("/v1/chat/completions", chat)["timings"]["cache_n"] for chat in chats)
    assert (first, second >= len(system["content"])) == (0, True)


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_a_restored_slot_goes_back_to_a_checkpoint_from_its_file(tiny_model, tmp_path, architecture):
    (text,) = prompts(100)
    flags = ["-c", 256, "-np", 1, "--slot-save-path", tmp_path]
    with paged_server(tiny_model(architecture), *flags) as server:
        first = complete(server, text, 60)
        server.ask("/slots/0?action=save", {"filename": "chat"})
    with paged_server(tiny_model(architecture), *flags) as server:
        server.ask("/slots/0?action=restore", {"filename": "chat"})
        again = complete(server, text, 60)
    assert again["timings"]["cache_n"] == 96
    assert_stocks(tiny_model(architecture), [text] * 2, [first, again], 60)


@pytest.mark.parametrize("drafter", ["draft-simple", "draft-mtp"])
def test_a_drafts_memory_comes_back_from_the_store(tmp_path, drafter):
    model = write_tiny_model(tmp_path / "model.gguf", "qwen35", mtp=drafter == "draft-mtp", letters="ab")
    flags = ["--kv-exact", "-c", 512, "--kv-store", tmp_path / "store", "--spec-type", drafter, "--spec-draft-p-min", 0]
    answers = []
    for _ in range(2):
        with paged_server(model, *flags, *(["-md", model] if drafter == "draft-simple" else [])) as server:
            answers.append(complete(server, prompts(100)[0], 40, n_probs=1))
    first, second = (answer["timings"] for answer in answers)
    assert (second["cache_n"], second["draft_n"]) == (96, first["draft_n"])
    assert second["draft_n_accepted"] == first["draft_n_accepted"] > 0
    assert answers[0]["completion_probabilities"] == answers[1]["completion_probabilities"]


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_snapshots_stay_within_their_budget_through_1000_chats(tiny_model, architecture):
    with paged_server(tiny_model(architecture), "-c", 2048, "-np", 8, "-t", 1, "--cache-ram", 2) as server:
        for hundred in range(10):
            chats = prompts(*[30] * 100, seed=hundred)
            answers = complete(server, chats, 2)
            follow_up = [*chats[-1], *answers[-1]["tokens"], 1]
            assert complete(server, follow_up, 1)["timings"]["cache_n"] == 31
            metrics = server.metrics()
            assert 1 << 19 < metrics["snapshot_bytes"] <= metrics["snapshot_budget_bytes"] == 1 << 20


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_a_slots_file_carries_no_checkpoint_of_an_earlier_prompt(tiny_model, tmp_path, architecture):
    text, other = prompts(200, 100)
    flags = ["-c", 256, "-np", 1, "--slot-save-path", tmp_path]
    with paged_server(tiny_model(architecture), *flags) as server:
        for prompt in (text, other, text):
            complete(server, prompt, 1)
        server.ask("/slots/0?action=save", {"filename": "chat"})
    with paged_server(tiny_model(architecture), *flags) as server:
        server.ask("/slots/0?action=restore", {"filename": "chat"})
        answer = complete(server, [*text[:100], 1], 12)
    assert_stocks(tiny_model(architecture), [[*text[:100], 1]], [answer], 12)


def test_a_context_shift_brings_earlier_keys_back_into_the_window(tiny_model):
    """The shift discards most of the last window, so the tokens after it attend to the end of the kept prompt."""
    (text,) = prompts(230)
    flags = ["-c", 256, "-np", 1, "--swa-full", "--context-shift"]
    options = {"n_keep": -1, "n_discard": 22, "n_probs": 1}
    with local_server("-m", tiny_model("gemma3"), "-kvu", "-fa", "on", *flags) as stock:
        right = complete(stock, text, 30, **options)
    with paged_server(tiny_model("gemma3"), *flags) as server:
        ours = complete(server, text, 30, **options)
    logprobs = [[position["logprob"] for position in answer["completion_probabilities"]] for answer in (ours, right)]
    assert (ours["truncated"], logprobs[0]) == (True, pytest.approx(logprobs[1], abs=0.02))
