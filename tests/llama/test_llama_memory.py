"""The memory inside llama.cpp, and when it becomes resident.

test_memory.cpp checks random llama_memory_* and decode calls against stock contexts.
"""

import json

import pytest

import tiny_models
from ggml_paged._server import local_server
from ggml_paged.cli import serve
from serving import complete
from support import BUILD, run, with_a_wrong_block

TOLERANCE = 0.005  # as a fraction of the largest logit


def trial(model, *arguments, env=None):
    done = run(BUILD / "bin" / "ggml-paged-test-memory", *arguments, env={"TINY_MODEL": str(model)} | (env or {}))
    return json.loads(done.stdout)


def test_a_full_pool_refuses_batches_and_shifts_and_keeps_working(tiny_model):
    result = trial(tiny_model(), 256)
    assert result["error"] < TOLERANCE
    assert min(result["refused"], result["failed_shifts"], result["op_runs"]) > 0
    assert result["shifts"] > 50


def test_a_wrong_table_entry_fails_the_comparison(tiny_model):
    assert trial(tiny_model(), 256, env=with_a_wrong_block())["error"] > 10 * TOLERANCE


def test_paged_placement_works_over_stock_attention(tiny_model):
    result = trial(tiny_model("gemma2"), 256, env={"GGML_PAGED_KERNEL": "stock"})
    assert result["error"] < TOLERANCE
    assert result["op_runs"] == 0 < min(result["shifts"], result["dropped"])


def test_a_small_window_cache_reuses_shared_cells_and_refuses_nothing(tiny_model):
    result = trial(tiny_model("gemma2"), 1024, "small-window")
    assert result["error"] < TOLERANCE
    assert result["refused"] == 0 < min(result["dropped"], result["op_runs"])


@pytest.mark.parametrize(
    ("name", "slides"),
    [
        ("gpt-oss-moe", True),
        ("llama4-moe", True),
        ("moshi-dense", True),
        ("deepseek2-moe", False),
        ("mpt-dense", False),
    ],
)
def test_windows_chunks_mla_and_alibi_match_stock(architectures, name, slides):
    result = trial(architectures / f"{name}.gguf", 256)
    assert result["error"] < TOLERANCE
    assert min(result["shifts"], result["op_runs"]) > 0
    assert (result["dropped"] > 0) == slides


def test_shared_cells_of_a_transposed_v_are_copied(architectures):
    result = trial(architectures / "grok-moe.gguf", 256)
    assert result["error"] < TOLERANCE
    assert result["shifts"] > 50


def test_a_later_micro_batch_leaves_the_keys_that_a_rejected_draft_uncovers(tiny_model):
    done = run(BUILD / "bin" / "ggml-paged-test-window", env={"TINY_MODEL": str(tiny_model("gemma3"))})
    assert done.stdout.split() == ["300", "0"]


def test_a_rollback_to_keys_that_the_window_could_not_keep_is_refused(tiny_model):
    done = run(BUILD / "bin" / "ggml-paged-test-window", "large", env={"TINY_MODEL": str(tiny_model("gemma3"))})
    assert done.stdout.split() == ["refused", "computed"]
    assert "was rolled back to keys that its sliding window's cache had no room to keep" in done.stderr


def test_a_shift_leaves_a_shared_recurrent_state_to_the_other_sequence(tiny_model):
    name = "a_shift_leaves_the_positions_of_a_sequence_that_shares_its_cells_and_state"
    run(BUILD / "bin" / "ggml-paged-test-llama", name, env={"TINY_MODEL": str(tiny_model("lfm2"))})


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_a_cleared_window_or_state_gives_the_bits_of_a_new_one(tiny_model, architecture):
    name = "a_cleared_memory_gives_the_bits_of_a_new_one"
    run(BUILD / "bin" / "ggml-paged-test-llama", name, env={"TINY_MODEL": str(tiny_model(architecture))})


@pytest.mark.parametrize(
    "kind", ["llama", "gemma3", "qwen35", "mtp", "draft", "mamba2-dense", "qwen4exp-moe", "deepseek32-moe"]
)
def test_serves_32_slots_take_little_more_memory_than_stocks_4_until_they_are_used(
    architectures, tmp_path, monkeypatch, kind
):
    """A context of 8,192 tokens gives `serve` its largest pool, and a hybrid's state takes 4 MiB."""
    monkeypatch.setattr(tiny_models, "CONTEXT", 8192)
    monkeypatch.setattr(tiny_models, "DELTA_SIZE", 512)
    model = tmp_path / "model.gguf"
    if "-" in kind:
        tiny_models.with_a_tokenizer(architectures / f"{kind}.gguf", model)
    else:
        tiny_models.write_tiny_model(model, {"mtp": "qwen35", "draft": "llama"}.get(kind, kind), mtp=kind == "mtp")
    drafts = {"mtp": ["--spec-type", "draft-mtp"], "draft": ["-md", str(model), "--spec-type", "draft-simple"]}
    flags = ["-t", "1", *drafts.get(kind, [])]

    def mib_idle_and_after_a_chat(*flags):
        with local_server(*flags) as server:
            idle = server.resident_mib()
            complete(server, [1, 2, 3], 6)
            return idle, server.resident_mib()

    ours = mib_idle_and_after_a_chat(*serve.with_defaults(model, flags, 1))
    stocks = mib_idle_and_after_a_chat("-m", model, *flags)
    assert all(own <= 1.2 * stock for own, stock in zip(ours, stocks, strict=True)), (ours, stocks)
