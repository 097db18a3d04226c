"""Tests GPU memory on demand. An emulated kernel that touches a page that is not mapped ends its process."""

import itertools
import json
import random
import re
import time
from concurrent.futures import ThreadPoolExecutor, wait
from pathlib import Path

import pytest

import gpus
from gpus import OLD, SMALL, emulated_server, events_in, on_emulator
from serving import assert_stocks, cached, complete, eventually, prompts, wait_until
from support import cli, python

pytestmark = gpus.emulator_only

ON_DEMAND = ("--kv-paged", "--kv-on-demand")
SHIFTS_AT_256 = ("--context-shift", "--override-kv", "llama.context_length=int:256")

# A page is then 256 cells of a K or V tensor in the tiny models with one KV head of 32.
SMALL_PAGES = 16384


def mapped_bytes(pid):
    ranges = re.findall(r"^(\w+)-(\w+) .*emulator-page", Path(f"/proc/{pid}/maps").read_text(), re.MULTILINE)
    return sum(int(end, 16) - int(start, 16) for start, end in ranges)


class OtherProgram:
    """Takes the GPU's memory, but for a number of pages."""

    def __init__(self, folder):
        self._path = folder / "pages"
        self.variables = {"EMULATOR_PAGE_LIMIT": str(self._path), "EMULATOR_PAGE_BYTES": str(SMALL_PAGES)}
        self.leave(1 << 30)

    def leave(self, pages):
        (new := self._path.with_suffix(".new")).write_text(str(pages))
        new.replace(self._path)


@pytest.fixture
def other(tmp_path):
    return OtherProgram(tmp_path)


def test_an_idle_pool_of_262144_tokens_holds_under_2_percent_and_its_prefixes_still_hit(tiny_model):
    pool_bytes = 262144 * 3 * 2 * 2 * 64 * 2  # tokens, layers, K and V, heads, head size, f16
    (prompt,) = prompts(300)
    with emulated_server("-m", tiny_model("qwen3"), *ON_DEMAND, "-c", 262144, "-np", 4, "-b", 8192) as server:
        assert "16384 blocks of 16 tokens, with GPU memory on demand; paged attention in 3 of 3" in server.log()
        answer = complete(server, prompt)
        assert 0.02 * pool_bytes < mapped_bytes(server.process.pid) < 0.2 * pool_bytes
        eventually(lambda: mapped_bytes(server.process.pid) == 0)  # No request wakes the server meanwhile.
        assert server.metrics()["on_demand_bytes"] == 0
        again = complete(server, prompt)
        assert (again["tokens"], again["timings"]["cache_n"]) == (answer["tokens"], 288)
        assert server.metrics()["on_demand_bytes"] > 0


def test_pages_are_mapped_ahead_of_the_steps(tiny_model):
    with emulated_server(
        "-m", tiny_model(), *ON_DEMAND, "-c", 4096, "-b", 256, devices=str(OLD), EMULATOR_PAGE_BYTES=SMALL_PAGES
    ) as server:
        complete(server, prompts(20)[0], 1500)
    events = events_in(server.final_log)
    assert events["pages made on other threads"] >= 6 * 6 > 2 * events["pages made on the main thread"]


KINDS = {
    "plain": ("llama", SMALL, 6, []),
    "stock attention": ("llama", OLD, 6, []),
    "hybrid": ("lfm2", SMALL, 2, []),
    "window": ("gemma3", SMALL, 4, []),
    "draft": ("llama", SMALL, 12, ["--spec-type", "draft-simple", "--spec-draft-n-max", 2, "--spec-draft-p-min", 0]),
}


