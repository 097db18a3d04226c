"""Our kernel answers on a GPU only after it has won its trial there. cuda/emulator/faults.h makes it lose."""

import os
import re

import pytest

import gpus
from gpus import SINGLE, batched_bench, emulated_server, events_in, launches_in
from serving import assert_stocks, complete, prompts
from support import python

pytestmark = gpus.emulator_only

TRIAL = "events of the trial"


@pytest.fixture
def start(tiny_model, tmp_path):
    """start(**variables) runs a prefill and three decode steps, with records of its own, and returns the log."""

    def log(architecture="llama", flags=(), **options):
        return batched_bench(tiny_model(architecture), "--kv-paged", *flags, GGML_PAGED_CACHE=str(tmp_path), **options)

    return log


def ran_our_kernel(log):
    return "emulator: CUDA0 captured" in log


def test_a_trial_runs_once_for_a_gpu_a_driver_and_a_shape(start):
    first = start()
    assert len(re.findall(r"trial on emulated-small: its speed .* 5.00 for decode, 5.00 for prefill", first)) == 1
    assert (events_in(first)[TRIAL] > 0, ran_our_kernel(first), events_in(first)["stock attention"]) == (True, True, 0)
    again = start()
    assert (events_in(again)[TRIAL], ran_our_kernel(again)) == (0, True)
    for change in ({"devices": SINGLE}, {"EMULATOR_NEWER_DRIVER": "1"}, {"flags": ["-ctk", "bf16", "-ctv", "bf16"]}):
        assert events_in(start(**change))[TRIAL] > 0


@pytest.mark.parametrize("variables", [{}, {"EMULATOR_NO_KV_ROWS": "1"}], ids=["lists of cells", "the whole pool"])
@pytest.mark.parametrize("name", ["gpt-oss-moe", "llama4-moe", "gemma2-dense", "mpt-dense"])
def test_a_right_kernel_wins_with_sinks_chunks_a_soft_cap_or_alibi(architectures, tmp_path, name, variables):
    log = batched_bench(architectures / f"{name}.gguf", "--kv-paged", GGML_PAGED_CACHE=str(tmp_path), **variables)
    assert ("its speed over" in log, ran_our_kernel(log), "lost its trial" in log) == (True, True, False)


@pytest.mark.slow
def test_on_a_fast_gpu_the_trial_grows_and_its_largest_batch_decides(start):
    log = start(EMULATOR_FAST="1", EMULATOR_FAULT="slow 512 512")
    assert ("stock attention for prefill in layers 0-2" in log, ran_our_kernel(log)) == (True, True)


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("wrong", "its results differ from ggml's"),
        ("wrong merge", "both kernels failed their self-check"),
        ("slow 1 512", "0.05 for decode"),
    ],
)
def test_a_wrong_or_slow_kernel_computes_no_answer(tiny_model, tmp_path, fault, reason):
    asked, variables = prompts(50, 70), {"EMULATOR_FAULT": fault, "GGML_PAGED_CACHE": tmp_path}
    for _ in range(2):
        with emulated_server("-m", tiny_model(), "--kv-paged", "-c", 512, **variables) as server:
            answers = complete(server, asked, 6)
            assert server.metrics()["op_runs_total"] == 0
        assert re.search(rf"stock attention in layers 0-2 \(.*{reason}", server.final_log)
        assert_stocks(tiny_model(), asked, answers, 6)
    assert events_in(server.final_log)[TRIAL] == 0


def test_after_a_crash_in_the_trial_the_next_start_keeps_stock_attention_and_says_how_to_try_again(start, tmp_path):
    assert "ggml-paged: 32 blocks" not in start(EMULATOR_FAULT="crash", check=False)
    (record,) = tmp_path.glob("gpu-trials/*")
    os.utime(record, (0, 0))  # A start waits for a trial that has only just begun.
    log = start(EMULATOR_FAULT="crash")
    assert (f"it crashed, or was interrupted. To try it again, delete {record}" in log, ran_our_kernel(log)) == (
        True,
        False,
    )
    record.unlink()
    assert ran_our_kernel(start())


@pytest.mark.parametrize(
    ("queries", "lost", "stock_steps"), [("4 4", "decode", 3), ("40 512", "prefill", 1), ("8 8", "a shared prefix", 0)]
)
def test_stock_attention_takes_only_the_kinds_of_batch_that_it_won(start, queries, lost, stock_steps):
    log = start(EMULATOR_FAULT=f"slow {queries}")
    assert f"stock attention for {lost} in layers 0-2, as it was faster in the trial" in log
    assert (events_in(log)["stock attention"], ran_our_kernel(log)) == (3 * stock_steps, True)


def test_a_step_with_a_few_tokens_for_each_sequence_follows_the_verdict_on_drafts(start):
    log = start(flags=["-b", 8], prompt=16, EMULATOR_FAULT="slow 12 12")
    assert "stock attention for drafts in layers 0-2" in log
    assert (events_in(log)["stock attention"] >= 3 * 2, ran_our_kernel(log)) == (True, True)


@pytest.mark.parametrize("architecture", ["llama", "gemma2"])
def test_answers_are_stocks_while_the_kernel_changes_from_step_to_step(tiny_model, tmp_path, architecture):
    stem, *others = prompts(120, 40, 50, 60)
    asked, model = [[*stem, last] for last in range(3)], tiny_model(architecture)
    variables = {"EMULATOR_FAULT": "slow 4 4", "GGML_PAGED_CACHE": tmp_path}
    with emulated_server("-m", model, "--kv-paged", "-c", 1024, "-np", 3, **variables) as server:
        answers = [answer for batch in (others, asked, others) for answer in complete(server, batch, 10)]
    assert_stocks(model, others + asked + others, answers, 10)
    assert events_in(server.final_log)["stock attention"] >= 2 * 3 * 8
    assert int(re.search(r"replayed (\d+)", server.final_log)[1]) > 0  # The steps on the shared prefix are ours.


@pytest.mark.parametrize("damage", [lambda text: "", lambda text: text[:-5], lambda text: text.replace("1111", "11x1")])
def test_a_damaged_record_is_made_again(start, tmp_path, damage):
    start()
    (record,) = tmp_path.glob("gpu-trials/*")
    whole = record.read_text()
    record.write_text(damage(whole))
    assert (ran_our_kernel(start()), record.read_text()) == (True, whole)


def test_a_trial_that_cannot_be_recorded_does_not_run(start, tmp_path):
    (tmp_path / "gpu-trials").write_text("a file in the folder's place")
    log = start()
    assert ("Set GGML_PAGED_CACHE" in log, launches_in(log, 128), events_in(log)[TRIAL]) == (True, {}, 0)


def test_a_kernel_that_the_user_names_runs_without_a_trial(start):
    log = start(EMULATOR_FAULT="slow 1 512", GGML_PAGED_KERNEL=gpus.TENSOR)
    assert (events_in(log)[TRIAL], ran_our_kernel(log)) == (0, True)


def test_outside_llama_cpp_a_fault_that_both_kernels_share_is_an_error():
    code = "import gpus, oracle; oracle.Batch.random([(40, 2)], dim=64).paged(kernel=gpus.TENSOR)"
    assert "both kernels failed" in python(code, env={"EMULATOR_FAULT": "wrong merge"}, check=False).stderr
