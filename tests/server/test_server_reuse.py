"""Under the flag llama-server computes no more of a prompt than stock does, but for a part of a block."""

import pytest

from ggml_paged._server import local_server
from serving import assert_stocks, cached, complete, paged_server, prompts

CHAT, OTHER = prompts(600, 300)
TITLE = [*CHAT[:9], *OTHER[:30]]  # A chat template gives all prompts the same first tokens.


def restored(server, prompt, slot=0):
    complete(server, prompt, 1, id_slot=slot)
    for action in ("save", "erase", "restore"):
        server.ask(f"/slots/{slot}?action={action}", {"filename": "chat"})


def many_chats_take_turns(server):
    chats = prompts(*[700] * 12)
    for chat in chats:
        complete(server, chat, 1)
    return [cached(server, chat + OTHER[: 20 * turn]) for turn in (1, 2) for chat in chats]


def a_restored_chat_goes_on_around_another(server):
    restored(server, CHAT)
    return [cached(server, prompt) for prompt in (CHAT + OTHER[:20], TITLE, CHAT + OTHER[:40], TITLE + OTHER, TITLE)]


def another_chat_comes_first_after_a_restore(server):
    restored(server, CHAT)
    return [cached(server, prompt) for prompt in (TITLE, CHAT + OTHER[:20])]


def a_private_request_comes_first_after_a_restore(server):
    restored(server, CHAT)
    return [cached(server, TITLE, cache_prompt=False), cached(server, CHAT + OTHER[:20])]


def a_restored_chat_is_asked_for_two_answers(server):
    restored(server, CHAT)
    return [answer["timings"]["cache_n"] for answer in complete(server, CHAT + OTHER[:20], 2, n=2)]


def a_restored_chat_moves_to_another_slot(server):
    restored(server, CHAT)
    return [cached(server, CHAT + OTHER[: 20 * (slot + 1)], id_slot=slot) for slot in (0, 1)]


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
@pytest.mark.parametrize(
    ("scene", "slots"),
    [
        (many_chats_take_turns, 1),
        (a_restored_chat_goes_on_around_another, 1),
        (another_chat_comes_first_after_a_restore, 1),
        (a_private_request_comes_first_after_a_restore, 1),
        (a_restored_chat_is_asked_for_two_answers, 2),
        (a_restored_chat_moves_to_another_slot, 2),
    ],
)
def test_it_reuses_what_stock_does(tiny_model, tmp_path, architecture, scene, slots):
    flags = ["-c", 1024 * slots, "-np", slots, "-t", 1, "--slot-save-path", tmp_path]
    with local_server("-m", tiny_model(architecture), "-kvu", "-fa", "on", *flags) as stock:
        stocks = scene(stock)
    with paged_server(tiny_model(architecture), *flags) as server:
        ours = scene(server)
    assert max(ours) >= len(CHAT) - 16
    assert all(own > theirs - 16 for own, theirs in zip(ours, stocks, strict=True)), (ours, stocks)


def test_restored_kv_gives_stocks_tokens_from_any_slot_and_stays_out_of_the_store(tiny_model, tmp_path):
    """Two answers that take turns scatter the saved slot's blocks, so that its file is not in token order."""
    flags = ["-c", 1024, "-np", 3, "--slot-save-path", tmp_path]
    with paged_server(tiny_model(), *flags) as server:
        complete(server, OTHER[:200], 1, id_slot=1)
        complete(server, CHAT[:100], 1, id_slot=0)
        server.ask("/slots/1?action=erase", {})
        complete(server, CHAT[:205], 1, id_slot=0)
        server.ask("/slots/0?action=save", {"filename": "chat"})
    with paged_server(tiny_model(), *flags, "--kv-store", tmp_path / "store") as server:
        server.ask("/slots/0?action=restore", {"filename": "chat"})
        asked = [CHAT[:230], CHAT[:230], [*CHAT[:150], 1], CHAT[:300]]
        answers = complete(server, asked[0], 40, id_slot=0, n=2)
        answers += [complete(server, prompt, 40, id_slot=2) for prompt in asked[2:]]
    assert [answer["timings"]["cache_n"] for answer in answers] == [205, 205, 144, 224]
    assert_stocks(tiny_model(), asked, answers, 40)
    assert list((tmp_path / "store").iterdir()) == []


@pytest.mark.parametrize("system_tokens", [20, 400])
def test_under_cache_reuse_chats_that_drop_their_oldest_turn_compute_only_the_newest(tiny_model, system_tokens):
    """The chats take turns, and have the same system prompt."""
    system, *turns = prompts(system_tokens, *[50] * 30, seed=1)
    histories = [[[who * 10 + i, *turns[who * 10 + i]] for i in range(10)] for who in range(3)]
    with paged_server(tiny_model(), "-c", 4096, "-np", 4, "--cache-reuse", 32) as server:
        computed = [
            complete(server, sum(history[first : first + 7], system), 1)["timings"]["prompt_n"]
            for first in range(4)
            for history in histories
        ]
    assert computed[3:] == [51] * 9
