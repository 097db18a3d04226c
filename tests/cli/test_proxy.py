"""The rules that `serve --replicas` gives HAProxy, tried on stand-ins for three replicas."""

import contextlib
import hashlib
import http.server
import json
import random
import socket
import subprocess
import threading
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged._server import LOOPBACK, Client, ServerError, stop
from ggml_paged.cli import proxy
from serving import eventually


class StandIn(http.server.BaseHTTPRequestHandler):
    """Answers with the replica's number and what it received. The query chooses another behaviour."""

    def do_GET(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        self.server.paths.append(self.path)
        if self.path.endswith("?hold"):
            self.server.release.wait(60)
        if self.path.endswith("?die"):
            return
        answer = {"replica": self.server.number, "path": self.path, "sha": hashlib.sha256(body).hexdigest()}
        self.send_response(500 if self.path.endswith("?fail") else 200)
        self.end_headers()
        self.wfile.write(json.dumps(answer).encode())

    do_POST = do_DELETE = do_GET

    def log_message(self, *_):
        pass


class Replica(http.server.ThreadingHTTPServer):
    request_queue_size = 64

    def handle_error(self, *_):  # A health check closes its connection without reading the body.
        pass


@contextlib.contextmanager
def proxied(folder, requires_salt=False):
    with contextlib.ExitStack() as stack:
        listener = stack.enter_context(socket.create_server((LOOPBACK, 0)))
        front = Client(listener.getsockname()[1])
        front.timeout_seconds, front.paths, front.release, front.replicas = 60, [], threading.Event(), []
        for number in (1, 2, 3):
            replica = stack.enter_context(Replica((LOOPBACK, 0), StandIn))
            replica.number, replica.paths, replica.release = number, front.paths, front.release
            threading.Thread(target=replica.serve_forever, args=(0.01,)).start()
            stack.callback(replica.shutdown)
            front.replicas.append(replica)
        addresses = [f"{LOOPBACK}:{replica.server_port}" for replica in front.replicas]
        (folder / "proxy.cfg").write_text(proxy.configuration([listener.fileno()], addresses, requires_salt))
        command = [proxy.find_haproxy(), "-db", "-f", folder / "proxy.cfg"]
        stack.callback(stop, [subprocess.Popen(command, pass_fds=[listener.fileno()])])
        listener.close()
        yield front


@pytest.fixture
def front(tmp_path):
    with proxied(tmp_path) as client:
        yield client


def send(front, method, route, data=None, **headers):
    with contextlib.closing(front.connect()) as connection:
        connection.request(method, route, data, {name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, json.load(response)


def text(seed, length=400):
    return "".join(random.Random(seed).choices('abc def "\\\n{}[],:é語', k=length))


def messages(turns, wrap=lambda content, is_last: content):
    roles = ["user", "assistant"] * len(turns)
    return [{"role": roles[i], "content": wrap(turn, i == len(turns) - 1)} for i, turn in enumerate(turns)]


def cached_if_last(content, is_last):
    return [{"type": "text", "text": content, "cache_control": {"type": "ephemeral"}}] if is_last else content


def chat_ml(system, turns):
    marked = [f"<|im_start|>{turn['role']}\n{turn['content']}<|im_end|>\n" for turn in messages(turns)]
    return f"<|im_start|>system\n{system}<|im_end|>\n{''.join(marked)}<|im_start|>assistant\n"


def chat(system, turns):
    return {"model": "m", "messages": [{"role": "system", "content": system}, *messages(turns)]}


TOOLS = [{"name": "f", "parameters": {"properties": {"input": {"enum": ["]"]}, "messages": {"type": "string"}}}}]
CHATS = {
    "chat": ("/v1/chat/completions", chat),
    "content before role": (
        "/prefix/chat/completions",
        lambda s, t: {"tools": TOOLS, "messages": [dict(sorted(turn.items())) for turn in chat(s, t)["messages"]]},
    ),
    "past the buffer": ("/v1/chat/completions", lambda s, t: chat(s, [*t[:2], *(turn * 3000 for turn in t[2:])])),
    "messages": ("/v1/messages", lambda s, t: {"messages": messages(t, cached_if_last), "system": s}),
    "responses": ("/v1/responses", lambda s, t: {"input": messages(t) if t[1:] else t[0], "instructions": s}),
    "templated text": ("/completion", lambda s, t: {"n_predict": len(t), "prompt": chat_ml(s, t)}),
}
PROMPTS = {
    "text": ("/v1/completions", lambda s, t: {"prompt": s + "".join(t)}),
    "token ids": ("/completions", lambda s, t: {"prompt": [ord(letter) for letter in s + "".join(t)]}),
    "infill": ("/infill", lambda s, t: {"prompt": t[-1], "input_prefix": s + "".join(t), "input_suffix": ""}),
}


def replicas_of_chats(front, route, make_body, systems):
    """Runs a chat on each system prompt, a turn at a time in a new order. Returns the replicas that each one used."""
    used = [set() for _ in systems]
    for turns in (1, 3, 5):
        for i in random.Random(turns).sample(range(len(systems)), len(systems)):
            body = make_body(systems[i], [text(f"{i} {turn}", 200) for turn in range(turns)])
            used[i].add(front.ask(route, body)["replica"])
    return used


@pytest.mark.parametrize("kind", CHATS | PROMPTS)
def test_chats_with_different_prefixes_divide_the_replicas_and_stay_put(front, kind):
    used = replicas_of_chats(front, *(CHATS | PROMPTS)[kind], [text(i // 2) for i in range(12)])
    assert [len(first | second) for first, second in zip(used[::2], used[1::2], strict=True)] == [1] * 6
    assert Counter(replica for (replica,) in used) == {1: 4, 2: 4, 3: 4}


@pytest.mark.parametrize("kind", CHATS)
def test_many_chats_on_one_system_prompt_spread_and_stay_put(front, kind):
    used = replicas_of_chats(front, *CHATS[kind], [text(0, 3000)] * (proxy.CHATS_KEPT_TOGETHER + 6))
    assert {len(replicas) for replicas in used} == {1}
    assert sorted(Counter(replica for (replica,) in used).values()) == [2, 2, proxy.CHATS_KEPT_TOGETHER + 2]


def test_a_crowd_of_requests_that_start_alike_is_spread(front):
    body = {"prompt": text(0)}
    front.ask("/completion", body)
    with ThreadPoolExecutor(12) as pool:
        answers = pool.map(lambda _: front.ask("/completion?hold", body), range(12))
        eventually(lambda: front.paths.count("/completion?hold") == 12)
        front.release.set()
        assert Counter(answer["replica"] for answer in answers) == {1: 4, 2: 4, 3: 4}


@pytest.mark.parametrize(
    ("requires_salt", "first", "second", "follows"),
    [
        (False, {"cache_salt": "a"}, {"metadata": {"user": 1, "cache_salt": "a"}}, True),
        (False, {"cache_salt": "a"}, {"cache_salt": "b"}, False),
        (False, {"metadata": {"cache_salt": "a"}}, {}, False),
        (False, {"cache_prompt": False}, {}, False),
        (True, {}, {}, False),
        (True, {"cache_salt": "a"}, {"cache_salt": "a"}, True),
    ],
)
def test_a_request_follows_only_what_its_own_salt_may_reuse(tmp_path, requires_salt, first, second, follows):
    with proxied(tmp_path, requires_salt) as front:
        used = {front.ask("/chat/completions", chat(text(0), ["Hi"]) | more)["replica"] for more in (first, second)}
    assert (len(used) == 1) == follows


def test_a_chat_that_starts_past_the_buffer_stays_put_and_leaves_no_trace(front):
    first = text(0, 1000) * 2000
    bodies = [chat("s", [first] * turns) | {"cache_salt": "a"} for turns in (1, 3, 3)]
    (home,) = {front.ask("/chat/completions", body)["replica"] for body in bodies}
    eventually(lambda: front.ask("/props")["replica"] == home)  # Idle replicas take turns, so another one is next.
    assert front.ask("/chat/completions", chat("s", [first[: proxy.OPENING_BYTES]]))["replica"] != home


def test_any_body_arrives_unchanged(front):
    bodies = [b"", b"{", b"[" * 500_000, b'{"prompt":"' + b"\\" * 300_001, random.Random(0).randbytes(5 << 20)]
    bodies += [b'{"messages":[' + part * 100_000 for part in (b"{},", b'{"a":', b'"cache_control":{', b" ")]
    for route in ("/v1/chat/completions", "/completion?a=%20", "/no/such/route"):
        for body in bodies:
            status, answer = send(front, "POST", route, body)
            assert (status, answer["path"], answer["sha"]) == (200, route, hashlib.sha256(body).hexdigest())


def test_only_a_connection_that_failed_is_retried(front):
    body = {"prompt": text(0)}
    for query, status in (("?fail", "500"), ("?die", "502.*the replica ended")):
        with pytest.raises(ServerError, match=status):
            front.ask(f"/completion{query}", body)
        assert front.paths.count(f"/completion{query}") == 1
    home = front.replicas[front.ask("/completion", body)["replica"] - 1]
    home.shutdown()
    home.server_close()
    (other,) = {front.ask("/completion", body)["replica"] for _ in range(3)}
    assert other != home.number
    with pytest.raises(ServerError, match=r"503.*no replica"):
        front.ask(f"/metrics?replica={home.number}")


def test_a_resumable_stream_is_found_by_its_id(front):
    def replicas_for(name):
        calls = [
            send(front, "POST", "/completion", json.dumps({"prompt": text(0)}), X_Conversation_Id=f"{name}, x::a/b"),
            send(front, "POST", "/v1/chat/completions/control", "{}", X_Conversation_Id=f"{name}, x::a/b"),
            send(front, "GET", f"/v1/stream?from=0&conv_id={name}%2C+x%3A%3Aa%2Fb"),
            send(front, "DELETE", f"/v1/stream?conv_id={name},%20x::a/b"),
            send(front, "POST", "/v1/streams/lookup", json.dumps({"conversation_ids": [f"{name}, x"]})),
        ]
        return frozenset(answer["replica"] for _, answer in calls)

    assert {replicas_for(name) for name in range(16)} == {frozenset([number]) for number in (1, 2, 3)}


@pytest.mark.parametrize(
    ("route", "body", "way_out"),
    [
        ("/lora-adapters", [], "the field lora"),
        ("/v1/chat/completions/control", {}, "X-Conversation-Id"),
        ("/v1/streams/lookup", {"conversation_ids": ["a", "b"]}, "one id at a time"),
        ("/slots?replica=4", None, "takes 1 to 3"),
    ],
)
def test_a_route_that_needs_one_server_is_refused_with_the_way_out(front, route, body, way_out):
    with pytest.raises(ServerError, match=f"501.*{way_out}"):
        front.ask(route, body)
    assert set(front.paths) <= {"/health"}


def test_each_replica_reports_its_own_figures(front):
    routes = [f"{route}?replica={number}" for route in ("/metrics", "/slots") for number in (3, 3, 1, 2)]
    assert [front.ask(route)["replica"] for route in routes] == [3, 3, 1, 2] * 2
    for _ in range(3):
        with front.open("/metrics") as response:
            assert (json.load(response)["replica"], response.getheader("X-Replica")) == (1, "1 of 3")


def test_a_slots_number_names_one_replica_for_requests_and_actions(front):
    for slot in range(5):
        asked = [front.ask("/completion", {"prompt": text(seed), "id_slot": slot}) for seed in range(3)]
        acted = [front.ask(f"{route}/{slot}?action=save", {}) for route in ("/prefix/slots", "/%73lots")]
        assert {answer["replica"] for answer in asked + acted} == {slot % 3 + 1}
    anywhere = [front.ask("/completion", {"prompt": text(seed), "id_slot": -1}) for seed in range(9)]
    assert {answer["replica"] for answer in anywhere} == {1, 2, 3}
