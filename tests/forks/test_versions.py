"""The llama.cpp of each supported release of llama-cpp-python. `make test-forks` runs these; CI does not."""

import shutil

import pytest
from trees import QUICK, RELEASES, build_server, patch, patched_tree, unpack, verify

from ggml_paged._server import local_server
from serving import complete, prompts
from support import run


@pytest.fixture(scope="module", params=RELEASES)
def release(request):
    return request.param


@pytest.fixture(scope="module")
def server(release):
    return build_server(release, "native", *QUICK) / "llama-server"


@pytest.mark.parametrize(
    ("architecture", "options"), [("gemma3", []), ("qwen35", []), ("lfm2", []), ("llama", ["--exact"])], ids=str
)
def test_each_kind_of_model_passes_verify(server, tiny_model, architecture, options):
    verify(server, tiny_model(architecture), *options)


def test_a_real_model_passes_verify(server, smollm_q8):
    assert "paged attention in 30 of 30 layers" in verify(server, smollm_q8, "-n", 24)


def test_sixteen_requests_prefill_their_shared_prompt_once(server, smollm_q8):
    stem, *tails = prompts(2048, *[16] * 16)
    with local_server("-m", smollm_q8, "--kv-paged", "-c", 4096, "-np", 16, program=server) as running:
        answers = complete(
            running, [stem + tail for tail in tails], 32, grammar="root ::= [ -~] root", ignore_eos=False
        )
        assert running.metrics()["op_runs_total"] > 0
    assert [answer["tokens_predicted"] for answer in answers] == [32] * 16
    assert 2048 < sum(answer["timings"]["prompt_n"] for answer in answers) <= 2560


def test_the_patch_adds_under_100_lines_alters_none_and_reverts(release, tmp_path):
    stock = unpack(release, tmp_path / "stock")
    tree = shutil.copytree(patched_tree(release), tmp_path / "tree", symlinks=True)
    difference = run("diff", "-r", "--no-dereference", stock, tree, check=False).stdout.splitlines()
    signs = [line[0] for line in difference if line[0] in "<>"]
    assert (set(signs), len(signs) < 100) == ({">"}, True)
    patch(tree, "--revert")
    run("diff", "-r", "--no-dereference", stock, tree)
