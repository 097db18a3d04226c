"""In exact mode, a prompt that resumes from a window or a recurrent state gets the bits of a whole prefill."""

import contextlib

import pytest

from serving import body, complete, endless, paged_server, prompts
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


@pytest.mark.parametrize(("kept", "reused"), [(100, 100), (99, 99), (98, 0), (10, 0)])
def test_a_full_window_from_the_prompt_cache_serves_only_where_it_is_whole(tiny_model, kept, reused):
    first, second = prompts(100, 100)
    with paged_server(tiny_model("gemma3"), "--kv-exact", "--swa-full", "-c", 256, "-np", 1) as server:
        complete(server, first, 1)
        assert complete(server, [*first[:WINDOW], 1], 1)["timings"]["cache_n"] == WINDOW
        for prompt in (first, second):
            complete(server, prompt, 1)
        assert reused_rightly(server, [*first[:kept], 127 - first[kept % 100]]) == reused


@pytest.mark.parametrize("length", range(93, 99))
def test_a_checkpoint_serves_only_where_its_window_is_whole(tiny_model, length):
    """The first prompt leaves a checkpoint of 96 tokens. The second resumes from it, and leaves one of 95."""
    text, other = prompts(100, 240)
    with paged_server(tiny_model("gemma3"), "--kv-exact", "-c", 256, "-np", 1, "-b", 64, "-ub", 32) as server:
        for prompt in (text, other, [*text[:97], 1, 2], other):
            complete(server, prompt, 8)
        assert reused_rightly(server, text[:length]) == (95 if length >= 96 else 63)
