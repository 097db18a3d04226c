"""Where the package keeps what CMake built."""

import sys
from pathlib import Path

FOLDERS = {"bin": "bin", "include": "include", "lib": "lib", "cmake": "lib/cmake/ggml-paged"}


def native_path(kind: str) -> Path:
    """The folder of that kind. An editable install keeps it apart from the Python files."""
    for root in sys.modules[__package__].__path__:
        if Path(root, "lib").is_dir():
            return Path(root, FOLDERS[kind])
    raise ImportError("ggml_paged's libraries are not built: run `make install` or `pip install .` in its checkout")


def sources_path() -> Path:
    """The C++ that `patch` adds to a tree."""
    return native_path("lib").parent / "share" / "ggml-paged"
