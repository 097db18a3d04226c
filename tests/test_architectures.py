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


def error_of_reuse(model):
    """A swapped prefix and a fork, against computing all. None if the model shares nothing."""
    try:
        engine = Engine(model, 1024, 4, swap_bytes=1 << 30, swap_always=True)
    except ggml_paged.UnsupportedError:
        return None
    with engine:
        prompt, rows = np.random.default_rng(0).integers(engine.info.vocabulary_size, size=55), []
        options = {"forced_tokens": [[3] * 4], "on_logits": lambda _, at, row: at == 57 and rows.append(row)}
        engine.generate([prompt], 4, ignore_eos=True, share=True, **options)
        engine.trim(evict=True)
        done = engine.generate([prompt], 4, ignore_eos=True, n=2, share=True, **options)
        assert [completion.cached_tokens for completion in done] == [48, 54]
        return np.abs(np.array(rows[1:]) - rows[0]).max()


def test_every_architecture_that_stock_generates_with_gives_stocks_logits(tmp_path):
    run(BUILD / "bin" / "test-llama-archs", "-o", tmp_path, "-s", 1)
    differing, compared, on_the_op, sharing = [], 0, 0, 0
    for model in sorted(tmp_path.glob("*.gguf")):
        try:
            stock, _ = logits_of(model, paged=False)
        except ggml_paged.ModelError:  # a diffusion model
            continue
        without_flash, _ = logits_of(model, paged=False, flash_attention=False)
        paged, op_runs = logits_of(model)
        reuse = error_of_reuse(model)
        tolerance = max(2 * np.abs(stock - without_flash).max(), 1e-4)
        if not (np.abs(paged - without_flash).max() <= tolerance and (reuse or 0) <= tolerance):
            differing.append(model.stem)
        compared += 1
        on_the_op += op_runs > 0
        sharing += reuse is not None
        model.unlink()
    assert differing == []
    assert on_the_op > compared / 2 > 0, f"{on_the_op} of {compared} ran the op"
    assert sharing > compared / 2, f"{sharing} of {compared} share prefixes"
    print(f"{compared} compared, {on_the_op} on the op, {sharing} sharing")
