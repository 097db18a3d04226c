"""Our matmul inside llama.cpp: when it runs, how close it stays to stock, and what it does to exact mode's store."""

import json
import re

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from serving import complete, paged_server, prompts
from support import BUILD, TAKES_ALL_MATMULS, llama, run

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


def answer_of(model, store):
    """Returns the cached tokens of one exact request, its last logits, and what computed the matmuls."""
    seen = []
    with Engine(model, 256, exact=True, store=store, swap_always=True) as engine:
        on_logits = lambda _index, _position, logits: seen.append(logits.tobytes())  # noqa: E731
        (done,) = engine.generate([PROMPT], 2, ignore_eos=True, on_logits=on_logits, share=True)
        return done.cached_tokens, seen[-1], engine.info.description.partition("; exact, with ")[2]


@pytest.mark.filterwarnings("error::ggml_paged.SwapWarning")
@pytest.mark.parametrize(("family", "weights"), [("dense", "Q8_0"), ("moe", "Q4_K_M")])
def test_a_store_that_ggmls_matmuls_wrote_still_gives_hits_and_their_bits(
    wide_model, family, weights, tmp_path, monkeypatch
):
    model = wide_model(family, weights)
    with monkeypatch.context() as environment:
        environment.setenv("GGML_PAGED_MATMUL", "stock")
        _, old_bits, strategies = answer_of(model, tmp_path / "old")
    assert answer_of(model, tmp_path / "old") == (64, old_bits, strategies)

    _, new_bits, ours = answer_of(model, tmp_path / "new")
    assert ("matmul" in ours, "matmul" in strategies) == (True, False)
    for file in (tmp_path / "old").iterdir():
        file.rename(tmp_path / "new" / file.name)
    assert answer_of(model, tmp_path / "new") == (64, new_bits, ours)


def test_the_key_of_ggmls_matmuls_is_the_released_one(wide_model, tmp_path, monkeypatch):
    monkeypatch.setenv("GGML_PAGED_MATMUL", "stock")
    answer_of(wide_model("dense", "Q8_0"), tmp_path)
    key = rb"\d+, f16, exact: [a-z0-9]+, q8_0 (as it is|by rows), CPU : [^,]+, blocks of 16"
    assert {bool(re.match(key, file.read_bytes()[32:])) for file in tmp_path.iterdir()} == {True}


def test_the_server_changes_to_ggmls_matmuls_after_its_warm_up_and_says_so(wide_model, tmp_path, monkeypatch):
    (prompt,) = prompts(66)  # Two tokens remain after the hit, as many as the warm-up's graph has.
    flags = ["--kv-exact", "-c", 256, "--kv-store", tmp_path / "store", "--log-file", tmp_path / "log"]
    answers = []
    for matmul in ("stock", ""):
        monkeypatch.setenv("GGML_PAGED_MATMUL", matmul)
        with paged_server(wide_model("dense", "Q8_0"), *flags) as server:
            answers.append(complete(server, prompt, 8, n_probs=3))
    assert answers[1]["timings"]["cache_n"] == 64
    assert answers[1]["completion_probabilities"] == answers[0]["completion_probabilities"]
    assert "was written with ggml's matmuls" in (tmp_path / "log").read_text()
