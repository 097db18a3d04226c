"""The conftest.py under which llama.cpp's server tests run: tiny models in place of theirs, and no network.

With random weights many of their assertions fail in stock too. So an assertion is recorded and the test goes on, and
test_upstream.py compares the records.
"""

import builtins
import json
import os
from pathlib import Path
from urllib.parse import urlsplit

import pytest
import requests
import utils

from ggml_paged._server import LOOPBACK, free_ports
from tiny_models import write_tiny_lora, write_tiny_model

FOLDER = Path(__file__).parent
LLAMA, GEMMA = (
    write_tiny_model(FOLDER / f"{a}.gguf", a, ascii_only=True, letters="abcd ") for a in ("llama", "gemma3")
)
MODELS = {"stories260K": LLAMA, "stories15M": LLAMA, "bert-bge-small": LLAMA, "tinygemma3": GEMMA}
FILES = {"stories15M-q4_0.gguf": LLAMA, "moe_shakespeare15M.gguf": write_tiny_lora(FOLDER / "lora.gguf", 1)}

failed_lines = {}
current = []


def record(line, holds):
    if not holds:
        current.append(line)
        assert len(current) < 1000, "a loop that only its assertion would end"


def stand_in(known, name):
    return next((str(path) for key, path in known.items() if key in name), None) or pytest.skip(f"no {name}")


def start(server, *args, original=utils.ServerProcess.start, **options):
    if server.model_url or server.mmproj_url or not (server.model_hf_repo or server.model_file):
        pytest.skip("it downloads a model, or is a router")
    if server.model_hf_repo:
        server.model_file = stand_in(MODELS, server.model_hf_repo)
    if server.model_draft_hf_repo:
        server.model_draft = stand_in(MODELS, server.model_draft_hf_repo)
    server.model_hf_repo = server.model_hf_file = server.model_draft_hf_repo = None
    server.offline, server.n_threads = True, 1
    original(server, *args, **options)


def request(session, method, url, original=requests.Session.request, **options):
    if urlsplit(url).hostname != LOOPBACK:
        pytest.skip("it needs the network")
    return original(session, method, url, **options)


builtins.record_assertion = record
utils.ServerProcess.start = start
utils.download_file = lambda url, *_: stand_in(FILES, url)
requests.Session.request = request
os.environ["PORT"] = str(*free_ports(1))


@pytest.fixture(autouse=True)
def _stop_servers():
    yield
    for server in list(utils.server_instances):
        server.stop()


def pytest_runtest_makereport(item, call):
    if call.when == "setup":
        current.clear()
    if call.excinfo is not None and call.excinfo.errisinstance(pytest.skip.Exception):
        failed_lines[item.nodeid] = None
    elif call.when == "call" or call.excinfo is not None:
        failed_lines[item.nodeid] = [
            *map(str, sorted(set(current))),
            *([call.excinfo.typename] if call.excinfo else []),
        ]


def pytest_sessionfinish():
    (FOLDER / "failed.json").write_text(
        json.dumps({test: lines for test, lines in failed_lines.items() if lines is not None})
    )
