"""Where stock attention reads or converts all cells up to the last in use, running requests stay at the start."""

import random
import re

import pytest

import gpus
from gpus import OLD, emulated_server, events_in, on_emulator
from serving import assert_stocks, complete, prompts
from support import python

pytestmark = gpus.emulator_only

Q8_0 = ["-ctk", "q8_0", "-ctv", "q8_0"]
WITHOUT_LISTS = {"EMULATOR_NO_KV_ROWS": 1}


def widest(log):
    return max(map(int, re.findall(r"stock attention over (\d+) cells", log)))


@pytest.mark.parametrize("swap", [[], ["--kv-swap", 0]], ids=["with swap space", "without"])
@pytest.mark.parametrize(
    ("architecture", "types", "variables"),
    [("llama", [], WITHOUT_LISTS), ("qwen3", Q8_0, {})],
    ids=["without lists of cells", "converting quantised KV"],
)
def test_a_short_chat_in_a_warm_pool_reads_only_its_own_cells_and_still_hits(
    tiny_model, architecture, types, variables, swap
):
    asked = prompts(*[300] * 20)
    flags = ["-m", tiny_model(architecture), "--kv-paged", "-c", 16384, "-np", 1, *types, *swap]
    with emulated_server(*flags, devices=str(OLD), **variables) as server:
        first, again = ([complete(server, prompt, 2) for prompt in asked] for _ in range(2))
        assert server.metrics()["swapped_in_bytes_total"] == 0
    assert [(a["tokens"], a["timings"]["cache_n"]) for a in again] == [(a["tokens"], 288) for a in first]
    assert widest(server.final_log) == 512


@pytest.mark.parametrize("architecture", ["llama", "qwen4exp"])
def test_the_engine_does_the_same_and_so_does_sparse_attention(tiny_model, architecture):
    code = f"""
import ggml_paged
with ggml_paged.Engine({str(tiny_model(architecture))!r}, 8192, 1, threads=1, snapshot_bytes=1 << 24) as engine:
    print(min([engine.generate([prompt], 1)[0].cached_tokens for prompt in {prompts(*[200] * 12)} * 2][12:]))
"""
    done = python(code, env=on_emulator(str(OLD), EMULATOR_REPORT="1", EMULATOR_NO_KV_ROWS="1"))
    assert (int(done.stdout) >= 192, widest(done.stderr)) == (True, 256)


def test_a_full_pool_keeps_the_latest_chats_as_their_blocks_move(tiny_model):
    asked = prompts(*[400] * 8)
    flags = ["-m", tiny_model(), "--kv-paged", "-c", 2048, "-np", 1, "--kv-swap", 0]
    with emulated_server(*flags, devices=str(OLD), **WITHOUT_LISTS) as server:
        first, again = ([complete(server, prompt, 4) for prompt in chats] for chats in (asked, asked[:-5:-1]))
    assert [answer["timings"]["cache_n"] >= 384 for answer in again] == [True] * 4
    assert_stocks(tiny_model(), asked + asked[:-5:-1], first + again, 4)
    assert widest(server.final_log) == 512


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_running_requests_that_share_blocks_keep_stocks_answers_as_the_blocks_move(tiny_model, architecture):
    chance, (long, stem, *tails) = random.Random(0), prompts(900, 200, *[30] * 9)
    asked = [chance.choice([long, stem, stem, []]) + tail for tail in tails]
    flags = ["-m", tiny_model(architecture), "--kv-paged", "-c", 2048, "-np", 3]
    with emulated_server(*flags, devices=str(OLD), **WITHOUT_LISTS) as server:
        answers = complete(server, asked, 24) + complete(server, asked[::-1], 24)
    assert_stocks(tiny_model(architecture), asked + asked[::-1], answers, 24)


@pytest.mark.parametrize("slots", [[], ["-np", 4]], ids=["stock's unified cache", "stock's split caches"])
def test_chats_that_take_turns_convert_no_more_cells_than_in_stock(tiny_model, slots):
    def converted(*flags):
        chats = prompts(900, 60, 500, 150)
        flags = ["-m", tiny_model("qwen3"), "-c", 8192, *Q8_0, *slots, *flags]
        with emulated_server(*flags, devices=str(OLD)) as server:
            for turn, added in enumerate(prompts(*[40] * 12)):
                chat = chats[turn % len(chats)]
                chat += complete(server, chat, 20)["tokens"] + added
        return events_in(server.final_log)["cells under stock attention"]

    ours, stock = converted("--kv-paged"), converted()
    print(ours, stock)
    assert 0 < ours <= stock
