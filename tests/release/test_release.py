"""The files of `make release`, as their users get them. `make test-release` runs this, and needs qemu-user."""

import hashlib
import json
import re
import subprocess
import sys

import pytest

from ggml_paged._server import Client, free_ports, local_server, running
from serving import complete
from support import ROOT, run

DIST = ROOT / "dist"

# For each of qemu's processors: ggml's variant, and our attention kernel.
PROCESSORS = {"Haswell": ("haswell", "avx2"), "Nehalem": ("sse42", "portable"), "qemu64": ("x64", "portable")}


@pytest.fixture(scope="module")
def wheel():
    (path,) = DIST.glob("*-manylinux*.whl")
    return path


@pytest.fixture(scope="module")
def venv(tmp_path_factory, wheel):
    """An environment whose own bin folder is all of the PATH, so that there is no compiler."""
    folder = tmp_path_factory.mktemp("venv")
    run(sys.executable, "-m", "venv", folder)
    run("env", f"PATH={folder}/bin", "pip", "install", "--only-binary=:all:", wheel)
    return folder


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    (archive,) = DIST.glob("ggml-paged-*-manylinux*.tar.gz")
    run("tar", "-xf", archive, "--strip-components=1", "-C", folder)
    return folder / "bin"


def test_the_checksums_are_those_of_the_three_files():
    sums = dict(line.split("  ") for line in (DIST / "SHA256SUMS").read_text().splitlines())
    assert [hashlib.sha256((DIST / name).read_bytes()).hexdigest() for name in sums.values()] == list(sums)
    assert len(sums) == 3


def test_auditwheel_agrees_with_the_wheels_tag(wheel):
    shown = " ".join(run(sys.executable, "-m", "auditwheel", "show", wheel).stdout.split())
    assert re.search(r'consistent with the following platform tag: "(manylinux\w+)"', shown)[1] in wheel.name


def test_demo_generate_and_serve_run_with_no_compiler(venv, tiny_model, tmp_path):
    command = ["env", f"PATH={venv}/bin", "ggml-paged"]
    assert "paged attention in 3 of 3 layers" in run(*command, "demo", "-m", tiny_model(), "-n", 4).stdout
    (tmp_path / "prompts.txt").write_text("a\nb\n")
    answers = run(*command, "generate", "-m", tiny_model(), "--prompts", tmp_path / "prompts.txt", "-n", 4).stdout
    assert len([json.loads(line) for line in answers.splitlines()]) == 2
    client = Client(*free_ports(1))
    with running([*command, "serve", "-m", str(tiny_model()), "--port", str(client.port)]) as process:
        assert client.wait_for(process)
        assert complete(client, [1, 2, 3])["tokens_predicted"] == 12
        assert client.metrics()["op_runs_total"] > 0


GENERATE = """
import ggml_paged, json, re, sys
with ggml_paged.Engine(sys.argv[1], 256, threads=2) as engine:
    tokens = engine.generate([list(range(40))], 8, ignore_eos=True)[0].tokens
    maps = set(re.findall(r"libggml-cpu-(\\w+)", open("/proc/self/maps").read()))
    print(json.dumps([list(tokens), engine.info.description, engine.stats().op_runs, sorted(maps)]))
"""


@pytest.mark.parametrize("processor", ["Haswell", "Nehalem"])
def test_the_wheel_gives_the_same_tokens_on_an_older_processor(venv, wide_model, processor):
    """numpy needs SSE4.2, so only the programs are tried on a processor without that."""
    command = [venv / "bin" / "python", "-c", GENERATE, wide_model("dense", "Q4_K_M")]
    tokens, description, op_runs, variants = json.loads(run("qemu-x86_64", "-cpu", processor, *command).stdout)
    assert (tokens, op_runs > 0) == (json.loads(run(*command).stdout)[0], True)
    assert (variants, PROCESSORS[processor][1] in description) == ([PROCESSORS[processor][0]], True)


@pytest.mark.parametrize("processor", PROCESSORS)
def test_the_archives_llama_bench_runs_paged_on_an_older_processor(programs, wide_model, processor):
    flags = ["-m", wide_model("moe", "Q4_K_M"), "-p", 20, "-n", 2, "-r", 1, "--kv-paged", "-v"]
    done = run("qemu-x86_64", "-cpu", processor, programs / "llama-bench", *flags)
    assert re.search(rf"paged attention in [1-9].*, {PROCESSORS[processor][1]} kernel", done.stderr)


def test_the_archives_server_needs_no_python_and_has_the_page(programs, tiny_model):
    needed = subprocess.check_output(["ldd", *programs.iterdir()], text=True)
    assert {path.startswith(str(programs)) for path in re.findall(r"lib(?:ggml|llama|gomp)\S* => (\S+)", needed)} == {
        True
    }
    with local_server("-m", tiny_model(), "--kv-paged", "-c", 256, program=programs / "llama-server") as server:
        complete(server, [1, 2, 3])
        assert (server.metrics()["op_runs_total"] > 0, "<title>ggml-paged" in server.text("/")) == (True, True)
