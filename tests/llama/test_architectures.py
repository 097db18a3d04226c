"""Tests every architecture for which llama.cpp can write a tiny model. UPDATE_DOCS=1 rewrites the docs' table."""

import json
import os
import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from support import BUILD, ROOT, run

PAGE = ROOT / "docs" / "architectures.md"


@pytest.fixture(scope="module")
def comparisons(architectures):
    """Runs compare_model.cpp on each model, and returns the results by name."""

    def compare(model):
        printed = run(BUILD / "bin" / "ggml-paged-compare-model", env={"TINY_MODEL": str(model)}).stdout
        result = json.loads(printed.replace(": inf", ": Infinity"))
        return model.stem, result | {"tolerance": max(2 * result["stock"], 1e-4)}

    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return dict(pool.map(compare, sorted(architectures.glob("*.gguf"))))


def test_each_architecture_gives_stocks_logits(comparisons):
    assert {name: c for name, c in comparisons.items() if not c["paged"] <= c["tolerance"] < np.inf} == {}


def test_nine_in_ten_architectures_with_a_kv_cache_run_the_op(comparisons):
    with_cache = [c for c in comparisons.values() if "has no KV cache" not in c["description"]]
    assert sum(c["op_runs"] > 0 for c in with_cache) >= 0.9 * len(with_cache) > 100


def test_a_wrong_table_entry_fails_each_architecture_that_runs_the_op(comparisons):
    assert {name: c for name, c in comparisons.items() if c["op_runs"] and c["wrong"] <= c["tolerance"]} == {}


def error_of_reuse(model):
    """Returns how far a swapped prefix and a fork move a logit, or the reason why the model cannot generate."""
    try:
        engine = Engine(model, 1024, 4, threads=1, swap_bytes=1 << 30, swap_always=True)
    except ggml_paged.ModelError as error:
        return str(error)
    with engine:
        prompt, rows = np.random.default_rng(0).integers(engine.info.vocabulary_size, size=55), []
        options = {"forced_tokens": [[3] * 4], "on_logits": lambda _, at, row: at == 57 and rows.append(row)}
        engine.generate([prompt], 4, ignore_eos=True, share=True, **options)
        engine.trim(evict=True)
        done = engine.generate([prompt], 4, ignore_eos=True, n=2, share=True, **options)
        stats = engine.stats()
        assert [c.cached_tokens for c in done] in ([[51, 51], [51, 54]] if stats.snapshots else [[48, 54], [54, 54]]), (
            model.name
        )
        assert (len(rows), stats.swapped_in_bytes > 0) == (3, stats.swapped_out_bytes > 0), model.name
        engine.check()
        return np.abs(np.array(rows[1:]) - rows[0]).max()


@pytest.fixture(scope="module")
def reuse(architectures, comparisons):
    return {name: error_of_reuse(architectures / f"{name}.gguf") for name in comparisons}


def row_of(name, comparison, reuse):
    description = re.split("; fused |; version", comparison["description"])[0]
    indexed = "no" if isinstance(reuse, str) else "yes"
    if not (layers := re.search(r"paged attention in (\d+ of \d+)", description)):
        return f"| {name} | {indexed} | no | none | {description.removeprefix('nothing is paged: ')} |\n"
    assert ((comparison["op_runs"] > 0), indexed) == (not layers[1].startswith("0 "), "yes"), reuse
    reasons = "; ".join(re.findall(r"\((.*?)\)", description))
    return f"| {name} | yes | yes | {layers[1]} | {reasons} |\n"


def test_the_docs_table_is_current(comparisons, reuse):
    rule = "|---|---|---|---|---|\n"
    head = PAGE.read_text().partition(rule)[0]
    page = head + rule + "".join(row_of(name, comparison, reuse[name]) for name, comparison in comparisons.items())
    if os.environ.get("UPDATE_DOCS"):
        PAGE.write_text(page)
    assert PAGE.read_text() == page
    assert f"{sum(c['op_runs'] > 0 for c in comparisons.values())} run the paged op" in head
    assert f"{sum(not isinstance(found, str) for found in reuse.values())} reuse prefixes" in head