@pytest.mark.parametrize("kind", KINDS)
def test_while_another_program_has_the_memory_requests_pause_and_none_is_lost(tiny_model, other, kind):
    architecture, device, pages_a_step, flags = KINDS[kind]
    model, asked = tiny_model(architecture), prompts(150, 150, 150, 150, 700)
    flags = [*flags, "-md", model] if flags else []
    sizes = ["-c", 4096, "-np", 5, "-b", 64]
    with (
        emulated_server("-m", model, *ON_DEMAND, *sizes, *flags, devices=str(device), **other.variables) as server,
        ThreadPoolExecutor() as pool,
    ):
        wait_until(server, on_demand_bytes=0)
        whole = mapped_bytes(server.process.pid) // SMALL_PAGES  # A sliding window's cache is mapped whole.
        other.leave(0)
        answers = pool.submit(complete, server, asked, 60)
        wait_until(server, requests_waiting=5)
        other.leave(whole + 2 * pages_a_step)  # These hold 512 tokens.
        waiting = eventually(lambda: (m := server.metrics())["tokens_predicted_total"] >= 60 and m)
        wait_until(server, requests_running=0, requests_processing=1)
        time.sleep(0.2)
        assert (answers.done(), waiting["on_demand_bytes"] > 0) == (False, True)
        other.leave(1 << 30)
        assert_stocks(model, asked, answers.result(), 60)
    assert "the GPU's memory is full" in server.final_log


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_memory_that_comes_and_goes_at_random_leaves_stocks_tokens_with_forks_and_hits(tiny_model, other, architecture):
    chance = random.Random(0)
    model, stems = tiny_model(architecture), prompts(100, 200)
    asked = [[*chance.choice(stems), *tail] for tail in prompts(*[70] * 24, seed=1)]
    flags = ["-m", model, *ON_DEMAND, "-c", 4096, "-np", 8, "-b", 64]
    variables = other.variables | {"EMULATOR_PAGE_BYTES": 4096}
    with emulated_server(*flags, devices=str(OLD), **variables) as server, ThreadPoolExecutor(6) as pool:
        other.leave(0)
        answers = [pool.submit(complete, server, prompt, 30, n=2) for prompt in asked]
        for pages in itertools.count():
            other.leave(chance.randrange(pages + 1) + mapped_bytes(server.process.pid) // 4096 * (pages % 2))
            if not wait(answers, 0.03).not_done:
                break
        assert server.metrics()["prompt_tokens_cached_total"] > 0
    assert events_in(server.final_log)["refused pages"] > 0
    for i in range(2):
        assert_stocks(model, asked, [answer.result()[i] for answer in answers], 30)


def test_requests_that_have_shifted_take_turns_in_a_pool_that_has_shrunk(tiny_model, other):
    flags = ["-m", tiny_model(), *ON_DEMAND, "-c", 4096, "-np", 3, "-b", 32, *SHIFTS_AT_256]
    asked = prompts(240, 100, 60)
    with emulated_server(*flags, devices=str(OLD), **other.variables) as server:
        wait_until(server, on_demand_bytes=0)
        other.leave(2 * 6 + 1)
        answers = complete(server, asked, 400)
        assert min(server.metrics()[name] for name in ("preemptions_total", "swapped_in_bytes_total")) > 0
    assert [(len(answer["tokens"]), answer["truncated"]) for answer in answers] == [(400, True)] * 3


def test_a_server_that_falls_asleep_as_it_gives_memory_back_wakes_again(tiny_model):
    with emulated_server("-m", tiny_model(), *ON_DEMAND, "-c", 512, "--sleep-idle-seconds", 2) as server:
        first = complete(server, prompts(20)[0])
        eventually(lambda: server.ask("/props")["is_sleeping"])
        assert complete(server, prompts(20)[0])["tokens"] == first["tokens"]


def test_a_context_shift_needs_no_memory_for_the_rest_of_the_pool(tiny_model, other):
    flags = ["-m", tiny_model(), "-c", 4096, "-np", 1, *SHIFTS_AT_256]
    (prompt,) = prompts(200)
    with emulated_server(*flags, "--kv-paged") as server:
        expected = complete(server, prompt, 200)
    other.leave(2 * 6 + 1)
    with emulated_server(*flags, *ON_DEMAND, **other.variables) as server:
        answer = complete(server, prompt, 200)
    assert (answer["tokens"], answer["truncated"]) == (expected["tokens"], True)


def test_a_saved_slot_restores_into_a_pool_that_has_no_memory_yet(tiny_model, other, tmp_path):
    (prompt,) = prompts(600)
    flags = ["-m", tiny_model(), *ON_DEMAND, "-c", 4096, "-np", 1, "--slot-save-path", tmp_path]
    with emulated_server(*flags, **other.variables) as server:
        answer = complete(server, prompt)
        wait_until(server, on_demand_bytes=0)
        server.ask("/slots/0?action=save", {"filename": "slot"})
    with emulated_server(*flags, **other.variables) as server:
        server.ask("/slots/0?action=restore", {"filename": "slot"})
        assert cached(server, prompt) == 599
        assert complete(server, prompt)["tokens"] == answer["tokens"]


def test_the_engine_waits_for_memory_and_its_logits_are_those_of_a_run_alone(tiny_model, other):
    model = tiny_model()
    report = json.loads(
        cli(
            "verify",
            "-m",
            model,
            "--json",
            "--sequences",
            4,
            "-n",
            20,
            "-t",
            1,
            env=on_emulator(LLAMA_KV_ON_DEMAND="1") | other.variables,
        ).stdout
    )
    assert "with GPU memory on demand" in report["runs"][0]["description"]
    code = f"""
import os, pathlib, threading, time
import ggml_paged, numpy as np, serving
from test_cuda_on_demand import OtherProgram, mapped_bytes
other = OtherProgram(pathlib.Path(os.environ["EMULATOR_PAGE_LIMIT"]).parent)
asked, forced = serving.prompts(*[100] * 5, 600), serving.prompts(*[60] * 6, seed=1)

def logits(engine):
    kept = {{}}
    engine.generate(asked, 60, forced_tokens=forced, on_logits=lambda i, at, row: kept.update({{(i, at): row}}))
    return kept

def free_the_memory(engine):
    serving.eventually(lambda: (s := engine.stats()).generated_tokens >= 300 and s.running == 0)
    other.leave(1 << 30)

with ggml_paged.Engine({str(model)!r}, 4096, 1, threads=1) as engine:
    alone = logits(engine)
with ggml_paged.Engine({str(model)!r}, 4096, 6, threads=1, on_demand=True) as engine:
    assert mapped_bytes("self") == 0
    other.leave(2 * 6 + 1)
    threading.Thread(target=free_the_memory, args=[engine]).start()
    together = logits(engine)
    assert together.keys() == alone.keys() and engine.stats().preemptions > 0
    engine.check()
    assert mapped_bytes("self") == 0  # A request whose logits are kept leaves no prefix.
    engine.generate(asked[:1], 1)
    assert mapped_bytes("self") > 0
    engine.trim(evict=True)
    assert mapped_bytes("self") == 0
print(max(np.abs(together[key] - alone[key]).max() for key in alone))
"""
    done = python(code, env=on_emulator(EMULATOR_REPORT="1") | other.variables | gpus.IMPORTS_CUDA_TESTS)
    assert (float(done.stdout) <= report["tolerance"], events_in(done.stderr)["refused pages"] > 0) == (True, True)


def test_the_emulator_faults_on_a_page_that_is_not_mapped(tiny_model):
    code = f"""
import ctypes, re, ggml_paged
with ggml_paged.Engine({str(tiny_model())!r}, 4096, 1, threads=1, on_demand=True) as engine:
    engine.generate([[1] * 20], 1)
    address = int(re.search(r"^(\\w+)-.*emulator-page", open("/proc/self/maps").read(), re.MULTILINE)[1], 16)
    print(len(ctypes.string_at(address, 1)), flush=True)
    engine.trim(evict=True)
    ctypes.string_at(address, 1)
"""
    done = python(code, env=on_emulator(), check=False)
    assert (done.stdout, done.returncode) == ("1\n", -11)


def test_a_gpu_without_virtual_memory_takes_all_at_the_start_and_says_so(tiny_model):
    with emulated_server("-m", tiny_model(), *ON_DEMAND, EMULATOR_NO_VIRTUAL_MEMORY=1) as server:
        assert "no GPU memory comes on demand" in server.log()
        assert (len(complete(server, prompts(20)[0])["tokens"]), mapped_bytes(server.process.pid)) == (12, 0)


def test_a_pool_that_could_never_be_mapped_whole_is_refused(tiny_model):
    code = f"import ggml_paged; ggml_paged.Engine({str(tiny_model('qwen3'))!r}, 65536, 1, on_demand=True)"
    done = python(code, on_emulator(EMULATOR_FREE_MIB="300"), check=False)
    assert "the full KV cache needs 352 MiB on CUDA device 0, which has 300 free" in done.stderr
