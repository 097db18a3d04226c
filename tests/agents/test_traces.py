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


def computed_by_each(model, traces, room):
    """Returns, for each trace, the tokens that we compute, those of stock's best setting, and a perfect cache's."""
    common = agents.common_flags(model, 1)
    sides, counts = agents.sides(agents.snapshot_mib(common), room), []
    for trace in traces:
        computed = {}
        for side, flags in sides.items():
            with local_server(*common, *flags, variables=NO_COMPUTE) as server:
                timings = agents.replay(server, trace)
                assert ("cache_matched" in timings[0]) == (side == agents.PAGED)
                computed[side] = sum(one["prompt_n"] for one in timings)
                if side == agents.PAGED:
                    perfect = sum(agents.perfect_prefill(server, trace))
        counts.append((computed.pop(agents.PAGED), min(computed.values()), perfect))
    return counts


@pytest.mark.slow
@pytest.mark.parametrize("room", [8, 27, 100])
@pytest.mark.parametrize("kind", ["plain", "window", "hybrid", "sparse"])
def test_no_trace_computes_more_than_stock(agent_model, kind, room):
    traces = (agent_trace(seed, agents.CALLS) for seed in range(int(os.environ.get("TRACES", "200"))))
    counts = computed_by_each(agent_model(kind), traces, room)
    ours, stock, perfect = map(sum, zip(*counts, strict=True))
    worst = max(own / best for own, best, _ in counts)
    print(f"over a perfect cache: {ours / perfect:.3f}, stock {stock / perfect:.3f}; worst over stock: {worst:.3f}")
    assert worst <= 1.05
    assert room < 27 or ours <= 1.15 * perfect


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
    ((ours, best, _),) = computed_by_each(agent_model("hybrid"), [agent_trace(0, 30)], 8)
    assert (ours, ours / best) == (paged["prefilled"], paged["over_stock"])


def test_traces_have_every_kind_of_rewriting_and_fit_a_slot():
    chats = [call.messages for seed in range(10) for call in agent_trace(seed, agents.CALLS)]
    assert max(sum(len(text) + 15 for message in chat for text in message.values()) for chat in chats) < MAX_LENGTH
    assert any(message["content"] == "[cleared]" for chat in chats for message in chat)
    assert any(sum(message["role"] == "user" for message in chat) > 1 for chat in chats)
    assert len({chat[0]["content"] for chat in chats}) > 10  # The system prompts beyond ten are those of sub-agents.
    assert agent_trace(3, 20) == agent_trace(3, 20) != agent_trace(4, 20)
