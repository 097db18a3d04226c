"""ggml's AMX matmul, as our build compiles it. No processor with AMX is needed."""

import json
import platform
import shlex

import pytest

from support import BUILD, run

pytestmark = pytest.mark.skipif(platform.machine() != "x86_64", reason="AMX is x86-64's")

LOADS_A_CONFIGURATION = """
#include <immintrin.h>
void load() { alignas(64) char configuration[64] = {1}; configuration[48] = 77; _tile_loadconfig(configuration); }
"""


def test_the_compiler_keeps_the_stores_that_configure_the_tiles(tmp_path):
    entries = json.loads((BUILD / "compile_commands.json").read_text())
    (command,) = [shlex.split(entry["command"]) for entry in entries if entry["file"].endswith("/amx/mmq.cpp")]
    (source := tmp_path / "load.cpp").write_text(LOADS_A_CONFIGURATION)
    assert "$77," in run(*command[: command.index("-o")], "-mamx-tile", "-S", "-o", "-", source).stdout
