"""Tests llama.cpp with its layers offloaded to emulated GPUs."""

import json
import re

import pytest

import gpus
from gpus import LARGE, OLD, SMALL, on_emulator
from support import BUILD, cli, python, run, with_a_wrong_block, with_the_whole_log

pytestmark = gpus.emulator_only


def verify(model, *flags, env):
    done = cli("verify", "-m", model, "--json", "--sequences", 6, "-n", 24, "-t", 1, *flags, env=env, check=False)
    assert done.stdout, done.stderr[-3000:]
    return json.loads(done.stdout), done.stderr


@pytest.mark.parametrize("architecture", ["llama", "qwen3", "falcon", "starcoder2", "gemma2", "refact"])
def test_a_model_on_a_gpu_is_equivalent_to_stock_while_its_launches_are_replayed(architecture, tiny_model):
    report, log = verify(tiny_model(architecture), env=on_emulator())
    assert report["passed"], report
    assert "cuda-tensor kernel" in report["runs"][0]["description"]
    captured, replayed = map(int, re.search(r"captured (\d+) and replayed (\d+)", log).groups())
    assert replayed > 2 * captured


def test_one_wrong_table_entry_fails_verify(tiny_model):
    env = on_emulator()
    env["LD_PRELOAD"] = f"{with_a_wrong_block()['LD_PRELOAD']} {env['LD_PRELOAD']}"
    report, _ = verify(tiny_model(), env=env)
    first_run = report["runs"][0]
    assert (report["passed"], "cuda-tensor kernel" in first_run["description"]) == (False, True)
    assert first_run["largest_difference"] > 2 * report["tolerance"]


def test_with_partial_offload_each_layer_runs_where_its_cache_is(tiny_model):
    report, _ = verify(tiny_model(), "-ngl", 3, env=on_emulator(GGML_PAGED_KERNEL="portable"))
    assert report["passed"], report
    paged, offloaded = report["runs"][0]["description"].split("; ")[1:3]
    assert paged.endswith("cuda-tensor kernel in layers 1-2, portable kernel in layer 0")
    assert offloaded == "from 32 tokens a batch, stock attention on the GPU in layer 0"


def test_layers_may_be_split_over_gpus_of_different_kinds(tiny_model):
    report, log = verify(tiny_model(), env=on_emulator(f"{LARGE}{SMALL}{OLD}{OLD}"))
    assert report["passed"], report
    paged, stock = report["runs"][0]["description"].split("; ")[1:3]
    assert (paged, stock[:26]) == ("paged attention in 2 of 3 layers, cuda-tensor kernel", "stock attention in layer 2")
    assert "CUDA0 captured" in log
    assert "CUDA1 captured" in log


def test_a_ggml_cuda_without_the_hooks_keeps_stock_attention_on_the_gpu(tiny_model):
    report, _ = verify(tiny_model(), env=on_emulator(EMULATOR_UNHOOKED="1"))
    assert len(report["runs"]) == 6
    for paged in report["runs"]:
        assert "stock attention in layers 0-2 (this ggml-cuda was built without our hooks)" in paged["description"]
        assert paged["failures"] == ["the paged op never ran"]


@pytest.mark.parametrize(
    ("flags", "kernel"), [(["-ctk", "q8_0", "-ctv", "q4_0"], "cuda-tensor"), (["-nkvo"], "portable")]
)
def test_batched_bench_shares_a_prompt_and_keeps_the_op_beside_the_cache(flags, kernel, tiny_model):
    sizes = ["-c", 1024, "-npp", 150, "-ntg", 3, "-npl", 8, "-pps"]
    env = with_the_whole_log(on_emulator(GGML_PAGED_KERNEL="portable"))
    done = run(BUILD / "bin" / "llama-batched-bench", "-m", tiny_model("qwen3"), "--kv-paged", *sizes, *flags, env=env)
    assert f"paged attention in 3 of 3 layers, {kernel} kernel" in done.stderr
    assert ("emulator: CUDA0 captured" in done.stderr) == (kernel == "cuda-tensor")


def test_tables_that_outgrow_their_tensor_get_a_new_graph(tiny_model):
    # Interleaved blocks of one token make the tables list every key, so they grow past their first 4,096 words.
    code = f"""
import ggml_paged, numpy as np
def last_logits(**options):
    kept = {{}}
    with ggml_paged.Engine({str(tiny_model())!r}, 4096, 16, threads=1, **options) as engine:
        prompts = [[i + 1] * 4 for i in range(16)]
        forced = np.random.default_rng(0).integers(256, size=(16, 135)).tolist()
        keep = lambda i, position, logits: kept.update({{i: logits.copy()}})
        engine.generate(prompts, 135, forced_tokens=forced, on_logits=keep)
        return np.array([kept[i] for i in range(16)]), engine.info.description
(ours, description), (stock, _) = last_logits(block_size=1), last_logits(paged=False, flash_attention=False)
print(description, np.abs(ours - stock).max() / np.abs(stock).max())
"""
    *description, difference = python(code, env=on_emulator(f"{SMALL}")).stdout.split()
    assert "cuda-tensor" in description
    assert float(difference) < 0.01
