"""What llama-server's slots reuse of each other's prompts under the flag."""

import pytest

from ggml_paged import Engine
from serving import assert_stocks, cached, complete, endless, paged_server, prompts

STEM, OTHER = prompts(320, 480)
KINDS = ["llama", "gemma3", "qwen35", "lfm2", "qwen2vl"]
ROOMY = ("-c", 2048, "-np", 4)


@pytest.mark.parametrize("drafts", [False, True])
@pytest.mark.parametrize("architecture", KINDS)
def test_requests_that_arrive_together_compute_their_stem_once_and_hold_it_once(tiny_model, architecture, drafts):
    model = tiny_model(architecture)
    flags = ["--spec-type", "draft-simple", "-md", model, "--spec-draft-n-max", 2] if drafts else []
    asked = [STEM + own for own in prompts(*[5] * 8, seed=1)]
    with paged_server(model, "-c", 512, "-np", 8, *flags) as server:
        answers = complete(server, asked, 10)
        metrics = server.metrics()
    assert [answer["timings"]["cache_n"] for answer in answers] == [0] + [320] * 7
    assert (metrics["prompt_tokens_total"], metrics["requests_running_peak"]) == (320 + 8 * 5, 8)
    assert metrics["prefix_hit_ratio"] == pytest.approx(7 * 320 / (8 * 325), abs=1e-4)
    assert_stocks(model, asked, answers, 10)


def test_a_conversation_reuses_every_token_of_its_slot_and_stays_shareable(tiny_model):
    asked, answers = [STEM[:21]], []
    with paged_server(tiny_model(), *ROOMY) as server:
        for turn in range(4):
            answers.append(complete(server, asked[-1], 30, id_slot=0))
            asked.append([*asked[-1], *answers[-1]["tokens"][:9], 127 - answers[-1]["tokens"][9], *OTHER[:turn]])
        assert cached(server, asked[-2], id_slot=1) == (len(asked[-2]) - 1) // 16 * 16
    assert [answer["timings"]["cache_n"] for answer in answers[1:]] == [len(prompt) + 9 for prompt in asked[:3]]
    assert_stocks(tiny_model(), asked[:-1], answers, 30)


@pytest.mark.parametrize(("architecture", "repeated"), [("llama", 319), ("gemma3", 319), ("qwen35", 316)])
@pytest.mark.parametrize("slots", [1, 4])
def test_a_salt_keeps_prompts_apart_and_cache_prompt_false_keeps_one_out(tiny_model, architecture, repeated, slots):
    with paged_server(tiny_model(architecture), "-c", 2048, "-np", slots) as server:
        assert [cached(server, STEM, cache_salt="a") for _ in range(2)] == [0, repeated]
        assert cached(server, STEM, cache_salt="b") == 0
        assert cached(server, STEM, cache_prompt=False) == 0
        assert [cached(server, STEM) for _ in range(2)] == [0, repeated]
        assert cached(server, STEM, cache_prompt=False) == 0
        assert cached(server, STEM, cache_salt="c") == 0
        assert cached(server, STEM) >= 304


def test_a_live_request_shares_its_prompt(tiny_model):
    with paged_server(tiny_model(), *ROOMY, "--context-shift") as server, endless(server, STEM):
        assert cached(server, [*STEM, 1]) >= 320


@pytest.mark.parametrize("architecture", KINDS)
def test_a_prefix_that_left_the_pool_comes_back_from_host_memory(tiny_model, architecture):
    with paged_server(tiny_model(architecture), "-c", 512, "-np", 2) as server:
        complete(server, STEM)
        complete(server, OTHER)
        again = complete(server, STEM)
    assert again["timings"]["cache_n"] >= 304
    assert_stocks(tiny_model(architecture), [STEM], [again], 12)


def test_other_kinds_of_cache_share_where_every_layer_can_go_on(other_kind):
    stem = STEM[:90]
    with paged_server(other_kind, *ROOMY) as server:
        first = complete(server, stem, 8, id_slot=0)
        asked = [[*stem, *first["tokens"], 1], [*stem[:-2], 1, 2, 3], [*stem[:20], 1]]
        answers = [complete(server, prompt, 8, id_slot=slot) for slot, prompt in enumerate(asked, 1)]
    longer, edited, _ = (answer["timings"]["cache_n"] for answer in answers)
    assert (longer, edited) == ((96, 80) if "qwen2vl" in other_kind.name else (97, 86))
    assert_stocks(other_kind, asked, answers, 8)


def test_erasing_a_slot_forgets_its_prompt(tiny_model, tmp_path):
    with paged_server(tiny_model(), *ROOMY, "--slot-save-path", tmp_path) as server:
        complete(server, STEM, id_slot=1)
        server.ask("/slots/1?action=erase", {})
        assert cached(server, STEM) == 0


def test_the_store_outlives_the_server_and_is_bound_to_its_settings(tiny_model, tmp_path):
    def reused(*flags):
        with paged_server(tiny_model(), *ROOMY, "--kv-store", tmp_path / "store", *flags) as server:
            return complete(server, STEM)

    assert reused()["timings"]["cache_n"] == 0
    again = reused()
    assert again["timings"]["cache_n"] == 304
    assert_stocks(tiny_model(), [STEM], [again], 12)
    assert reused("--rope-freq-base", 500)["timings"]["cache_n"] == 0
    assert reused("-ctv", "q8_0")["timings"]["cache_n"] == 0
    with Engine(tiny_model(), store=tmp_path / "store") as engine:
        assert engine.generate([STEM])[0].cached_tokens == 304
