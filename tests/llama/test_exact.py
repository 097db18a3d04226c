"""In exact mode a sequence's logits have the same bits in any batch as alone. The control cases turn the mode off."""

import collections
import json
import os
import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import ggml_paged
import gpus
from ggml_paged import Engine
from support import BUILD, TAKES_ALL_MATMULS, cli, llama, python, run, with_a_wrong_block

FAMILIES = ("dense", "moe", "window")
NEW = 40


def attention_of_the_last(rng, kernel, exact, case):
    """Returns the output for the last query of a sequence that shares a prefix with the rest of a random batch."""
    q, k, v, options = case
    length, others = len(k), rng.choice([0, 1, 7])
    block = rng.choice([1, 16, 64])
    count = -(-length // block)
    shared = rng.randrange(count)
    order = np.array(rng.sample(range(2 * count), 2 * count))
    pools = np.zeros((2, 2 * count, block, *k.shape[1:]), k.dtype)
    for pool, values in zip(pools, (k, v), strict=True):
        pool[order[np.arange(length) // block], np.arange(length) % block] = values
    tables = [np.concatenate([order[:shared], order[count + shared :]])] * others + [order[:count]]
    q_lens = [rng.choice([1, 2])] * others + [rng.choice([1, 1, 4, 30, 200])]
    batch = (q[-sum(q_lens) :], *pools, tables, [length] * (others + 1), q_lens)
    return ggml_paged.attention(*batch, threads=rng.choice([1, 2, 9]), kernel=kernel, exact=exact, **options)[-1]


@pytest.mark.parametrize("kernel", ggml_paged.kernels()[:-1])
@pytest.mark.parametrize(
    ("length", "heads", "dim", "options"),
    [
        (1100, 6, 64, {}),
        (1537, 2, 72, {"softcap": 3.0, "sinks": [0.5, -1.0]}),
        (1400, 40, 20, {"window": 700}),
        (900, 4, 128, {"chunk": 300, "alibi_slopes": [0.1, 0.01, 0.001, 0.0]}),
        (9300, 4, 16, {}),
    ],
)
def test_the_op_gives_a_query_the_same_bits_in_any_batch(kernel, length, heads, dim, options):
    values = np.random.default_rng(length)
    q = values.standard_normal((220, heads, dim), np.float32)
    case = (q, *values.standard_normal((2, length, 2, dim)).astype(np.float16), options)
    rng = random.Random(0)
    exact, usual = ([attention_of_the_last(rng, kernel, on, case) for _ in range(16)] for on in (True, False))
    assert len({result.tobytes() for result in exact}) == 1 < len({result.tobytes() for result in usual})
    assert np.abs(exact[0] - attention_of_the_last(rng, "reference", False, case)).max() < 1e-5


def logits_of(engine, sequences, share):
    """Returns {(sequence, position): the set of logits seen there}. Each sequence's last NEW tokens are decoded."""
    seen = collections.defaultdict(set)
    engine.generate(
        [sequence[:-NEW] for sequence in sequences],
        NEW,
        ignore_eos=True,
        share=share,
        forced_tokens=[sequence[-NEW:] for sequence in sequences],
        on_logits=lambda index, position, logits: seen[sequences[index], position].add(logits.tobytes()),
    )
    return seen


def differences_from_alone(model, kv_type, exact, seed):
    """Counts the positions whose logits differ from a run alone, and the hits, swaps and recomputes on the way."""
    rng = random.Random(seed)

    def tokens(count):
        return tuple(rng.choices(range(256), k=count))

    prefix = tokens(520)
    sequences = [prefix + tokens(rng.randrange(NEW, 70)) for _ in range(2)]
    sequences += [tokens(NEW + rng.randrange(1, 20)) for _ in range(7)]
    with Engine(model, 1024, 1, exact=exact, kv_type=kv_type, threads=1) as engine:
        alone = logits_of(engine, sequences, share=False)

    counts = collections.Counter()
    # The small pools take only the short sequences, whose prompts fit together but whose completions do not.
    for kv_tokens, swap_bytes in ((2048, 0), (192, 0), (192, 1 << 26)):
        settings = {"threads": rng.randint(1, 3), "block_size": 1 << rng.randrange(6)}
        settings |= {"batch_tokens": rng.choice([11, 35, 130, 512]), "exact": exact, "kv_type": kv_type}
        if swap_bytes and "window" not in model.name:
            settings |= {"swap_bytes": swap_bytes, "swap_always": True}
        with Engine(model, kv_tokens, 9, **settings) as engine:
            rng.shuffle(sequences)
            fitting = [sequence for sequence in sequences if len(sequence) < kv_tokens]
            for batch in (fitting, [tokens(190)], fitting):
                for place, bits in logits_of(engine, batch, share=True).items():
                    counts["compared"] += place in alone
                    counts["unequal"] += place in alone and bits != alone[place]
            stats = engine.stats()
        counts.update({name: getattr(stats, name) for name in ("op_runs", "cached_tokens", "swapped_in_bytes")})
        counts["recomputes"] += 0 if swap_bytes else stats.preemptions
    return counts


@pytest.mark.parametrize("kv_type", ["f16", "q8_0"])
@pytest.mark.parametrize("weights", ["F16", "Q8_0", "Q4_0", "Q4_K_M"])
@pytest.mark.parametrize("family", FAMILIES)
def test_no_batch_thread_count_block_hit_swap_or_recompute_changes_a_bit(wide_model, family, weights, kv_type):
    counts = differences_from_alone(wide_model(family, weights), kv_type, True, f"{family} {weights} {kv_type}")
    assert counts["unequal"] == 0 < min(counts["op_runs"], counts["recomputes"])
    assert counts["compared"] > 2000
    assert family == "window" or min(counts["cached_tokens"], counts["swapped_in_bytes"]) > 0


@pytest.mark.parametrize(("family", "weights"), [("moe", "Q8_0"), ("moe", "Q4_K_M"), ("dense", "Q4_0")])
def test_the_strategies_over_ggmls_matmuls_change_no_bit_either(wide_model, family, weights, monkeypatch):
    monkeypatch.setenv("GGML_PAGED_MATMUL", "stock")
    counts = differences_from_alone(wide_model(family, weights), "f16", True, f"{family} {weights}")
    assert counts["unequal"] == 0 < min(counts["op_runs"], counts["compared"])


@pytest.mark.parametrize("family", FAMILIES)
def test_with_the_mode_off_the_same_comparison_sees_differences(wide_model, family):
    assert differences_from_alone(wide_model(family), "f16", False, family)["unequal"] > 100


def run_scenario(model, *arguments):
    """Runs test_exact.cpp."""
    done = run(BUILD / "bin" / "ggml-paged-test-exact", *arguments, env={"TINY_MODEL": str(model)})
    return json.loads(done.stdout) | {"log": done.stderr}


@pytest.mark.parametrize("family", ["dense", "window"])
def test_no_restore_small_window_cache_or_shift_of_another_sequence_changes_a_bit(wide_model, family):
    result = run_scenario(wide_model(family, "Q8_0"), 600, 3, "q8_0")
    assert result["unequal"] == 0 < min(result["rows"], result["op_runs"])
    assert result["matmul_runs"] > 0 or not TAKES_ALL_MATMULS
    assert result["fused_runs"] > 0 or family == "window" or not TAKES_ALL_MATMULS  # Gemma adds after a norm.
    assert family == "window" or result["shifts"] > 0  # A small window cache cannot shift.
    assert run_scenario(wide_model(family, "Q8_0"), 600, 1, "q8_0", "off")["unequal"] > 0


def test_each_architecture_is_exact_or_is_refused_with_a_reason(architectures):
    models = sorted(architectures.glob("*.gguf"))
    with ThreadPoolExecutor(max(1, os.cpu_count() // 2)) as pool:
        results = dict(zip(models, pool.map(lambda model: run_scenario(model, 90, 2, "f16"), models), strict=True))
    assert {model.stem: result for model, result in results.items() if result["unequal"]} == {}
    assert all(result["op_runs"] > 0 or "exact mode is refused: " in result["log"] for result in results.values())
    assert sum(result["rows"] > 0 for result in results.values()) >= 120


def test_stock_attention_is_refused(tiny_model, monkeypatch):
    monkeypatch.setenv("GGML_PAGED_KERNEL", "stock")
    with pytest.raises(ggml_paged.UnsupportedError, match=r"exact mode is refused: .*GGML_PAGED_KERNEL is stock"):
        Engine(tiny_model(), 256, exact=True)


@gpus.emulator_only
def test_layers_on_a_gpu_are_refused_and_with_none_the_gpu_is_left_alone(tiny_model):
    code = f"import ggml_paged; ggml_paged.Engine({str(tiny_model())!r}, 256, exact=True)"
    assert "exact mode is refused: it runs on the CPU alone" in python(code, gpus.on_emulator(), check=False).stderr
    done = cli("verify", "--exact", "--json", "-m", tiny_model(), "--sequences", 4, "-ngl", 0, env=gpus.on_emulator())
    description = json.loads(done.stdout)["runs"][0]["description"]
    assert f"paged attention in 3 of 3 layers, {ggml_paged.kernels()[0]} kernel; exact" in description


@pytest.mark.filterwarnings("ignore:.*block size or mode")
@pytest.mark.parametrize(("writer", "reader"), [(False, True), (True, False), (True, True)])
def test_a_stored_prefix_serves_only_the_mode_that_computed_it(tiny_model, tmp_path, writer, reader):
    for exact in (writer, reader):
        with Engine(tiny_model(), 256, exact=exact, store=tmp_path, swap_always=True) as engine:
            (done,) = engine.generate([list(range(70))], 1)
    assert done.cached_tokens == (64 if writer == reader else 0)


@pytest.mark.parametrize(
    ("flags", "variable", "exact"),
    [(["--kv-exact"], "0", True), ([], "1", True), (["--kv-paged", "--no-kv-exact"], "1", False)],
)
def test_the_flag_or_the_variable_turns_on_exact_mode_and_the_paged_path(tiny_model, flags, variable, exact):
    options = ["-m", tiny_model(), "-npp", 8, "-ntg", 2, "-npl", 1, *flags]
    log = llama("llama-batched-bench", *options, env={"LLAMA_KV_EXACT": variable}).stderr
    assert "paged attention in 3 of 3 layers" in log
    assert ("; exact, with f16 on the float matmul" in log) == exact


def test_the_generate_command_takes_the_exact_flag(tiny_model):
    options = ["generate", "-m", tiny_model(), "--prompts", "-", "-n", 2, "--kv-tokens", 256, "--exact"]
    assert "; exact, with" in cli(*options, stdin="one\n", env={"GGML_PAGED_VERBOSE": "1"}).stderr


@pytest.mark.parametrize("architecture", ["llama", "gemma2", "refact"])
def test_verify_compares_every_run_with_the_sequences_alone(tiny_model, architecture):
    report = json.loads(cli("verify", "--exact", "--json", "-m", tiny_model(architecture), "--sequences", 8).stdout)
    assert report["exact"]
    assert [run["unequal_positions"] for run in report["runs"]] == [0] * 9


def test_verify_fails_when_a_run_gives_other_bits(tiny_model):
    done = cli("verify", "--exact", "-m", tiny_model(), "--sequences", 8, env=with_a_wrong_block(), check=False)
    assert done.returncode == 1
    assert "positions lack the bits of the sequence alone" in done.stdout
