"""SIGTERM always ends the server, after it has answered its clients and written its store."""

import contextlib
import http.client
import random
import resource
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import ServerError, local_server
from serving import body, complete, eventually, prompts, wait_until

(CHAT,) = prompts(600)


def serve(model, store, *flags):
    return local_server("-m", model, "--kv-paged", "-c", 8192, "-t", 1, "--context-shift", "--kv-store", store, *flags)


def test_every_client_is_answered_and_none_can_hold_the_process_up(tiny_model, tmp_path):
    """One client sends its request's body only after the server has stopped, and another never does."""
    with ThreadPoolExecutor(2) as pool, serve(tiny_model(), tmp_path, "-np", 1) as server:
        late, stalled = server.connect(), server.connect()
        for client in (late, stalled):
            client.request("POST", "/completion", headers={"Content-Length": "14"})
        complete(server, CHAT, 1)
        waiting = [pool.submit(complete, server, [1], -1, cache_prompt=False) for _ in range(2)]
        wait_until(server, requests_running=1, requests_waiting=1)
        server.process.terminate()
        for client in waiting:
            with pytest.raises(ServerError, match=r"503.*shutting down"):
                client.result(60)
        server.process.terminate()
        late.send(b'{"prompt":"a"}')
        assert late.getresponse().status == 503
        assert server.process.wait(60) == 0
        for client in (late, stalled):
            client.close()
    assert len(list(tmp_path.glob("*.kv"))) == len(CHAT) // 16


def test_a_sleeping_server_ends_too(tiny_model, tmp_path):
    with serve(tiny_model(), tmp_path, "--sleep-idle-seconds", 1) as server:
        complete(server, CHAT, 1)
        eventually(lambda: server.ask("/props")["is_sleeping"])
        server.process.terminate()
        assert server.process.wait(60) == 0
    assert len(list(tmp_path.glob("*.kv"))) == len(CHAT) // 16


def keep_asking(server, chance):
    with contextlib.suppress(OSError, http.client.HTTPException, ServerError):
        while True:
            request = body(prompts(chance.randint(1, 80), seed=chance.random())[0], chance.randint(1, 20))
            if chance.random() < 0.5:
                list(server.stream("/completion", request))
            else:
                server.ask("/completion", request | {"n": chance.randint(1, 3)})
            server.metrics()


@pytest.mark.parametrize("times", [3, pytest.param(200, marks=pytest.mark.slow)])
def test_under_load_each_sigterm_ends_the_server_and_saves_the_store(tiny_model, tmp_path, times):
    chance = random.Random(0)
    for i in range(times):
        model, store = tiny_model(["llama", "gemma3", "qwen35"][i % 3]), tmp_path / str(i)
        with ThreadPoolExecutor(12) as clients, serve(model, store, "-np", 4) as server:
            complete(server, CHAT, 1)
            asking = [clients.submit(keep_asking, server, random.Random(chance.random())) for _ in range(12)]
            time.sleep(chance.uniform(0.02, 0.2))
            server.process.terminate()
            assert server.process.wait(60) == 0
            assert [client.result(60) for client in asking] == [None] * 12
        assert len(list(store.glob("*.kv"))) >= len(CHAT) // 16


def test_a_limit_on_the_size_of_files_costs_the_store_and_not_the_process(tiny_model, tmp_path):
    with serve(tiny_model(), tmp_path, "--log-disable") as server:
        resource.prlimit(server.process.pid, resource.RLIMIT_FSIZE, (4096, 4096))
        complete(server, CHAT, 1)
    assert (server.process.returncode, list(tmp_path.iterdir())) == (0, [])
