"""`ggml-paged serve`, alone and with replicas."""

import contextlib
import itertools
import os
import random
import re
import signal
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ggml_paged._server import LOOPBACK, Client, ServerError, free_ports, running
from ggml_paged.cli import main, serve
from ggml_paged.cli.replicas import router_command
from serving import complete, eventually, paged_server
from support import cli
from tiny_models import write_tiny_model


@contextlib.contextmanager
def served(log, *flags):
    client = Client(*free_ports(1))
    command = [sys.executable, "-m", "ggml_paged", "serve", *map(str, flags), "--port", str(client.port)]
    with log.open("wb") as file, running(command, file) as process:
        assert client.wait_for(process, "/v1/models"), log.read_text()
        yield client, process


def listening_addresses(pid):
    """Returns the addresses on which the process listens, in the hexadecimal notation of /proc/net/tcp."""
    sockets = {link.readlink().name for link in Path(f"/proc/{pid}/fd").iterdir() if link.exists()}
    tables = [path.read_text() for path in Path("/proc/net").glob("tcp*")]
    rows = [line.split() for table in tables for line in table.splitlines()[1:]]
    return {row[1].partition(":")[0] for row in rows if row[3] == "0A" and f"socket:[{row[9]}]" in sockets}


def test_serve_runs_paged_on_loopback_with_a_pool_for_its_slots(tiny_model, tmp_path):
    with served(tmp_path / "log", "-m", tiny_model()) as (server, process):
        assert complete(server, [1, 2, 3])["tokens_predicted"] == 12
        metrics = server.metrics()
        assert (metrics["op_runs_total"] > 0, metrics["blocks"] * 16) == (True, 32 * 2048)
        assert server.ask("/props")["total_slots"] == 32
        assert listening_addresses(process.pid) == {"0100007F"}


def test_llama_servers_flags_pass_through_and_replace_the_defaults(tiny_model, monkeypatch):
    ours, theirs = serve.split(["-md", "d", "-m", "m", "-mg", "0", "--port=1", "-np", "2", "--ctx_size", "512"])
    assert (ours, theirs) == (["-m", "m", "--port=1"], ["-md", "d", "-mg", "0", "-np", "2", "--ctx_size", "512"])
    assert serve.with_defaults(Path("m"), theirs, 1) == ["-m", "m", "--kv-paged", "--metrics", *theirs]
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "3")
    assert serve.with_defaults(tiny_model(), ["-t", "1"], 2)[4:] == ["-c", "3072", "-t", "1"]


def test_a_small_batch_lowers_the_default_number_of_slots(tiny_model, tmp_path):
    with served(tmp_path / "log", "-m", tiny_model(), "-b", 16) as (server, _):
        assert complete(server, [1, 2, 3])["tokens_predicted"] == 12
        assert server.ask("/props")["total_slots"] == 16


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "no such.gguf"], "no such file"),
        (["--replicas", 0], "from 1 to"),
        (["--replicas", 2, "-x"], "did not start"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tiny_model, flags, cause):
    done = cli("serve", "-m", tiny_model(), *flags, check=False)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_replicas_without_the_router_say_what_to_install(tiny_model, monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "sglang_router", None)
    assert main(["serve", "-m", str(tiny_model()), "--replicas", "2"]) == 2
    assert "pip install 'sglang-router" in capsys.readouterr().err


def replicas_in(log):
    """Returns a client for each replica that the log names, by process id."""
    found = re.findall(r"a replica is at \S+:(\d+), as process (\d+)", log.read_text())
    return {int(pid): Client(int(port)) for port, pid in found}


