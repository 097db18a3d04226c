import functools
from unittest import mock

import pytest

from ggml_paged._bench.random_models import RandomModel
from tiny_models import write_tiny_model

TINY = {"width": 32, "hidden": 32, "heads": 1, "kv_heads": 1, "head_size": 32, "vocabulary": 160}

# A snapshot takes about a fifth of a MiB, so that --cache-ram can be set to hold few.
SHAPES = {
    "plain": RandomModel("qwen3", 1, **TINY),
    "window": RandomModel("gemma3", 6, window=256, **TINY),
    "hybrid": RandomModel("qwen35", 4, delta_heads=(1, 1), **TINY),
}


@pytest.fixture(scope="session")
def agent_model(tmp_path_factory):
    """agent_model(kind) is the path of a tiny model with a long context, which has a token for each character."""
    folder = tmp_path_factory.mktemp("agents")

    @functools.cache
    def model(kind):
        if kind != "sparse":
            return SHAPES[kind].write(folder)
        with mock.patch.multiple("tiny_models", CONTEXT=1 << 17, DELTA_SIZE=128):
            return write_tiny_model(folder / "sparse.gguf", "qwen4exp", ascii_only=True)

    return model