def test_gemma_4s_shared_layers_run_the_op_on_the_outputs_alone(architectures):
    """The first micro-batches have no output, and the later ones have some among other sequences' prompts."""
    prompts = [np.random.default_rng(length).integers(128, size=length) for length in (70, 5, 41, 23)]
    logprobs, stats = {}, {}
    for paged in (True, False):
        with Engine(architectures / "gemma4-dense.gguf", 512, 4, paged, threads=1, batch_tokens=32) as engine:
            done = engine.generate(prompts, 6, ignore_eos=True, logprobs=1, forced_tokens=[range(6)] * 4)
            logprobs[paged] = [token.logprob for completion in done for token in completion.logprobs]
            stats[paged] = (engine.info.paged_layers, engine.stats().op_runs > 0)
    assert stats[True] == (10, True)
    assert logprobs[True] == pytest.approx(logprobs[False], abs=0.01)


def failures_of_llama_cpps_context_test(models, folder, *flags):
    """Returns the set of (model, case) pairs that fail."""
    options = ["--models", models, "-j", os.cpu_count(), "--logs", folder, "--logs-on-fail", "never", *flags]
    done = run(
        BUILD / "bin" / "test-llama-context",
        *options,
        env={"GGML_SCHED_DEBUG_REALLOC": "1"},
        check=False,
        cwd=folder.parent,
    )
    rows = [line.split() for line in re.sub(r"\x1b\[[\d;]*m", "", done.stdout).splitlines()]
    (cases,) = [row for row in rows if row[:1] == ["Model"]]
    rows = [row for row in rows if row and row[0].endswith(".gguf")]
    assert len(rows) == len(list(models.glob("*.gguf"))), done.stderr[-3000:]
    return {(row[0], case) for row in rows for case, verdict in zip(cases, row, strict=True) if verdict == "FAIL"}


@pytest.mark.parametrize("step", [4, pytest.param(1, marks=pytest.mark.slow)], ids=["every fourth", "all"])
def test_llama_cpps_context_test_passes_under_the_flag_wherever_it_passes_without(architectures, tmp_path, step):
    (models := tmp_path / "models").mkdir()
    for model in sorted(architectures.glob("*.gguf"))[::step]:
        (models / model.name).hardlink_to(model)
    failures = failures_of_llama_cpps_context_test(models, tmp_path / "paged", "--kv-paged")
    logs = [log.read_text(errors="replace") for log in (tmp_path / "paged").iterdir()]
    assert sum(bool(re.search("paged attention in [1-9]", log)) for log in logs) > 0.75 * len(logs) > 100 / step
    assert not failures or failures <= failures_of_llama_cpps_context_test(models, tmp_path / "stock")
    shutil.rmtree(models)


def test_each_architecture_with_a_cache_swaps_and_forks_through_the_index_and_no_logit_moves(comparisons, reuse):
    errors = {name: found for name, found in reuse.items() if not isinstance(found, str)}
    assert {name: error for name, error in errors.items() if not error <= comparisons[name]["tolerance"]} == {}
    assert all("keeps no cache" in reuse[name] for name in reuse.keys() - errors.keys())
    assert len(errors) >= len(comparisons) - 4


def test_the_engine_finishes_with_each_architecture_that_generates(architectures, comparisons):
    finished = 0
    for name in comparisons:
        try:
            engine = Engine(architectures / f"{name}.gguf", 256, 4, threads=1)
        except ggml_paged.ModelError:  # a diffusion model
            continue
        with engine:
            done = engine.generate([[i + 1] * 30 for i in range(3)], 4, ignore_eos=True)
            assert [len(completion.tokens) for completion in done] == [4] * 3, name
            assert (engine.stats().op_runs > 0) == (comparisons[name]["op_runs"] > 0), name
            engine.check()
        finished += 1
    assert finished >= len(comparisons) - 4
