"""Tests that the flag makes a GPU do no more work than stock would. The emulator counts the work."""

import random

import pytest

import gpus
from gpus import OLD, SINGLE, SMALL, batched_bench, emulated_server, events_in, launches_in, on_emulator
from serving import assert_stocks, complete, prompts
from support import python

pytestmark = gpus.emulator_only

ATTENTION_THREADS, COPY_THREADS = 128, 256


@pytest.mark.parametrize("variables", [{}, {"EMULATOR_NO_KV_ROWS": "1"}], ids=["like CUDA", "like Vulkan"])
@pytest.mark.parametrize(("flags", "layers"), [(["-nkvo"], 3), (["-ngl", 0], 3), (["-ngl", 3], 1)], ids=str)
def test_with_the_cache_on_the_cpu_prefill_attends_on_the_gpu_as_in_stock(tiny_model, flags, layers, variables):
    log = batched_bench(tiny_model(), "--kv-paged", *flags, **variables)
    assert "paged attention in 3 of 3 layers" in log
    assert "from 32 tokens a batch, stock attention on the GPU in layer" in log
    assert events_in(log)["stock attention"] == layers  # That is the prefill's, and none of the decode steps'.


@pytest.mark.parametrize("flags", [["--kv-paged", "--no-op-offload"], ["--kv-exact"]], ids=str)
def test_where_no_matmul_is_offloaded_prefill_stays_on_the_op(tiny_model, flags):
    log = batched_bench(tiny_model(), "-ngl", 0, *flags)
    assert ("paged attention in 3 of 3 layers" in log, "stock attention" in log) == (True, False)


@pytest.mark.parametrize(
    ("architecture", "flags", "device", "reason"),
    [
        ("llama", [], OLD, "it needs a GPU of sm_80 or later"),
        ("qwen3", ["-ctk", "q5_1", "-ctv", "q5_1"], SMALL, "it reads only f16, bf16, q8_0 and q4_0"),
        ("llama", ["-ctk", "q8_0", "-ctv", "q8_0"], SMALL, "it takes head sizes up to 256"),
    ],
)
def test_stock_attention_runs_in_place_of_the_slower_plain_kernel(tiny_model, architecture, flags, device, reason):
    log = batched_bench(tiny_model(architecture), "--kv-paged", *flags, devices=device)
    assert f"stock attention in layers 0-2 (the kernel cuda-tensor cannot take these heads: {reason}" in log
    assert (launches_in(log, ATTENTION_THREADS), events_in(log)["stock attention"] > 0) == ({}, True)


def test_the_heads_of_mla_keep_stock_attention(architectures):
    log = batched_bench(architectures / "deepseek2-moe.gguf", "--kv-paged")
    assert "paged attention in 0 of" in log
    assert "it takes head sizes up to 256" in log


@pytest.mark.parametrize(
    ("flags", "variables"), [(["-ctk", "iq4_nl", "-ctv", "iq4_nl"], {}), ([], {"GGML_PAGED_KERNEL": gpus.PLAIN})]
)
def test_the_plain_kernel_runs_if_asked_for_or_if_ggml_cuda_cannot_read_the_cache(tiny_model, flags, variables):
    log = batched_bench(tiny_model("qwen3"), "--kv-paged", *flags, **variables)
    assert "paged attention in 3 of 3 layers, cuda-plain kernel" in log
    assert launches_in(log, ATTENTION_THREADS)


@pytest.mark.parametrize(("variables", "warns"), [({}, False), ({"EMULATOR_NO_KV_ROWS": "1"}, True)])
def test_the_log_says_if_stock_attention_reads_every_sequences_cells(tiny_model, variables, warns):
    log = batched_bench(tiny_model(), "--kv-paged", sequences=2, devices=OLD, **variables)
    assert ("reads every sequence's cells" in log) == warns


@pytest.mark.parametrize("kv_type", [("f16", "f16"), ("q8_0", "f16"), ("q4_0", "q8_0")], ids="/".join)
@pytest.mark.parametrize(
    ("device", "dim", "blocks"), [(SMALL, 64, 6), (SMALL, 128, 6), (SMALL, 256, 3), (SINGLE, 128, 2)], ids=str
)
def test_a_launch_has_as_many_thread_blocks_as_the_gpu_runs_at_once(device, dim, blocks, kv_type):
    code = f"""
import gpus, oracle
batch = oracle.Batch.random([(300, 1), (90, 40)], heads=4, kv_heads=1, dim={dim})
stored, read_back = batch.stored_as(*{kv_type})
result = stored.paged(kernel=gpus.TENSOR, device={device}, kv_type={kv_type})
oracle.assert_close(result, read_back.expected(), gpus.TENSOR)
"""
    launches = launches_in(python(code, env={"EMULATOR_REPORT": "1"}).stderr, ATTENTION_THREADS)
    sms, sm_bytes = {SMALL: (3, 100 << 10), SINGLE: (1, 164 << 10)}[device]
    (shared_bytes,) = [size for count, size in launches if count == blocks and size > 0]
    assert blocks // sms * (shared_bytes + 1024) <= sm_bytes


def serve_mixed(model, *flags, **variables):
    """Serves 12 requests of different lengths at once. Returns the emulator's totals."""
    chance = random.Random(0)
    asked = prompts(*(chance.randrange(64, 400) for _ in range(12)))
    with emulated_server("-m", model, "-c", 12288, "-np", 12, *flags, **variables) as server:
        answers = complete(server, asked, 30)
    assert_stocks(model, asked, answers, 30)
    return events_in(server.final_log)


