"""Whatever the op does not take must fall to stock attention, and never to a different result."""

import numpy as np

import ggml_paged
from ggml_paged import Engine
from support import BUILD, run


def logits_of(model, **mode):
    with Engine(model, 1024, 4, **mode) as engine:
        draw = np.random.default_rng(0).integers
        lengths = (min(110, engine.info.max_length - 6), 17, 40, 5)
        prompts = [draw(engine.info.vocabulary_size, size=length) for length in lengths]
        rows = {}
        engine.generate(
            prompts,
            6,
            ignore_eos=True,
            forced_tokens=[[3] * 6] * 4,
            on_logits=lambda index, position, logits: rows.update({(index, position): logits}),
        )
        engine.check()
        return np.array([rows[key] for key in sorted(rows)]), engine.stats().op_runs


def test_every_architecture_that_stock_generates_with_gives_stocks_logits(tmp_path):
    run(BUILD / "bin" / "test-llama-archs", "-o", tmp_path, "-s", 1)
    differing, compared, on_the_op = [], 0, 0
    for model in sorted(tmp_path.glob("*.gguf")):
        try:
            stock, _ = logits_of(model, paged=False)
        except ggml_paged.ModelError:  # a diffusion model
            continue
        without_flash, _ = logits_of(model, paged=False, flash_attention=False)
        paged, op_runs = logits_of(model)
        if not np.abs(paged - without_flash).max() <= max(2 * np.abs(stock - without_flash).max(), 1e-4):
            differing.append(model.stem)
        compared += 1
        on_the_op += op_runs > 0
        model.unlink()
    assert differing == []
    assert on_the_op > compared / 2 > 0, f"{on_the_op} of {compared} ran the op"
