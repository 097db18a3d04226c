"""With the snapshots' budget full, a chat still resumes where agents and chat front ends come back to."""

import contextlib
import math
import random

import pytest

from ggml_paged._bench.agent_traces import TEMPLATE, Call
from ggml_paged._bench.agents import replay
from serving import paged_server

SNAPSHOT_MIB = 0.2

pytestmark = pytest.mark.parametrize("kind", ["window", "hybrid"])


def text(length):
    return "".join(["a", *random.choices("abcdefghijklmnopqrstuvwxyz ", k=length - 2), "."])


def message(role, length, start=""):
    return {"role": role, "content": start + text(length)}


@pytest.fixture
def with_room(agent_model, kind):
    """with_room(n) is a server whose budget holds about n snapshots. Its one slot keeps nothing for a second chat."""
    random.seed(0)

    @contextlib.contextmanager
    def start(room):
        budget = ["--kv-snapshots", math.ceil(room * SNAPSHOT_MIB)]
        with paged_server(
            agent_model(kind), "-c", 32768, "-np", 1, "-t", 1, "--chat-template", TEMPLATE, *budget
        ) as up:
            yield up
            metrics = up.metrics()
            assert metrics["snapshot_budget_bytes"] / 2 < metrics["snapshot_bytes"] <= metrics["snapshot_budget_bytes"]

    return start


def answer(server, chat, thought=40):
    """Appends the model's answer to the chat, and returns the request's timings."""
    call = Call(list(chat), text(thought), text(10))
    chat.append({"role": "assistant", "content": call.reply, "reasoning_content": call.reasoning})
    return replay(server, [call])[0]


def use_tools(server, chat, calls):
    for _ in range(calls):
        answer(server, chat, 10)
        chat.append(message("tool", 200))


def test_the_users_turn_after_many_tool_calls_reuses_all_before_them(with_room):
    chat = [message("system", 600), message("user", 100), message("assistant", 50), message("user", 400)]
    with with_room(8) as server:
        use_tools(server, chat, 20)
        timings = answer(server, [*chat, message("user", 20)])
    assert timings["cache_matched"] - 16 < timings["cache_n"] > 1150


@pytest.mark.parametrize("echoes", [True, False])
def test_a_chat_goes_on_after_its_sub_agents_calls(with_room, echoes):
    common = text(500)
    main = [message("system", 300, common), message("user", 800)]
    with with_room(8) as server:
        answer(server, main)
        if not echoes:
            del main[-1]["reasoning_content"]
        use_tools(server, [message("system", 300, common), message("user", 100)], 25)
        assert answer(server, [*main, message("tool", 100)])["prompt_n"] < 220


def test_thinking_chats_that_take_turns_all_hit_with_room_for_few_more(with_room):
    chats = [[message("system", 600)] for _ in range(7)]
    with with_room(10) as server:
        rounds = []
        for _ in range(4):
            for chat in chats:
                chat.append(message("user", 100))
            rounds.append([answer(server, chat, 150)["cache_n"] for chat in chats])
    assert (set(rounds[0]) <= {0, 16}, min(map(min, rounds[1:])) >= 600) == (True, True)


def test_a_start_that_many_share_outlasts_their_long_ends(with_room):
    system = message("system", 600)
    with with_room(8) as server:
        reused = [answer(server, [system, message("user", 900)], 10)["cache_n"] for _ in range(20)]
    assert min(reused[1:]) >= 600


def test_an_edit_anywhere_in_a_loaded_chat_loses_little(with_room):
    chat = [message("system", 300)]
    for _ in range(8):
        chat += [message("user", 1200), message("assistant", 50)]
    with with_room(10) as server:
        answer(server, [*chat, message("user", 20)])
        edits = [answer(server, [*chat[:i], message("user", 20)]) for i in (13, 9, 5)]
    assert [timings["cache_matched"] - timings["cache_n"] < 1400 for timings in edits] == [True] * 3
