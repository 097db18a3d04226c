"""Equivalence with the non-paged path, through the command that users check it with."""

import json

import pytest

import ggml_paged
from ggml_paged._engine.verify import PROMPT_LENGTHS, REUSE_SEQUENCES
from support import cli, with_a_wrong_block
from tiny_models import write_tiny_model


def verify(model, *options, env=None):
    done = cli("verify", "-m", model, "--json", *options, env=env, check=False)
    assert done.returncode in (0, 1), done.stderr
    report = json.loads(done.stdout)
    assert report["passed"] == (done.returncode == 0)
    return report


def assert_passes(report):
    ample, pressure, *_ = report["runs"]
    assert (ample["failures"], pressure["failures"], report["passed"]) == ([], [], True)
    assert (report["sequences"], report["new_tokens"]) == (32, 64)
    assert ample["preemptions"] == 0 < pressure["preemptions"]
    assert ample["op_runs"] > 0 < pressure["op_runs"]


def assert_reuse_was_tried(report):
    hits, host, disk, forks = report["runs"][2:]
    assert (
        hits["swapped_in_bytes"] == 0 < min(hits["cached_tokens"], host["swapped_in_bytes"], disk["swapped_in_bytes"])
    )
    assert forks["cached_tokens"] == sum(length - 1 for length in PROMPT_LENGTHS[:REUSE_SEQUENCES])


@pytest.mark.parametrize("architecture", ["llama", "qwen2", "qwen3", "falcon", "starcoder2"])
def test_a_tiny_model_is_equivalent_and_one_wrong_table_entry_fails_it(tiny_model, architecture):
    report = verify(tiny_model(architecture))
    assert_passes(report)
    assert_reuse_was_tried(report)
    assert "paged attention in 3 of 3 layers" in report["runs"][0]["description"]

    broken = verify(tiny_model(architecture), env=with_a_wrong_block())
    assert not broken["passed"]
    assert all(run["largest_difference"] > 2 * broken["tolerance"] for run in broken["runs"][:2])


@pytest.mark.parametrize("kernel", ggml_paged.kernels()[1:])
def test_the_other_kernels_are_equivalent_too(tiny_model, kernel):
    report = verify(tiny_model(), env={"GGML_PAGED_KERNEL": kernel})
    assert_passes(report)
    assert f"{kernel} kernel" in report["runs"][0]["description"]


@pytest.mark.parametrize("architecture", ["gemma2", "refact"])
def test_a_sliding_window_and_alibi_are_equivalent_on_the_op(tiny_model, architecture):
    report = verify(tiny_model(architecture))
    assert_passes(report)
    assert "paged attention in 3 of 3 layers" in report["runs"][0]["description"]
    # The report's own tolerance grows with stock's differences without limit, so check a fixed bound too.
    assert max(run["largest_difference"] for run in report["runs"]) < 0.05


def test_the_pool_over_stock_attention_shares_swaps_and_preempts_and_fails_only_for_the_op(tiny_model):
    report = verify(tiny_model(), env={"GGML_PAGED_KERNEL": "stock"})
    assert [run["failures"] for run in report["runs"]] == [["the paged op never ran"]] * 6
    assert "stock attention in layers 0-2 (GGML_PAGED_KERNEL is stock)" in report["runs"][0]["description"].split("; ")
    assert max(run["preemptions"] for run in report["runs"]) > 0


def test_a_model_without_a_tokenizer_is_verified_on_random_tokens(tmp_path):
    assert_passes(verify(write_tiny_model(tmp_path / "bare.gguf", "llama", tokenizer=False)))


def test_the_report_for_people_ends_with_the_verdict(tiny_model):
    assert cli("verify", "-m", tiny_model()).stdout.endswith("PASSED\n")
    failed = cli("verify", "-m", tiny_model(), env=with_a_wrong_block(), check=False)
    assert (failed.returncode, failed.stdout.split()[-1]) == (1, "FAILED")
    assert "Every token that differs" in failed.stdout


@pytest.mark.real_model
@pytest.mark.parametrize(("model", "sequences"), [("smollm", 8), ("smollm_q8", 4)])
def test_smollm_is_equivalent_on_a_few_prompts(request, model, sequences):
    report = verify(request.getfixturevalue(model), "--sequences", sequences, "-n", 24)
    assert report["passed"], report
    assert_reuse_was_tried(report)
    assert "paged attention in 30 of 30 layers" in report["runs"][0]["description"]


@pytest.mark.slow
@pytest.mark.real_model
@pytest.mark.parametrize("model", ["smollm", "smollm_q8"])
def test_smollm_is_equivalent(request, model):
    report = verify(request.getfixturevalue(model))
    assert_passes(report)
    assert_reuse_was_tried(report)
    assert "paged attention in 30 of 30 layers" in report["runs"][0]["description"]
