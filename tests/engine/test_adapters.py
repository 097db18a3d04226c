"""Tests requests with different adapters in one batch, against stock's graph with one adapter at a time."""

from concurrent.futures import ThreadPoolExecutor
from threading import Barrier

import gguf
import numpy as np
import pytest

import ggml_paged
from ggml_paged import Engine
from serving import eventually
from tiny_models import write_full_lora

LENGTHS, TOKENS = (23, 5, 40, 17, 9), 6


def logits_of(engine, index, options):
    """Returns the logits of every position of one request, whose answer is forced."""
    rows = []
    prompt = np.random.default_rng(index).integers(engine.info.vocabulary_size, size=LENGTHS[index])
    options = options | {"forced_tokens": [[3] * TOKENS], "on_logits": lambda _, __, row: rows.append(row)}
    engine.generate([prompt], TOKENS, ignore_eos=True, **options)
    return np.array(rows)


def together(engine, choices):
    barrier = Barrier(len(choices))

    def ask(index):
        barrier.wait()
        return logits_of(engine, index, choices[index])

    with ThreadPoolExecutor(len(choices)) as pool:
        return list(pool.map(ask, range(len(choices))))


def choices_for(model, folder):
    first = write_full_lora(folder / "first.gguf", model, 1)
    second = write_full_lora(folder / "second.gguf", model, 2, rank=19, dtype="F32")
    return [{"lora": first}, {}, {"lora": second}, {"lora": first, "lora_scale": -0.5}, {"lora": second}]


def error_and_effect(model, folder):
    """Returns how far our logits lie from stock's, and the least that an adapter moves stock's."""
    choices = choices_for(model, folder)
    with Engine(model, 512, 8, threads=2, kv_type="f32", batch_tokens=32) as engine:
        ours = together(engine, choices)
    with Engine(model, 512, 8, paged=False, threads=1, kv_type="f32") as stock:
        right = [logits_of(stock, index, options) for index, options in enumerate(choices)]
        effect = min(np.abs(logits_of(stock, index, {}) - right[index]).max() for index in (0, 2))
    return max(np.abs(a - b).max() for a, b in zip(ours, right, strict=True)), effect


@pytest.mark.parametrize("family", ["dense", "moe", "window", "hybrid"])
def test_each_request_gets_stocks_logits_for_its_own_adapter(wide_model, family, tmp_path):
    error, effect = error_and_effect(wide_model(family), tmp_path)
    assert error < effect / 20


def test_an_adapter_for_tied_embeddings_changes_the_input_alone(tiny_model, tmp_path):
    model = tiny_model("gemma2")
    lora = write_full_lora(tmp_path / "lora.gguf", model, 1, dtype="F32", only="token_embd")
    table = gguf.GGUFReader(lora, "r+").tensors[0].data
    table[:100] = 0  # The adapter now leaves these tokens' embeddings as they are.
    table.flush()
    with Engine(model, 512, 2, exact=True) as engine:
        plain, adapted = (engine.generate([[5, 6], [5, 200]], 1, logprobs=200, lora=path) for path in (None, lora))
    assert [a.logprobs == b.logprobs for a, b in zip(plain, adapted, strict=True)] == [True, False]


@pytest.mark.slow
def test_each_architecture_gives_stocks_logits_under_mixed_adapters(architectures, tmp_path):
    """PLaMo 2 is left out: in stock too, its result depends on the batch, and some batches abort."""
    found = {}
    for model in sorted(set(architectures.glob("*.gguf")) - set(architectures.glob("plamo2-*"))):
        try:
            found[model.stem] = error_and_effect(model, tmp_path)
        except ggml_paged.ModelError:  # The model cannot generate, or llama.cpp refuses the adapter.
            continue
    assert {name: pair for name, pair in found.items() if not pair[0] <= pair[1] / 10} == {}
    assert len(found) > 100


@pytest.mark.parametrize(("family", "weights"), [("dense", "Q4_K_M"), ("moe", "Q8_0"), ("hybrid", "F16")])
def test_exact_mode_gives_the_bits_that_a_request_gets_alone(wide_model, family, weights, tmp_path):
    choices = choices_for(wide_model(family), tmp_path)
    with Engine(wide_model(family, weights), 512, 8, exact=True, threads=1) as engine:
        alone = [logits_of(engine, index, options) for index, options in enumerate(choices)]
    with Engine(wide_model(family, weights), 512, 8, exact=True, threads=3, batch_tokens=29) as engine:
        assert all(map(np.array_equal, together(engine, choices), alone))


@pytest.mark.parametrize(("dtype", "batches"), [("F16", 1), ("Q8_0", 2)])
def test_a_step_is_one_batch_unless_an_adapter_is_quantised(tiny_model, tmp_path, dtype, batches):
    lora = write_full_lora(tmp_path / "lora.gguf", tiny_model(), 1, dtype=dtype)
    runs = []
    with Engine(tiny_model(), 512, 4, threads=1) as engine, ThreadPoolExecutor(1) as pool:

        def on_step():
            if not runs:  # The engine waits for this callback, so the other request joins the next step.
                pool.submit(engine.generate, [[3]], 20, ignore_eos=True, lora=lora)
                eventually(lambda: engine.stats().waiting == 1)
            runs.append(engine.stats().op_runs)

        engine.generate([[1]], 9, ignore_eos=True, on_step=on_step)
    assert set(np.diff(runs)) == {batches * engine.info.paged_layers}
