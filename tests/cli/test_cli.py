"""The ggml-paged command as a whole, and its subcommands `path` and `demo`."""

import re
from pathlib import Path

import pytest

from ggml_paged._engine.stock import STOCK_MODES
from ggml_paged.cli.terminal import printable
from support import cli


def test_a_missing_model_is_one_line_and_no_traceback():
    done = cli("verify", "-m", "absent.gguf", check=False)
    assert done.returncode == 2
    assert done.stderr.startswith("ggml-paged: cannot load the model absent.gguf: there is no such file")
    assert done.stderr.count("\n") == 1


def test_control_characters_are_escaped():
    assert printable("a\x1b[2J\x9b\r\n\tb") == "a\\x1b[2J\\x9b\\x0d\n\tb"


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("bin", ["llama-server", "llama-batched-bench", "llama-perplexity", "llama-quantize"]),
        ("include", ["ggml_paged/attention.h", "llama.h", "ggml.h"]),
        ("lib", ["libggml-paged.so", "libllama.so"]),
        ("cmake", ["ggml-paged-config.cmake"]),
    ],
)
def test_path_prints_a_folder_with_what_it_promises(kind, names):
    folder = Path(cli("path", kind).stdout.strip())
    assert [name for name in names if not (folder / name).is_file()] == []


def test_the_demo_shows_answers_the_pool_and_every_mode(tiny_model):
    shown = cli("demo", "-m", tiny_model(), "-n", 8).stdout
    for part in ("paged attention in 3 of 3 layers", "> What is the capital", "█", "stock -no-kvu -fa off", "MiB"):
        assert part in shown
    assert shown == printable(shown)
    agreeing = dict(re.findall(r"(paged|stock -\S+ -fa \w+)\W+\d+\W+(\d+) of 32", shown))
    assert list(agreeing) == ["paged", *(f"stock {mode}" for mode in STOCK_MODES)]
    assert int(agreeing["paged"]) >= 30  # Rounding may decide a near tie differently.
