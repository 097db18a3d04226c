"""The real ggml-vulkan, on Mesa's lavapipe unless VK_DRIVER_FILES names a driver. `make test-vulkan` runs these."""

import contextlib
import json
import os

import pytest

from ggml_paged._server import local_server
from gpus import compute_buffers_in
from serving import assert_stocks, cached, complete, prompts
from support import BUILD, cli

WORK = BUILD / "vulkan"
ON_VULKAN = {
    "LD_PRELOAD": str(WORK / "libpreload-vulkan.so"),
    "VK_DRIVER_FILES": os.environ.get("VK_DRIVER_FILES") or str(next(WORK.glob("sdk/share/vulkan/icd.d/lvp*.json"))),
    "GGML_VK_VISIBLE_DEVICES": "0",
    "GGML_VK_DISABLE_COOPMAT": "1",  # With lavapipe's cooperative matrices, stock too gives NaN.
}

each_kind = pytest.mark.parametrize("architecture", ["llama", "gemma3", "qwen35"])


@pytest.fixture(params=[99, 3], ids=["full offload", "partial offload"])
def gpu_layers(request):
    return request.param


@pytest.fixture
def serve(gpu_layers):
    @contextlib.contextmanager
    def on_vulkan(model, *flags):
        with local_server(
            "-m", model, "--kv-paged", "-ngl", gpu_layers, "-t", 1, *flags, variables=ON_VULKAN
        ) as server:
            assert "no kernel for this device: Vulkan0 is not a CUDA device" in server.log()
            yield server

    return on_vulkan


@each_kind
def test_verify_passes_with_preemption_hits_swaps_and_forks(tiny_model, architecture, gpu_layers):
    sizes = ["--sequences", 6, "-n", 24, "-t", 1, "-ngl", gpu_layers]
    report = json.loads(cli("verify", "-m", tiny_model(architecture), "--json", *sizes, env=ON_VULKAN).stdout)
    assert (report["passed"], len(report["runs"])) == (True, 6)
    assert "Vulkan0 is not a CUDA device" in report["runs"][0]["description"]
    assert max(run["largest_difference"] for run in report["runs"]) < 0.2


@each_kind
def test_requests_that_overfill_the_pool_complete_with_stocks_tokens(tiny_model, architecture, serve):
    asked = prompts(*[200] * 4)
    with serve(tiny_model(architecture), "-c", 1024, "-np", 4) as server:
        answers = complete(server, asked, 400)
        assert min(server.metrics()[name] for name in ("preemptions_total", "swapped_in_bytes_total")) > 0
        assert "stock attention on this GPU reads every sequence's cells" in server.log()
    assert_stocks(tiny_model(architecture), asked, answers, 400)


@each_kind
def test_sixteen_requests_prefill_their_shared_prompt_once(tiny_model, architecture, serve):
    stem, *tails = prompts(1984, *[16] * 16)  # The tiny models' context is 2,048.
    asked = [stem + tail for tail in tails]
    with serve(tiny_model(architecture), "-c", 4096, "-np", 16) as server:
        answers = complete(server, asked, 32)
    assert 1984 < sum(answer["timings"]["prompt_n"] for answer in answers) <= 2560
    assert_stocks(tiny_model(architecture), asked, answers, 32)


@each_kind
def test_chats_that_take_turns_keep_their_hits_as_their_blocks_move_within_the_gpu(tiny_model, architecture, serve):
    asked = prompts(600, 300, 500) * 2
    with serve(tiny_model(architecture), "-c", 2048, "-np", 2, "--kv-swap", 0) as server:
        answers = [complete(server, prompt, 20) for prompt in asked]
    assert min(answer["timings"]["cache_n"] for answer in answers[3:]) >= 288
    assert_stocks(tiny_model(architecture), asked, answers, 20)


@each_kind
def test_with_the_servers_defaults_the_flag_reserves_no_more_than_stock(tiny_model, architecture):
    def reserved(*paged):
        with local_server("-m", tiny_model(architecture), "-c", 32768, "-v", *paged, variables=ON_VULKAN) as server:
            return compute_buffers_in(server.log())

    ours, stock = reserved("--kv-paged"), reserved()
    print(ours, stock)
    assert [name for name, mib in ours.items() if mib > stock[name]] == []


def test_drafts_under_pressure_leave_stocks_tokens(tiny_model, serve):
    model, asked = tiny_model(), prompts(*[100] * 4)
    with serve(
        model, "-c", 512, "-np", 4, "-md", model, "--spec-type", "draft-simple", "--spec-draft-p-min", 0
    ) as server:
        answers = complete(server, asked, 100)
        assert min(server.metrics()["preemptions_total"], *(answer["timings"]["draft_n"] for answer in answers)) > 0
    assert_stocks(model, asked, answers, 100)


@each_kind
def test_the_store_outlives_the_server(tiny_model, architecture, serve, tmp_path):
    (prompt,) = prompts(200)
    with serve(tiny_model(architecture), "--kv-store", tmp_path / "store") as server:
        assert cached(server, prompt) == 0
    with serve(tiny_model(architecture), "--kv-store", tmp_path / "store") as server:
        answer = complete(server, prompt, 40)
    assert answer["timings"]["cache_n"] >= 176
    assert_stocks(tiny_model(architecture), [prompt], [answer], 40)
