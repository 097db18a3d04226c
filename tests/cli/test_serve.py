"""`ggml-paged serve`, alone and with replicas."""

import contextlib
import itertools
import json
import os
import random
import re
import shutil
import signal
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from ggml_paged._models.inventory import last_model
from ggml_paged._server import LOOPBACK, Client, ServerError
from ggml_paged.cli import main, serve
from serving import body, complete, eventually, paged_server, served
from support import cli, llama
from tiny_models import write_tiny_lora, write_tiny_model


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
    theirs += ["--cors-origins", "*"]
    assert serve.with_defaults(Path("m"), theirs, 1) == ["-m", "m", "--kv-paged", "--metrics", *theirs]
    monkeypatch.setenv("LLAMA_ARG_CORS_ORIGINS", "https://example.com")
    monkeypatch.setenv("LLAMA_ARG_N_PARALLEL", "3")
    assert serve.with_defaults(tiny_model(), ["-t", "1"], 1)[4:] == [
        "-c",
        "6144",
        "--kv-unified-per-slot",
        "2048",
        "-t",
        "1",
    ]


def test_serve_starts_with_no_word_of_an_overflow_and_names_the_model_as_given(tiny_model, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(tiny_model(), "my model.gguf")
    with served(tmp_path / "log", "-m", "./my model.gguf") as (server, _):
        assert [model["id"] for model in server.ask("/v1/models")["data"]] == ["./my model.gguf"]
        assert server.ask("/props")["default_generation_settings"]["n_ctx"] == 2048
    assert "training context" not in (tmp_path / "log").read_text()
    assert last_model() == tmp_path / "my model.gguf"


def test_an_alias_and_a_longer_trained_context_are_the_users_to_give(tiny_model, tmp_path):
    flags = ["-m", tiny_model(), "-a", "mine", "--override-kv", "llama.context_length=int:4096"]
    with served(tmp_path / "log", *flags) as (server, _):
        assert [model["id"] for model in server.ask("/v1/models")["data"]] == ["mine"]
        assert server.ask("/props")["default_generation_settings"]["n_ctx"] == 4096


def test_each_flag_in_the_help_is_one_of_llama_servers():
    listed = re.findall(r"(?<= )--?[a-z][a-z-]*", cli("serve", "--help").stdout.partition("matter most")[2])
    known = llama("llama-server", "--help").stdout.replace(",", " ").split()
    assert (len(set(listed)) >= 12, set(listed) - set(known)) == (True, set())


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["missing"], "is not a folder"), (["."], "has no GGUF file"), ([".", "--replicas", "2"], "cannot go with")],
)
def test_a_folder_that_cannot_be_served_is_refused(tmp_path, monkeypatch, capsys, flags, cause):
    monkeypatch.chdir(tmp_path)
    assert main(["serve", "--models-dir", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_serve_says_how_to_get_the_server_that_make_demo_leaves_out(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("ggml_paged._paths.native_path", lambda _: tmp_path)
    assert main(["serve", "-m", "never/downloaded"]) == 2
    assert "run `make install`" in capsys.readouterr().err


def test_a_small_batch_lowers_the_default_number_of_slots(tiny_model, tmp_path):
    with served(tmp_path / "log", "-m", tiny_model(), "-b", 16) as (server, _):
        assert complete(server, [1, 2, 3])["tokens_predicted"] == 12
        assert server.ask("/props")["total_slots"] == 16


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (["-m", "no such.gguf"], "no such file"),
        (["--replicas", 0], "from 1 to"),
        (["--replicas", 2, "-x", "--port", 0], "did not start"),
        (["--replicas", 2, "--port", 70000], "cannot listen on --host '127.0.0.1' --port 70000"),
    ],
)
def test_bad_input_is_refused_with_its_cause(tiny_model, flags, cause):
    done = cli("serve", "-m", tiny_model(), *flags, check=False)
    assert done.returncode == 2
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_replicas_without_haproxy_say_what_to_install(tiny_model, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda *_, **__: None)
    assert main(["serve", "-m", str(tiny_model()), "--replicas", "2"]) == 2
    assert "install the package haproxy" in capsys.readouterr().err


def replicas_in(log):
    """Returns a client for each replica that the log names, by process id."""
    found = re.findall(r"a replica is at \S+:(\d+), as process (\d+)", log.read_text())
    return {int(pid): Client(int(port)) for port, pid in found}


def running_children(log):
    pids = re.findall(r"as process (\d+)", log.read_text())
    return [pid for pid in pids if Path(f"/proc/{pid}/exe").exists()]  # A zombie has no program.


def chat(server, text="Hello. " * 20, **fields):
    request = {"model": "any", "messages": [{"role": "user", "content": text}], "max_tokens": 2}
    return server.ask("/v1/chat/completions", request | fields)["usage"]["prompt_tokens_details"]["cached_tokens"]


@pytest.fixture(scope="module")
def chat_model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("chat") / "model.gguf", "llama", ascii_only=True)


