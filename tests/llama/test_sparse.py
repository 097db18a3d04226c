"""Sparse-attention models in blocks, with indexers that select only a few keys.

Rounding may change which key is selected last, and with it that token's logits. So nearly all tokens must agree with
stock, and not each one.
"""

import numpy as np
import pytest

from ggml_paged import Engine
from support import BUILD, run
from tiny_models import with_a_tokenizer

IN_BLOCKS = ["deepseek32", "dots3note", "glm-dsa", "glm5-next", "hy_v4", "kimi-k31", "minimax-m3", "mistral-large4"]
IN_BLOCKS += ["qwen4exp"]
TOLERANCE = 0.01  # as a fraction of the largest logit


@pytest.fixture(scope="module", params=IN_BLOCKS)
def name(request):
    return request.param


@pytest.fixture(scope="module")
def model(name, architectures, tmp_path_factory):
    path = with_a_tokenizer(architectures / f"{name}-moe.gguf", tmp_path_factory.mktemp(name) / "model.gguf", top_k=8)
    yield path
    path.unlink()


def share_that_differs(errors):
    return np.mean(~(np.array(errors, dtype=float) < TOLERANCE))


def run_trial(model, **env):
    """Runs test_sparse.cpp, checks its figures, and returns the names of its steps."""
    printed = run(BUILD / "bin" / "ggml-paged-test-sparse", env={"TINY_MODEL": str(model)} | env).stdout
    steps = {step: share_that_differs(errors) for step, *errors in map(str.split, printed.strip().splitlines())}
    assert {step: share for step, share in steps.items() if share > 0.1} == {}
    return steps.keys()


def test_scattered_shared_restored_and_shifted_cells_give_stocks_logits(name, model):
    assert ("image" if name == "qwen4exp" else "shifted") in run_trial(model)


def test_the_tokens_of_an_image_keep_their_order_in_blocks_that_do_not(tiny_model):
    assert "image" in run_trial(tiny_model("qwen4exp"))


def test_minimax_m3s_dense_layers_work_on_stock_attention_too(architectures, tmp_path):
    model = with_a_tokenizer(architectures / "minimax-m3-moe.gguf", tmp_path / "model.gguf", top_k=8)
    assert "split" in run_trial(model, GGML_PAGED_KERNEL="stock")


def answer_logits(engine, prompts, tokens, **options):
    """Returns the completions, and the logits after each token of the answers, which are the same in every call."""
    rows = {}

    def keep(index, position, row):
        if position >= len(prompts[index]):
            rows.setdefault((index, position), []).append(row.copy())

    forced = [range(i + 1, i + 1 + tokens) for i in range(len(prompts))]
    done = engine.generate(prompts, tokens, ignore_eos=True, forced_tokens=forced, on_logits=keep, **options)
    return done, rows


def differences(rows, stocks):
    assert rows.keys() == stocks.keys()
    return [np.abs(row - stocks[key][0]).max() / stocks[key][0].max() for key in rows for row in rows[key]]


def engine_of(model, *arguments, **options):
    """In f16, stock's attention rounds its sums, so their order would change which keys a later layer selects."""
    return Engine(model, *arguments, kv_type="bf16", threads=1, batch_tokens=32, **options)


@pytest.fixture(scope="module")
def prompts():
    random = np.random.default_rng(0)
    stem = random.integers(128, size=70).tolist()
    return [stem + random.integers(128, size=length).tolist() for length in (5, 18, 11)]


@pytest.fixture(scope="module")
def stocks(model, prompts):
    with engine_of(model, 256, 1, paged=False) as stock:
        return answer_logits(stock, prompts, 24)[1]


def test_the_indexer_changes_the_logits(name, architectures, prompts, stocks):
    with engine_of(architectures / f"{name}-moe.gguf", 256, 1, paged=False) as dense:
        assert share_that_differs(differences(answer_logits(dense, prompts, 24)[1], stocks)) > 0.9


def test_a_prefix_from_the_pool_a_fork_host_memory_or_the_store_gives_stocks_logits(model, prompts, stocks, tmp_path):
    def check(engine, **options):
        done, rows = answer_logits(engine, prompts, 24, share=True, **options)
        assert min(completion.cached_tokens for completion in done) >= 64
        assert share_that_differs(differences(rows, stocks)) <= 0.1
        engine.check()

    def write_elsewhere(engine):
        engine.generate([[7] * 50, [8] * 60], 8, ignore_eos=True, share=False)

    with engine_of(model, 1024, 6, store=tmp_path, swap_always=True) as engine:
        assert "sparse attention" in engine.info.description
        engine.generate(prompts, 1)
        write_elsewhere(engine)
        check(engine, n=2)
        engine.trim(evict=True)
        write_elsewhere(engine)
        check(engine)
        assert engine.stats().swapped_in_bytes > 0
    with engine_of(model, 1024, 6, store=tmp_path, swap_always=True) as engine:
        check(engine)


def test_pooled_keys_that_llama_cpp_overwrote_in_cached_blocks_are_computed_again(tiny_model, prompts):
    """For each sequence that completes no group of keys, a batch writes to a cell that it takes to be free."""
    with engine_of(tiny_model("qwen4exp"), 256, 1, paged=False) as stock:
        stocks = answer_logits(stock, prompts[:1], 24)[1]
    with Engine(tiny_model("qwen4exp"), 1024, 48, kv_type="bf16", threads=1) as engine:
        engine.generate(prompts[:1], 1)
        crowd = [{"prompt": [i], "max_tokens": 2 if i < 47 else 4} for i in range(48)]
        engine.generate(crowd, ignore_eos=True, share=False)
        done, rows = answer_logits(engine, prompts[:1], 24, share=True)
    assert done[0].cached_tokens >= 64
    assert share_that_differs(differences(rows, stocks)) <= 0.1


@pytest.mark.parametrize("swaps", [True, False])
def test_a_preempted_request_gives_stocks_logits(model, prompts, stocks, swaps):
    options = {"swap_bytes": 1 << 30, "swap_always": True} if swaps else {"prefix_cache": False}
    with engine_of(model, 192, 3, **options) as engine:
        rows = answer_logits(engine, prompts, 24, share=swaps)[1]
        assert engine.stats().preemptions > 0
        engine.check()
    assert share_that_differs(differences(rows, stocks)) <= 0.1


def test_cached_blocks_that_make_way_for_new_tokens_stay_in_the_pool_and_give_the_same_answer(tiny_model):
    prompts = np.random.default_rng(0).integers(128, size=(24, 200))
    with Engine(tiny_model("qwen4exp"), 8192, 1, threads=1, snapshot_bytes=1 << 24) as engine:
        first, again = ([engine.generate([prompt], 4)[0] for prompt in prompts] for _ in range(2))
    assert min(answer.cached_tokens for answer in again) >= 192
    assert sum(a.tokens == b.tokens for a, b in zip(first, again, strict=True)) >= 22
