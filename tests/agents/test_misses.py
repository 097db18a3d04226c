"""A request's timings and one line of the log say how much of its prompt matched, and why no more was reused."""

import pytest

from ggml_paged._server import local_server
from serving import complete, eventually, paged_server, prompts

TEXT, OTHER = ([0, *prompt] for prompt in prompts(199, 239))
OTHER[0] = 1


def report(server, prompt, **options):
    timings = complete(server, prompt, 1, **options)["timings"]
    return timings["cache_matched"], timings["cache_n"], timings.get("cache_miss")


def edited_at(position):
    return [*TEXT[:position], 127 - TEXT[position], *TEXT[position + 1 :]]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_a_first_prompt_and_its_continuation_have_no_miss(tiny_model, architecture):
    with paged_server(tiny_model(architecture), "-c", 512, "-np", 1) as server:
        assert report(server, TEXT) == (0, 0, None)
        assert report(server, [*TEXT, *OTHER]) == (200, 200, None)
        assert report(server, TEXT)[::2] == (200, None)


def test_a_prompt_says_where_it_diverged(tiny_model):
    with paged_server(tiny_model(), "-c", 1024, "-np", 2) as server:
        report(server, TEXT, id_slot=0)
        assert report(server, edited_at(70), id_slot=1) == (70, 64, "diverged")
        assert report(server, OTHER) == (0, 0, "diverged")
        eventually(lambda: ": 70 tokens matched, 64 reused: diverged at token 70\n" in server.log())


def test_a_hybrid_that_diverges_between_snapshots_says_that_it_has_none(tiny_model):
    with paged_server(tiny_model("qwen35"), "-c", 1024, "-np", 1) as server:
        report(server, TEXT)
        assert report(server, edited_at(70)) == (70, 0, "no snapshot")
        assert report(server, edited_at(75)) == (75, 64, "diverged")


def test_an_edit_near_the_end_resumes_a_micro_batch_before_it_as_in_stock(tiny_model):
    with paged_server(tiny_model("qwen35"), "-c", 1024, "-np", 1, "-ub", 32) as server:
        report(server, TEXT)
        assert report(server, edited_at(170)) == (170, 164, "diverged")


@pytest.mark.parametrize("architecture", ["llama", "qwen35"])
def test_a_prompt_whose_blocks_are_gone_says_that_they_were_evicted(tiny_model, architecture):
    with paged_server(tiny_model(architecture), "-c", 256, "-np", 1, "--cache-ram", 0) as server:
        report(server, TEXT)
        report(server, OTHER)
        matched, reused, miss = report(server, TEXT)
    assert (matched, reused <= 16, miss) == (200, True, "evicted")


@pytest.mark.parametrize(("mib", "miss"), [(1, "evicted"), (0, "no snapshot")])
def test_a_prompt_whose_snapshot_is_gone_says_so(agent_model, mib, miss):
    with paged_server(agent_model("hybrid"), "-c", 8192, "-np", 1, "--kv-snapshots", mib) as server:
        for prompt in (TEXT, *prompts(*[400] * 8, seed=1)):
            report(server, prompt)
        assert report(server, TEXT) == (200, 0, miss)


def test_a_report_tells_nothing_of_another_salt_a_private_request_or_an_erased_slot(tiny_model, tmp_path):
    with paged_server(tiny_model(), "-c", 1024, "-np", 1, "--slot-save-path", tmp_path) as server:
        assert report(server, TEXT, cache_prompt=False) == (0, 0, "private")
        assert [report(server, TEXT, cache_salt=salt) for salt in (None, "a", "b")] == [(0, 0, None)] * 3
        assert report(server, TEXT, cache_salt="a", cache_prompt=False) == (0, 0, "private")
        assert report(server, TEXT, cache_salt="a") == (200, 192, None)
        server.ask("/slots/0?action=erase", {})
        assert report(server, TEXT, cache_salt="a") == (0, 0, None)


def test_without_the_flag_timings_are_stocks(tiny_model):
    with local_server("-m", tiny_model(), "-c", 256) as server:
        assert {"cache_matched", "cache_miss"} & complete(server, TEXT, 1)["timings"].keys() == set()