@pytest.mark.parametrize("architecture", ["llama", "gemma3", "lfm2"])
def test_graphs_are_rebuilt_no_more_often_than_in_stock_and_never_reallocated(tiny_model, architecture):
    model = tiny_model(architecture)
    stock = min(serve_mixed(model, mode)["new graphs"] for mode in ("-kvu", "-no-kvu"))
    ours = serve_mixed(model, "--kv-paged", GGML_SCHED_DEBUG_REALLOC=2)
    assert (0 < ours["new graphs"] <= stock, ours["stock attention"]) == (True, 0)


def test_a_steps_copies_and_swaps_take_a_launch_each_and_no_transfer_through_ggml(tiny_model):
    code = f"""
import ggml_paged, serving
first, second = serving.prompts(400, 400)
with ggml_paged.Engine({str(tiny_model())!r}, 512, 8, threads=1, swap_bytes=1 << 24, swap_always=True) as engine:
    answers = [engine.generate([prompt], 3, ignore_eos=True)[0].tokens for prompt in (first, second, first)]
    forks = engine.generate([first[:40]], 3, ignore_eos=True, n=6)
    assert answers[0] == answers[2] and len({{tuple(fork.tokens) for fork in forks}}) == 1
    stats = engine.stats()
    print(min(stats.swapped_out_bytes, stats.swapped_in_bytes) // (engine.info.kv_bytes // 32))
"""
    done = python(code, env=on_emulator(EMULATOR_REPORT="1"))
    assert int(done.stdout) >= 16  # This many blocks went each way.
    assert events_in(done.stderr)["transfers of KV through ggml"] == 0
    assert 4 <= sum(launches_in(done.stderr, COPY_THREADS).values()) <= 12


def test_sequences_that_share_a_prompt_and_shift_get_the_tokens_of_a_run_alone(tiny_model):
    with emulated_server("-m", tiny_model("qwen3"), "--kv-paged", "-c", 256, "-np", 2, "--context-shift") as server:
        (stem,) = prompts(100)
        alone = [complete(server, [*stem, last], 200, cache_prompt=False)["tokens"] for last in (1, 2)]
        together = complete(server, [[*stem, 1], [*stem, 2]], 200)
        assert server.metrics()["preemptions_total"] > 0
    assert [answer["tokens"] for answer in together] == alone


def reserved_mib(model, *flags, **variables):
    log = batched_bench(model, *flags, "-c", 32768, "-v", sequences=32, prompt=1, **variables)
    return gpus.compute_buffers_in(log)["CUDA0"]


def test_on_metal_the_flag_reserves_no_buffer_to_gather_cells_in_unless_stock_would(tiny_model):
    sides = {"split": [], "unified": ["-kvu"], "paged": ["--kv-paged"], "both": ["-kvu", "--kv-paged"]}
    mib = {name: reserved_mib(tiny_model(), *flags, EMULATOR_AS_METAL="1") for name, flags in sides.items()}
    print(mib)
    pools_mask = 32768 * 512 * 2 / 2**20  # Any request may use the whole pool, so the mask has a column for each cell.
    assert mib["paged"] <= mib["split"] + pools_mask < mib["both"] / 4
    assert mib["both"] == mib["unified"]


@pytest.mark.parametrize("flags", [[], ["-ctk", "q8_0", "-ctv", "q8_0"]], ids=["f16", "q8_0"])
@pytest.mark.parametrize(
    ("device", "variables"),
    [(SMALL, {}), (OLD, {}), (OLD, {"EMULATOR_NO_KV_ROWS": 1}), (SMALL, {"EMULATOR_AS_METAL": 1})],
    ids=["our kernel", "like CUDA", "like Vulkan", "like Metal"],
)
def test_with_the_servers_defaults_the_flag_reserves_no_more_than_stock(tiny_model, device, variables, flags):
    def reserved(*paged):
        options = ["-m", tiny_model("qwen3"), "-c", 32768, "-v", *flags, *paged]
        with emulated_server(*options, devices=str(device), **variables) as server:
            return gpus.compute_buffers_in(server.log())

    ours, stock = reserved("--kv-paged"), reserved()
    print(ours, stock)
    assert [name for name, mib in ours.items() if mib > stock[name]] == []


def test_the_op_reserves_no_more_than_stock(tiny_model):
    split, paged = (reserved_mib(tiny_model(), *flags) for flags in ([], ["--kv-paged"]))
    print(split, paged)
    assert paged <= split


@pytest.mark.parametrize("architecture", ["llama", "lfm2"])
def test_no_copy_or_swap_races_with_a_draft_models_step(tiny_model, architecture):
    """The emulator ends the process at such a race. Nothing reads a draft model's logits for a prompt."""
    model, asked = tiny_model(architecture), prompts(150, 140, 130, 120)
    drafts = ["-md", model, "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    with emulated_server("-m", model, "--kv-paged", "-c", 256, "-np", 3, "-b", 32, *drafts) as server:
        answers = complete(server, asked, 8) + complete(server, asked, 8)
        assert server.metrics()["swapped_in_bytes_total"] > 0
    assert sum(answer["timings"].get("draft_n", 0) for answer in answers) > 0
    assert_stocks(model, asked * 2, answers, 8)
