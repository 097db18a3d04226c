"""On coding agents' traces, the server computes no more than stock in equal memory, and little more than it must."""

import json
import os

import pytest

from ggml_paged._bench import agents
from ggml_paged._bench.agent_traces import MAX_LENGTH, agent_trace
from ggml_paged._server import local_server
from ggml_paged.cli import main
from support import BUILD

NO_COMPUTE = {"LD_PRELOAD": BUILD / "bin" / "libno-compute.so"}


def serving(model, flags):
    """A recurrent state can take drafts only in a graph that is computed."""
    return local_server(*agents.common_flags(model, 1), "--spec-type", "none", *flags, variables=NO_COMPUTE)


def computes_fewer(server, trace, perfect, limit):
    """True if the server computes fewer than `limit` tokens. It stops once even a perfect cache would reach them."""
    least = sum(perfect)
    for call, needed in zip(trace, perfect, strict=True):
        if least >= limit:
            break
        (timings,) = agents.replay(server, [call])
        assert "cache_matched" not in timings
        least += timings["prompt_n"] - needed
    return least < limit


def compare(model, trace, sides, perfect, factor):
    """Returns the tokens that we compute, and the stock settings of whose tokens that is over `factor` times."""
    with serving(model, sides[agents.PAGED]) as server:
        timings = agents.replay(server, trace)
    assert "cache_matched" in timings[0]
    ours, better = sum(one["prompt_n"] for one in timings), []
    for side, flags in sides.items():
        if side != agents.PAGED and ours > factor * sum(perfect):
            with serving(model, flags) as server:
                better += [side] if computes_fewer(server, trace, perfect, ours / factor) else []
    return ours, better


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["plain", "window", "hybrid", "sparse"])
def test_no_trace_computes_more_than_stock(agent_model, kind):
    model = agent_model(kind)
    snapshot = agents.snapshot_mib(agents.common_flags(model, 1))
    sums, perfect_sum = dict.fromkeys([8, 27, 100], 0), 0
    for seed in range(int(os.environ.get("TRACES", "200"))):
        trace = agent_trace(seed, agents.CALLS)
        with serving(model, []) as server:
            perfect = agents.perfect_prefill(server, trace)
        perfect_sum += sum(perfect)
        for room in sums:
            ours, better = compare(model, trace, agents.sides(snapshot, room), perfect, 1.05)
            assert better == [], f"trace {seed}, with room for {room}"
            sums[room] += ours
    print({f"over a perfect cache, with room for {room}": round(ours / perfect_sum, 3) for room, ours in sums.items()})
    assert max(sums[27], sums[100]) <= 1.15 * perfect_sum


@pytest.mark.parametrize(("seed", "room"), [(14, 8), (97, 27)])
def test_a_sparse_model_keeps_four_agents_chats_that_host_memory_has_no_room_for(agent_model, seed, room):
    model, trace = agent_model("sparse"), agent_trace(seed, agents.CALLS)
    sides = agents.sides(agents.snapshot_mib(agents.common_flags(model, 1)), room)
    with serving(model, []) as server:
        perfect = agents.perfect_prefill(server, trace)
    assert compare(model, trace, sides, perfect, 1.05)[1] == []


def test_the_benchmarks_row_counts_tokens_against_stock_and_a_perfect_cache(agent_model, monkeypatch, capsys):
    monkeypatch.setattr(agents, "CALLS", 30)
    monkeypatch.setattr(agents, "ROOM", 8)
    monkeypatch.setattr(agents, "SLOT_SIMILARITIES", [0.5])
    model = str(agent_model("hybrid"))
    assert main(["bench", "serve", "--rows", "coding-agent-hybrid", "-m", model, "-t", "1", "--json"]) == 0
    paged, *stock = json.loads(capsys.readouterr().out)
    assert 1 <= paged["over_perfect"] <= 1.15 < min(side["over_perfect"] for side in stock)
    assert paged["over_stock"] == paged["prefilled"] / min(side["prefilled"] for side in stock)
    # The long form counts the same tokens, though it computes nothing.
    trace, sides = agent_trace(0, 30), agents.sides(agents.snapshot_mib(agents.common_flags(model, 1)), 8)
    with serving(model, []) as server:
        perfect = agents.perfect_prefill(server, trace)
    best = min(stock, key=lambda side: side["prefilled"])
    sides = {side: sides[side] for side in (agents.PAGED, best["side"])}
    for margin, better in ((-1, []), (1, [best["side"]])):
        factor = paged["prefilled"] / (best["prefilled"] + margin)
        assert compare(model, trace, sides, perfect, factor) == (paged["prefilled"], better)


def test_traces_have_every_kind_of_rewriting_and_fit_a_slot():
    chats = [call.messages for seed in range(10) for call in agent_trace(seed, agents.CALLS)]
    assert max(sum(len(text) + 15 for message in chat for text in message.values()) for chat in chats) < MAX_LENGTH
    assert any(message["content"] == "[cleared]" for chat in chats for message in chat)
    assert any(sum(message["role"] == "user" for message in chat) > 1 for chat in chats)
    assert len({chat[0]["content"] for chat in chats}) > 10  # The system prompts beyond ten are those of sub-agents.
    assert agent_trace(3, 20) == agent_trace(3, 20) != agent_trace(4, 20)
