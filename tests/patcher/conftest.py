import pytest

from ggml_paged._patcher.hooks import HOOKS
from support import BUILD


@pytest.fixture
def tree(tmp_path):
    """A tree with only the files that take hooks, as they were before the build patched them."""
    for name in {hook.file for hook in HOOKS} | {"include/llama.h"}:
        lines = (BUILD / "llama.cpp" / name).read_bytes().splitlines(keepends=True)
        (tmp_path / "tree" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "tree" / name).write_bytes(b"".join(line for line in lines if not line.endswith(b" ggml-paged\n")))
    return tmp_path / "tree"
