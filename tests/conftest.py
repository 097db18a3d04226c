"""Fixtures that all the tests share: models, and a clean environment."""

import functools
import os
import shutil
import signal

import pytest

import ggml_paged
from ggml_paged._models.resolve import DEFAULT_MODEL
from scripted_model import write_scripted_model
from support import BUILD, llama, run
from tiny_models import with_a_tokenizer, write_tiny_model


@pytest.fixture(autouse=True, scope="session")
def _default_settings(tmp_path_factory):
    os.environ["XDG_STATE_HOME"] = str(tmp_path_factory.mktemp("state"))
    for name in [
        name for name in os.environ if name.startswith("LLAMA_") or name in ("GGML_PAGED_KERNEL", "GGML_PAGED_MATMUL")
    ]:
        del os.environ[name]
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A shell's background job would ignore SIGINT.


@pytest.fixture(autouse=True)
def _one_thread_for_a_real_model(request, monkeypatch):
    """Limits the programs that a test starts to one thread when two workers share the cores.

    With two threads, each would keep waiting for the other to be scheduled.
    """
    if request.node.get_closest_marker("real_model") and os.environ.get("PYTEST_XDIST_WORKER_COUNT") == "2":
        monkeypatch.setenv("OMP_THREAD_LIMIT", "1")


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    """tiny_model(architecture) is the path of a small model with random weights."""
    folder = tmp_path_factory.mktemp("models")
    return functools.cache(lambda architecture="llama": write_tiny_model(folder / f"{architecture}.gguf", architecture))


@pytest.fixture(scope="session")
def scripted_model(tmp_path_factory):
    return write_scripted_model(tmp_path_factory.mktemp("scripted") / "scripted.gguf")


@pytest.fixture(scope="session")
def wide_model(tmp_path_factory):
    """wide_model(family, weights) is the path of a small random model. All but the hybrid suit K-quants."""
    folder = tmp_path_factory.mktemp("wide")
    families = {"dense": ("qwen3", 0), "moe": ("llama", 4), "window": ("gemma2", 0), "hybrid": ("lfm2", 0)}

    @functools.cache
    def model(family, weights="F16"):
        path = folder / f"{family}-{weights}.gguf"
        if weights == "F16":
            return write_tiny_model(path, families[family][0], wide=family != "hybrid", experts=families[family][1])
        llama("llama-quantize", model(family), path, weights)
        return path

    return model


@pytest.fixture(scope="session")
def architectures(tmp_path_factory):
    """A folder with llama.cpp's tiny test model of each architecture.

    At the default standard deviation of the weights, 0.1, a wrong block does not change the output of some models.
    """
    folder = tmp_path_factory.mktemp("architectures")
    run(BUILD / "bin" / "test-llama-archs", "--out", folder, "--seed", 1, "--stdev", 0.25)
    yield folder
    shutil.rmtree(folder)  # The models take over a gigabyte.


@pytest.fixture(scope="session", params=["gemma3-dense", "jamba-dense", "qwen35-dense", "qwen2vl-dense"])
def other_kind(request, architectures):
    """A model that llama-server can serve, of each other kind: sliding window, two hybrids, and M-RoPE."""
    return with_a_tokenizer(architectures / f"{request.param}.gguf", architectures / f"{request.param}.served")


@pytest.fixture(scope="session")
def smollm():
    return ggml_paged.resolve_model(DEFAULT_MODEL)


@pytest.fixture(scope="session")
def smollm_q8():
    return ggml_paged.resolve_model(f"{DEFAULT_MODEL}:Q8_0")