@pytest.fixture(scope="module")
def one_and_three(chat_model):
    """One server, and three replicas with the same flags. Each also listens on a Unix socket, which is not loopback."""
    folder = chat_model.parent
    flags = ["-m", chat_model, "-c", 1024, "-t", 1, "--kv-exact", "--context-shift", "--props"]
    flags += ["--lora", write_tiny_lora(folder / "lora.gguf", 1), "--slot-save-path", folder]
    with contextlib.ExitStack() as stack:
        servers = []
        for name, more in (("one", []), ("three $x #'", ["--replicas", 3])):
            path, log = folder / f"{name}.sock", folder / f"{name}.log"
            server, _ = stack.enter_context(served(log, *flags, *more, "--host", f"{LOOPBACK},{path}"))
            server.path, server.log = path, log
            servers.append(server)
        yield servers


def exchange(server, route, data=None, headers=None, over_socket=False):
    with contextlib.closing(server.connect()) as connection:
        if over_socket:
            connection.sock = socket.socket(socket.AF_UNIX)
            connection.sock.connect(str(server.path))
        connection.request("GET" if data is None else "POST", route, data, headers or {})
        response = connection.getresponse()
        return response.status, response.getheader("Access-Control-Allow-Origin"), response.read().decode()


def without_what_varies(value):
    """Leaves out ids, times, slots' numbers and the counts of drafts, which follow the times."""
    if isinstance(value, dict):
        varies = re.compile(
            r"(item_|response_)?id|id_slot|(created|completed)(_at)?|.*_(ms|per_second)|media_marker|kv_paged|draft_n.*"
        )
        return {key: without_what_varies(inner) for key, inner in value.items() if not varies.fullmatch(key)}
    return list(map(without_what_varies, value)) if isinstance(value, list) else value


def test_behind_replicas_each_route_and_field_gives_what_one_server_gives(one_and_three):
    turns = [{"role": "user", "content": "Hello. " * 20}]
    short = {"max_tokens": 6, "temperature": 0}
    sampling = [{}, {}, {"cache_salt": "a"}, {"cache_salt": "a"}, {"cache_prompt": False}, {"stream": True}]
    sampling += [{"lora": [{"id": 0, "scale": 0}]}, {"grammar": 'root ::= "yes"'}, {"priority": 5000}]
    sampling += [{"temperature": 1, "top_k": 1}, {"padding": "x" * (3 << 20)}]
    prompted = {
        "/completion": {"prompt": list(range(40, 120)), "n_probs": 2},
        "/v1/completions": {"prompt": "Once upon a time. " * 5, "logprobs": 1},
        "/v1/chat/completions": {"messages": turns},
        "/v1/messages": {"messages": turns, "system": "Be brief."},
        "/v1/responses": {"input": "Good morning. " * 9, "max_output_tokens": 6},
    }
    requests = [(route, short | prompt | more) for route, prompt in prompted.items() for more in sampling]
    requests += [(route, None) for route in ("/health", "/props", "/v1/models", "/lora-adapters", "/no/route")]
    requests += [(route, {"messages": turns}) for route in ("/apply-template", "/v1/messages/count_tokens", "/props")]
    requests += [("/tokenize", {"content": "é"}), ("/detokenize", {"tokens": [65]}), ("/infill", {})]
    requests += [
        ("/v1/embeddings", {"input": "a"}),
        ("/v1/chat/completions", {}),
        ("/completion", {"prompt": "a" * 2000}),
        ("/completion", short | {"prompt": "In a slot. " * 9, "id_slot": 1}),
        *((f"/slots/1?action={action}", {"filename": "chat"}) for action in ("save", "erase", "restore")),
    ]

    def answer(server, route, request):
        # On one server a chat could reuse the start of another, so each route has salts of its own.
        # The salt is the first field, so that the proxy sees it in a large body.
        salted = request and {"cache_salt": ""} | request | {"cache_salt": route + request.get("cache_salt", "")}
        status, _, text = exchange(server, route, None if request is None else json.dumps(salted))
        documents = re.findall(r"^data: (\{.*)$", text, re.MULTILINE) or [text]
        return status, [without_what_varies(json.loads(document)) for document in documents]

    statuses = Counter()
    for route, request in requests:
        alone, replicated = (answer(server, route, request) for server in one_and_three)
        assert replicated == alone, (route, str(request)[:200])
        statuses[alone[0]] += 1
    assert statuses == {200: 63, 400: 7, 404: 1, 501: 2}


