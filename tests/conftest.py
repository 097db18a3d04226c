import functools
import os
import shutil
import signal

import pytest

import ggml_paged
from ggml_paged._models.resolve import DEFAULT_MODEL
from support import BUILD, run
from tiny_models import with_a_tokenizer, write_tiny_model


@pytest.fixture(autouse=True, scope="session")
def _default_settings():
    for name in [name for name in os.environ if name.startswith("LLAMA_") or name == "GGML_PAGED_KERNEL"]:
        del os.environ[name]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # a shell's background job would ignore it


@pytest.fixture(autouse=True)
def _one_thread_for_a_real_model(request, monkeypatch):
    """In the programs that it starts. Other files run beside it, and two threads would wait for each other's turns."""
    if request.node.get_closest_marker("real_model") and os.environ.get("PYTEST_XDIST_WORKER_COUNT") == "2":
        monkeypatch.setenv("OMP_THREAD_LIMIT", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(architecture) is the path of a small model with random weights."""
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda architecture="llama": write_tiny_model(folder / f"{architecture}.gguf", architecture))


@pytest.fixture(scope="session")
def architectures(tmp_path_factory):
    """A folder with llama.cpp's tiny model of each. At its default deviation, 0.1, some ignore a wrong block."""
    folder = tmp_path_factory.mktemp("architectures")
    run(BUILD / "bin" / "test-llama-archs", "--out", folder, "--seed", 1, "--stdev", 0.25)
    yield folder
    shutil.rmtree(folder)  # over a gigabyte


@pytest.fixture(scope="session", params=["gemma3-dense", "jamba-dense", "qwen35-dense", "qwen2vl-dense"])
def other_kind(request, architectures):
    """A sliding window, two hybrids and M-RoPE, fit for llama-server."""
    return with_a_tokenizer(architectures / f"{request.param}.gguf", architectures / f"{request.param}.served")


@pytest.fixture(scope="session")
def smollm():
    return ggml_paged.resolve_model(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def smollm_q8():
    return ggml_paged.resolve_model(f"{DEFAULT_MODEL}:Q8_0")
