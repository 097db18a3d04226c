"""The llama.cpp of each supported release of llama-cpp-python. `make test-forks` runs these; CI does not."""

import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
from trees import QUICK, RELEASES, build_server, patch, patched_tree, unpack, verify

from ggml_paged._server import local_server
from serving import complete, prompts
from support import run
from tiny_models import write_full_lora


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


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_drafts_and_mixed_adapters_leave_the_tokens_of_a_request_alone(server, tiny_model, architecture, tmp_path):
    model, asked = tiny_model(architecture), prompts(60, 100, 37)
    adapters = ",".join(str(write_full_lora(tmp_path / f"{seed}.gguf", model, seed)) for seed in range(3))
    flags = ["-m", model, "--kv-exact", "-c", 512, "-np", 3, "--lora", adapters]

    def answers(clients, *more_flags):
        with local_server(*flags, *more_flags, program=server) as running, ThreadPoolExecutor(clients) as pool:
            found = list(pool.map(lambda i: complete(running, asked[i], 150, lora=[{"id": i, "scale": 0.3}]), range(3)))
            assert "take turns" not in running.log()
            return found

    alone, together = answers(1), answers(3, "-md", model, "--spec-type", "draft-simple", "--spec-draft-p-min", 0)
    assert [answer["tokens"] for answer in together] == [answer["tokens"] for answer in alone]
    assert all(answer["timings"]["draft_n"] > 0 for answer in together)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])
def test_the_default_drafts_change_no_token(server, tiny_model, architecture):
    flags, (prompt,) = ["-m", tiny_model(architecture), "--kv-exact", "-c", 256, "-np", 1], prompts(30)
    with local_server(*flags, "--spec-type", "none", program=server) as running:
        plain = [complete(running, prompt, 80) for _ in range(2)][1]
    guess = "".join(letter if i % 17 else "?" for i, letter in enumerate(plain["content"], 1))
    with local_server(*flags, program=server) as running:
        drafted = complete(running, prompt, 80, prediction={"content": guess})
        assert len(complete(running, prompt, 80, n_probs=1)["completion_probabilities"][-1]["top_logprobs"]) == 1
    assert (drafted["tokens"], plain["timings"].get("draft_n", 0)) == (plain["tokens"], 0)
    assert 0 < drafted["timings"]["draft_n_accepted"] < drafted["timings"]["draft_n"]


def test_a_grammars_forced_tokens_are_drafted(server, tiny_model):
    text = "abcdefghijklmnopqrstuvwxyz"
    with local_server("-m", tiny_model(), "--kv-paged", "-c", 256, program=server) as running:
        answer = running.ask("/completion", {"prompt": [1, 2, 3], "grammar": f'root ::= "{text}"'})
    assert (answer["content"], answer["timings"]["draft_n_accepted"] > 20) == (text, True)


def test_timings_say_why_a_request_missed(server, tiny_model):
    (text,) = prompts(100)
    with local_server("-m", tiny_model(), "--kv-paged", "-c", 256, "-np", 1, program=server) as running:
        timings = [complete(running, prompt, 1)["timings"] for prompt in (text, [*text[:70], 127 - text[70]])]
    assert [(one["cache_matched"], one.get("cache_miss")) for one in timings] == [(0, None), (70, "diverged")]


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
