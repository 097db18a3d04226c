"""Helpers that run the project's programs, and the paths that the tests share."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from ggml_paged._paths import native_path

ROOT = Path(__file__).parents[1]
BUILD = Path(os.environ.get("TEST_BUILD_DIR", ROOT / "build"))

# ggml keeps the matmuls on processors other than x86, and those of weights that it lays out for AMX.
CPU_FLAGS = set(re.findall(r"\w+", Path("/proc/cpuinfo").read_text()))
TAKES_ALL_MATMULS = "avx2" in CPU_FLAGS and "amx_int8" not in CPU_FLAGS

# examples/attention.c prints two means: (16 x 5 + 16 x 2 + 8 x 7) / 40 and (16 x 5 + 4 x 0) / 20.
ATTENTION_EXAMPLE_OUTPUT = "0: 4.20\n1: 4.00\n"


def run(*command, env=None, check=True, stdin="", cwd=None):
    done = subprocess.run(
        [str(word) for word in command],
        input=stdin,
        capture_output=True,
        text=True,
        errors="replace",
        env=os.environ | (env or {}),
        cwd=cwd,
        timeout=1500,
        check=False,
    )
    assert not check or done.returncode == 0, f"exit {done.returncode}\n{done.stdout[-3000:]}\n{done.stderr[-3000:]}"
    return done


def names_of_c_tests(program):
    """Lists the tests of a program built on tests/c/harness.h. An empty list is an error, as pytest would skip it."""
    names = run(program).stdout.split()
    assert names, f"{program} lists no tests"
    return names


def simde_flags():
    """Returns the compiler flags that run x86 intrinsics on any CPU, or skips the test."""
    if run("c++", "-E", "-xc++", "-", stdin="#include <simde/simde-common.h>", check=False).returncode:
        pytest.skip("needs Debian's libsimde-dev")
    return [f"-I{ROOT}/tests/attention/simde", "-DSIMDE_NO_NATIVE", "-Wno-psabi", "-fsigned-char"]


def stock_tree():
    """Returns the unpatched llama.cpp tree that the build copied."""
    (given,) = re.findall(r"^LLAMA_CPP_DIR:\w+=(.*)$", (BUILD / "CMakeCache.txt").read_text(), re.MULTILINE)
    return Path(given or os.environ.get("LLAMA_CPP_DIR") or next(BUILD.glob("llama.cpp-stock-*")))


def copy_stock_tree(to):
    return shutil.copytree(stock_tree(), to, ignore=shutil.ignore_patterns("*.gguf", ".git"))


def cli(*arguments, **options):
    return run(sys.executable, "-m", "ggml_paged", *arguments, **options)


def python(code, env=None, **options):
    """Runs `code` in a new interpreter, which can import the tests' helper modules."""
    return run(sys.executable, "-c", code, env={"PYTHONPATH": str(ROOT / "tests")} | (env or {}), **options)


def llama(program, *arguments, env=None):
    return run(native_path("bin") / program, *arguments, env=with_the_whole_log(env or {}))


def with_the_whole_log(env):
    """Adds tests/c/flush_log.cpp to `env`, so that a llama.cpp program writes all of its log before it exits."""
    return env | {"LD_PRELOAD": f"{env.get('LD_PRELOAD', '')} {BUILD / 'bin' / 'libflush-log.so'}"}


def with_a_wrong_block():
    """Returns an environment in which the op gets one wrong block-table entry. See tests/c/wrong_block.c."""
    return {"LD_PRELOAD": str(BUILD / "bin" / "libwrong-block.so")}
