"""`verify --server`, which checks a llama-server that was built from a patched tree."""

import json
import math
import sys

import pytest

from ggml_paged._paths import native_path
from ggml_paged._verify_server import Position, differences
from support import ROOT, cli, run, with_a_wrong_block

SERVER = native_path("bin") / "llama-server"
SMALL = ("--sequences", 8, "-n", 40, "-t", 1)


def verify(model, *options, env=None):
    done = cli("verify", "--server", SERVER, "-m", model, "--json", *SMALL, *options, env=env, check=False)
    assert done.returncode in (0, 1), done.stderr
    return json.loads(done.stdout)


@pytest.mark.parametrize(("architecture", "options"), [("gemma3", []), ("qwen35", ["--exact"])])
def test_a_right_server_passes_with_hits_and_preemptions(tiny_model, architecture, options):
    report = verify(tiny_model(architecture), *options)
    room, hits, pressure = report["runs"]
    assert (report["passed"], [run["failures"] for run in report["runs"]]) == (True, [[], [], []])
    assert min(room["op_runs"], hits["cached_tokens"], pressure["preemptions"]) > 0
    assert min(run["positions"] for run in report["runs"]) > 200


def test_one_wrong_table_entry_fails_it(tiny_model):
    report = verify(tiny_model(), env=with_a_wrong_block())
    assert not report["passed"]
    assert report["runs"][0]["failures"][0].startswith("a log-probability differs by")


def test_a_server_whose_layers_keep_stock_attention_fails_it(tiny_model):
    report = verify(tiny_model(), env={"GGML_PAGED_KERNEL": "stock"})
    assert report["runs"][0]["failures"] == ["the paged op never ran"]


def test_it_runs_from_a_clone_with_the_standard_library_alone(tiny_model):
    done = run(sys.executable, "-S", "-B", ROOT / "tools/verify.py", SERVER, "-m", tiny_model(), *SMALL)
    assert "paged attention in 3 of 3 layers" in done.stdout
    assert done.stdout.endswith("\nPASSED\n")


def test_a_server_that_lacks_the_flag_is_refused_with_its_own_message(tiny_model, tmp_path):
    (stock := tmp_path / "llama-server").write_text("#!/bin/sh\necho 'error: invalid argument: --kv-paged'; exit 1\n")
    stock.chmod(0o700)
    done = cli("verify", "--server", stock, "-m", tiny_model(), check=False)
    assert (done.returncode, "invalid argument: --kv-paged" in done.stderr) == (2, True)


def test_answers_are_compared_up_to_their_first_other_token():
    reference = [Position(1, {1: -0.5, 2: -1.0})] * 3
    answer = [Position(1, {1: -0.75, 2: -1.0}), Position(2, {2: -1.0, 3: -4.5}), Position(1, {1: -90.0, 2: -1.0})]
    assert differences([reference], [answer]) == [0.25, 4.0]
    assert differences([reference[:1]], [[Position(1, {1: -0.5, 2: math.nan})]]) == [sys.float_info.max]
