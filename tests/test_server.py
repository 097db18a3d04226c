"""llama-server under the flag."""

import contextlib
import json
import socket
import subprocess
import time
import urllib.request
from concurrent.futures import ThreadPoolExecutor

import pytest

from ggml_paged import Engine
from ggml_paged._paths import native_path
from tiny_models import write_tiny_lora

PROMPTS = [[i + 1] * (10 + 9 * i) for i in range(6)]


class Server:
    def __init__(self, port, log):
        self.port, self.log = port, log
        self.opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))

    def ask(self, route, body=None):
        data = body and json.dumps(body).encode()
        with self.opener.open(f"http://127.0.0.1:{self.port}/{route}", data, timeout=60) as response:
            return json.load(response)

    def complete(self, prompt, tokens=12, **options):
        # Only ASCII may be chosen, because the server refuses an answer that is not UTF-8.
        banned = [[token, False] for token in range(128, 258)]
        body = {"prompt": prompt, "n_predict": tokens, "temperature": 0, "return_tokens": True, "logit_bias": banned}
        return self.ask("completion", body | options)

    def complete_together(self, prompts):
        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(self.complete, prompts))

    def paged_contexts(self):
        return self.log.read_text(errors="replace").count("paged attention in 3 of 3 layers")


@pytest.fixture
def serve(tiny_model, tmp_path):
    @contextlib.contextmanager
    def started(*flags):
        with socket.socket() as probe:
            probe.bind(("127.0.0.1", 0))
            server = Server(probe.getsockname()[1], tmp_path / "log")
        address = ["--host", "127.0.0.1", "--port", server.port]
        command = [str(word) for word in (native_path("bin") / "llama-server", "-m", tiny_model(), *address, *flags)]
        with server.log.open("w") as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
            try:
                for _ in range(300):
                    assert process.poll() is None, server.log.read_text(errors="replace")
                    with contextlib.suppress(OSError):
                        server.ask("health")
                        break
                    time.sleep(0.1)
                yield server
            finally:
                process.terminate()

    return started


def largest_regret(model, answers, **options):
    """How far below stock's best token the worst of the chosen ones is."""
    tokens, regrets = [answer["tokens"] for answer in answers], []

    def on_logits(index, position, logits):
        if (generated := position + 1 - len(PROMPTS[index])) >= 0:
            regrets.append(logits[:128].max() - logits[tokens[index][generated]])

    with Engine(model, paged=False) as stock:
        stock.generate(PROMPTS, 12, forced_tokens=tokens, on_logits=on_logits, **options)
    assert len(regrets) == 12 * len(PROMPTS)
    return max(regrets)


@pytest.mark.parametrize("flags", [[], ["-b", 64, "-ub", 16]], ids=str)
def test_concurrent_clients_get_stocks_greedy_tokens(serve, tiny_model, flags):
    with serve("--kv-paged", "-np", 4, "-c", 1024, *flags) as server:
        answers = server.complete_together(PROMPTS)
    assert server.paged_contexts() == 1
    assert largest_regret(tiny_model(), answers) < 0.05


def test_a_draft_model_is_paged_too_and_changes_no_answer(serve, tiny_model):
    drafting = ["-md", tiny_model(), "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    with serve("--kv-paged", "-np", 4, "-c", 1024, *drafting) as server:
        answers = server.complete_together(PROMPTS)
    assert server.paged_contexts() == 2
    # The draft does not know which tokens are banned, so some of its guesses are rolled back.
    drafted, accepted = (sum(a["timings"].get(key, 0) for a in answers) for key in ("draft_n", "draft_n_accepted"))
    assert 0 < accepted < drafted
    assert largest_regret(tiny_model(), answers) < 0.05


def test_an_adapter_applies(serve, tiny_model, tmp_path):
    lora = write_tiny_lora(tmp_path / "lora.gguf", 1)
    with serve("--kv-paged", "-np", 4, "-c", 1024, "--lora", lora) as server:
        answers = server.complete_together(PROMPTS)
    assert server.paged_contexts() == 1
    assert largest_regret(tiny_model(), answers, lora=lora) < 0.05 < largest_regret(tiny_model(), answers)


def test_an_answer_goes_on_past_a_context_shift_as_in_stock(serve):
    answers = []
    for paged in (False, True):
        with serve(*["--kv-paged"] * paged, "-np", 1, "-c", 256, "--context-shift") as server:
            answers.append(server.complete([i % 100 for i in range(250)], 20))
        assert server.paged_contexts() == paged
    stock, paged = answers
    assert paged["truncated"]
    assert len(paged["tokens"]) == 20
    assert paged["tokens"] == stock["tokens"]
