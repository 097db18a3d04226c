"""Finds the programs, headers, libraries and sources that CMake installed into the package."""

import sys
from collections.abc import Sequence
from pathlib import Path

from ._errors import Error

FOLDERS = {"bin": "bin", "include": "include", "lib": "lib", "cmake": "lib/cmake/ggml-paged"}


def native_path(kind: str) -> Path:
    """Returns the folder for a key of FOLDERS. An editable install keeps these apart from the Python files."""
    for root in sys.modules[__package__].__path__:
        if Path(root, "lib").is_dir():
            return Path(root, FOLDERS[kind])
    raise ImportError("ggml_paged's libraries are not built: run `make install` or `pip install .` in its checkout")


def program_command(program: str, arguments: Sequence[object]) -> list[str]:
    """Returns the command line that runs one of the installed programs."""
    path = native_path("bin") / program
    if not path.is_file():
        raise Error(f"{program} is not built, as `make demo` leaves out llama.cpp's programs: run `make install`")
    return [str(word) for word in (path, *arguments)]


def sources_path() -> Path:
    """Returns the folder of C++ sources that `ggml-paged patch` adds to a tree."""
    return native_path("lib").parent / "share" / "ggml-paged"
