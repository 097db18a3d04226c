"""Our matmul inside llama.cpp: when it runs, and how close it stays to stock."""

import json
import re

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from ggml_paged._bench.random_models import RandomModel, WeightTypes
from support import BUILD, TAKES_ALL_MATMULS, cli, llama, run

pytestmark = pytest.mark.skipif(not TAKES_ALL_MATMULS, reason="needs an x86 processor without AMX")

PROMPT = list(range(70))


def logits_of(model, **settings):
    """Returns the logits of a prompt and of a few forced tokens, and the engine."""
    seen = []
    with Engine(model, 256, **settings) as engine:
        on_logits = lambda _index, _position, logits: seen.append(logits.copy())  # noqa: E731
        engine.generate([PROMPT], 4, ignore_eos=True, forced_tokens=[[1, 2, 3, 4]], on_logits=on_logits)
        return np.array(seen), engine.info.description


def matmul_runs(model):
    """Counts the matmuls that our kernels compute in tests/llama/test_exact.cpp, with exact mode off."""
    done = run(BUILD / "bin" / "ggml-paged-test-exact", 90, 8, "f16", "off", env={"TINY_MODEL": str(model)})
    return json.loads(done.stdout)["matmul_runs"]


def rms(values):
    return np.sqrt(np.mean(np.square(values)))


@pytest.mark.parametrize(
    ("family", "weights", "type_name"),
    [
        *(("dense", name, name.lower()) for name in ("F16", "Q8_0", "Q4_0", "Q5_0", "IQ4_NL", "IQ4_XS")),
        ("dense", "Q5_K_M", "q5_K"),
        ("dense", "Q6_K", "q6_K"),
        ("moe", "MXFP4_MOE", "mxfp4"),
        *((family, "Q4_K_M", "q4_K") for family in ("dense", "moe", "window")),
        ("hybrid", "Q8_0", "q8_0"),
    ],
)
def test_the_matmul_runs_under_the_flag_and_only_reorders_sums(wide_model, family, weights, type_name, monkeypatch):
    model = wide_model(family, weights)
    if weights == "F16":
        monkeypatch.setenv("GGML_PAGED_MATMUL", "avx2")  # AVX-512 takes F16 only in larger batches than these.
    ours, description = logits_of(model)
    assert re.search(rf"; avx\S+ matmul for [^;]*{type_name}", description)
    assert "stock matmul" not in description
    assert matmul_runs(model) > 0
    monkeypatch.setenv("GGML_PAGED_MATMUL", "stock")
    theirs, description = logits_of(model)
    assert ("matmul" in description, matmul_runs(model)) == (False, 0)
    among_stock = (
        logits_of(model, paged=False, flash_attention=False, kv_type="f32")[0] - logits_of(model, paged=False)[0]
    )
    assert rms(ours - theirs) < 2 * rms(among_stock)


@pytest.mark.parametrize(
    "types",
    [
        ("IQ1_S", "IQ1_M", "Q2_K", "Q3_K"),
        ("IQ2_XXS", "IQ2_XS", "Q4_1", "IQ2_S"),
        ("IQ3_XXS", "IQ3_S", "Q5_1", "Q6_K"),
        ("NVFP4", "NVFP4", "Q8_0", "Q6_K"),
        ("Q2_0",),
    ],
    ids="-".join,
)
def test_a_hybrid_of_experts_in_few_bits_passes_verify_on_the_fused_ops(tmp_path, types):
    # At the default gain, the layers before the first attention multiply any rounding, which stock's modes all share.
    shape = RandomModel(
        "qwen35moe", 8, 256, 256, 2, 1, 128, delta_heads=(1, 2), experts=(4, 4), vocabulary=256, gain=0.5
    )
    if len(types) == 1:  # The package gguf does not know this type.
        model = tmp_path / "model.gguf"
        llama("llama-quantize", "--pure", shape.write(tmp_path, "F16"), model, *types)
    else:
        model = shape.write(tmp_path, WeightTypes(*types))
    taken, fused = re.search(r"matmul for ([^;]*); fused ([^;]*)", logits_of(model)[1]).groups()
    assert (set(taken.upper().split(", ")), fused) == (set(types), "delta net, convolution, sum of experts")
    assert json.loads(cli("verify", "-m", model, "--json", "--sequences", 8, "-n", 20).stdout)["passed"]


def test_a_mamba_2_hybrid_passes_verify_with_its_state_in_place(tmp_path):
    model = RandomModel("granitehybrid", 8, 256, 256, 4, 2, 64, vocabulary=256, gain=0.5).write(tmp_path)
    assert logits_of(model)[1].endswith("; fused scan, convolution")
    assert json.loads(cli("verify", "-m", model, "--json", "--sequences", 8, "-n", 20).stdout)["passed"]


def test_the_variable_chooses_an_instruction_set_or_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("GGML_PAGED_MATMUL", "avx2")
    assert "; avx2 matmul for f16" in logits_of(tiny_model())[1]
    monkeypatch.setenv("GGML_PAGED_MATMUL", "fast")
    with pytest.raises(ggml_paged.Error, match=r"GGML_PAGED_MATMUL is 'fast' but this CPU runs only: .*avx2, stock"):
        Engine(tiny_model(), 256)


def test_without_the_flag_ggml_computes_every_matmul(wide_model):
    options = ["llama-batched-bench", "-m", wide_model("dense", "Q8_0"), "-npp", 64, "-ntg", 1, "-npl", 1]
    assert " matmul for q8_0" in llama(*options, "--kv-paged").stderr
    assert " matmul for " not in llama(*options, env={"GGML_PAGED_MATMUL": "fast"}).stderr