def chat(router, text="Hello. " * 20, **fields):
    request = {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 2}
    return router.ask("/v1/chat/completions", request | fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture
def chat_model(tmp_path):
    return write_tiny_model(tmp_path / "model.gguf", "llama", ascii_only=True)


def test_bad_requests_cost_the_others_nothing_and_a_killed_replica_comes_back(chat_model, tmp_path):
    log = tmp_path / "log"
    with served(log, "-m", chat_model, "-c", 512, "--replicas", 3) as (router, _):
        assert "SHARE ONE CACHE: to keep users apart, add --kv-require-salt" in log.read_text()
        for round_ in range(10):
            for _ in range(8):
                with pytest.raises(ServerError, match=r"400.*exceeds the available context size"):
                    chat(router, f"{round_} is too long. " * 50)
            assert (chat(router) > 100) == (round_ > 0)

        pid, replica = next((pid, r) for pid, r in replicas_in(log).items() if r.metrics()["prompt_tokens_total"] > 0)
        os.kill(pid, signal.SIGKILL)
        assert chat(router) == 0
        eventually(lambda: len(replicas_in(log)) == 4)
        texts = (f"{number} " * 30 for number in itertools.count())

        def is_serving_again():
            chat(router, next(texts))
            with contextlib.suppress(OSError, ServerError):
                return replica.metrics()["prompt_tokens_total"] > 0
            return False

        eventually(is_serving_again)
    assert not [pid for pid in replicas_in(log) if Path(f"/proc/{pid}").exists()]


def test_replicas_that_require_a_salt_keep_chats_apart(chat_model, tmp_path):
    with served(tmp_path / "log", "-m", chat_model, "-c", 512, "--replicas", 2, "--kv-require-salt") as (router, _):
        assert "without a salt shares no KV" in (tmp_path / "log").read_text()
        assert [chat(router, cache_salt=salt) for salt in "ab"] == [0, 0]
        assert [chat(router, metadata={"cache_salt": salt}) > 100 for salt in "aab"] == [False, True, False]


def ask_about_six_prefixes(server, seed, rounds=4):
    """Returns the hit rate, which is the fraction of the prompts' tokens that were cached."""
    draw = random.Random(seed)
    words = ["page", "table", "block", "slot", "token", "queue", "cache", "layer", "key", "value"]
    systems = [f"{draw.random()} " + " ".join(draw.choices(words, k=120)) for _ in range(6)]

    def ask(system):
        messages = [{"role": "system", "content": system}, {"role": "user", "content": str(draw.random())[2:6]}]
        return server.ask("/v1/chat/completions", {"model": "any", "messages": messages, "max_tokens": 2})["usage"]

    with ThreadPoolExecutor(3) as pool:
        usages = [usage for _ in range(rounds) for usage in pool.map(ask, draw.sample(systems, 6))]
    return sum(u["prompt_tokens_details"]["cached_tokens"] for u in usages) / sum(u["prompt_tokens"] for u in usages)


@pytest.mark.real_model
def test_replicas_keep_prefixes_together_and_outlive_one_of_them(smollm_q8, tmp_path):
    with paged_server(smollm_q8, "-c", 4096) as alone:
        single = ask_about_six_prefixes(alone, 0)
    with served(tmp_path / "log", "-m", smollm_q8, "-c", 4096, "--replicas", 3) as (router, supervisor):
        replicas = replicas_in(tmp_path / "log")
        children = Path(f"/proc/{supervisor.pid}/task/{supervisor.pid}/children").read_text().split()
        assert [listening_addresses(pid) for pid in children] == [{"0100007F"}] * 4

        routed = ask_about_six_prefixes(router, 0)
        busy = [pid for pid, replica in replicas.items() if replica.metrics()["prompt_tokens_total"] > 0]
        rival = Client(*free_ports(1))
        with running(router_command(list(replicas.values()), LOOPBACK, rival.port, "round_robin")) as process:
            assert rival.wait_for(process, "/v1/models")
            round_robin = ask_about_six_prefixes(rival, 1)
        print(f"hit rates: one server {single:.2f}, cache_aware {routed:.2f}, round_robin {round_robin:.2f}")
        assert len(busy) > 1
        assert routed >= 0.9 * single
        assert routed >= 1.25 * round_robin

        os.kill(busy[0], signal.SIGKILL)
        assert ask_about_six_prefixes(router, 0, rounds=2) > 0.45  # All twelve are answered, and the last six hit.
    assert not [pid for pid in [*children, *replicas_in(tmp_path / "log")] if Path(f"/proc/{pid}").exists()]