@pytest.mark.parametrize("over_socket", [False, True])
def test_only_the_servers_own_pages_are_answered(one_and_three, over_socket):
    for server in one_and_three:
        cases = [
            ({}, 200),
            ({"Origin": server.url}, 200),
            ({"Origin": "https://example.com"}, 403),
            ({"Origin": "null"}, 403),
            ({"Origin": "http://localhost"}, 403),
            ({"Sec-Fetch-Site": "cross-site"}, 403),
            ({"Host": "example.com", "Origin": "http://example.com"}, 200 if over_socket else 403),  # DNS rebinding
        ]
        for headers, status in cases:
            simple = {"Content-Type": "text/plain"} | headers  # A browser sends this without a preflight.
            assert exchange(server, "/tokenize", "{}", simple, over_socket)[:2] == (status, None), headers


@pytest.mark.parametrize("stream", [False, True])
def test_a_client_that_leaves_ends_its_request_on_the_replica(one_and_three, stream):
    front = one_and_three[1]

    def requests_running():
        return sum(replica.metrics()["requests_processing"] for replica in replicas_in(front.log).values())

    with contextlib.closing(front.connect()) as connection:
        connection.request("POST", "/completion", json.dumps(body([1, 2, 3], -1, stream=stream)))
        assert not stream or connection.getresponse().readline().startswith(b"data: {")
        eventually(lambda: requests_running() == 1)
    eventually(lambda: requests_running() == 0)


def test_a_killed_replica_comes_back_and_sigterm_saves_all_stores(chat_model, tmp_path):
    log = tmp_path / "log"
    flags = ["-m", chat_model, "-c", 512, "--kv-store", tmp_path / "store"]
    with served(log, *flags, "--replicas", 3) as (front, process):
        assert [listening_addresses(pid) for pid in running_children(log)] == [{"0100007F"}] * 4
        assert [chat(front) > 100 for _ in range(3)] == [False, True, True]
        pid, replica = next((pid, r) for pid, r in replicas_in(log).items() if r.metrics()["prompt_tokens_total"] > 0)
        os.kill(pid, signal.SIGKILL)
        eventually(lambda: "has ended with status -9" in log.read_text())
        assert [chat(front) > 100 for _ in range(2)] == [False, True]
        eventually(lambda: len(replicas_in(log)) == 4)
        texts = (f"{number} " * 30 for number in itertools.count())

        def is_serving_again():
            chat(front, next(texts))
            with contextlib.suppress(OSError, ServerError):
                return replica.metrics()["prompt_tokens_total"] > 0
            return False

        eventually(is_serving_again)
        one_for_each = [letter * 150 for letter in "abc"]
        assert max(chat(front, text) for text in one_for_each) < 100
        process.terminate()
        process.send_signal(signal.SIGINT)
        assert (process.wait(60), running_children(log)) == (0, [])
    with paged_server(*flags[1:]) as server:
        assert min(chat(server, text) for text in one_for_each) > 100


def test_no_child_outlives_a_serve_that_is_killed(chat_model, tmp_path):
    log = tmp_path / "log"
    with served(log, "-m", chat_model, "-c", 512, "--replicas", 2, "--kv-require-salt") as (front, process):
        assert [chat(front, **fields) > 100 for fields in [{}] * 2 + [{"cache_salt": "a"}] * 2] == [0, 0, 0, 1]
        assert len(running_children(log)) == 3
        process.kill()
        eventually(lambda: not running_children(log))
    Path(re.search(r"with (\S+\.cfg)", log.read_text())[1]).unlink()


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
def test_three_replicas_keep_six_prefixes_together(smollm_q8, tmp_path):
    with served(tmp_path / "log", "-m", smollm_q8, "-c", 4096, "--replicas", 3) as (front, _):
        hit_rate = ask_about_six_prefixes(front, 0)
        assert all(replica.metrics()["prompt_tokens_total"] > 0 for replica in replicas_in(tmp_path / "log").values())
    print(f"hit rate: {hit_rate:.2f}")
    assert hit_rate >= 0.65
