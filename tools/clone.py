"""Imports the modules of ggml_paged that need only the standard library, in a clone where nothing is built."""

import importlib.machinery
import importlib.util
import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


def use_unbuilt_package() -> None:
    """Makes the package importable without its `__init__`, which loads the native library."""
    if sys.version_info < (3, 10):  # noqa: UP036 - no installer has checked the version here.
        sys.exit(f"ggml-paged needs Python 3.10 or later, and this is {sys.version.split()[0]}")
    spec = importlib.machinery.ModuleSpec("ggml_paged", None, is_package=True)
    spec.submodule_search_locations = [str(ROOT / "python" / "ggml_paged")]
    sys.modules[spec.name] = importlib.util.module_from_spec(spec)
