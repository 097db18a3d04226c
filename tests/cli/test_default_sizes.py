"""The default threads and memory of the engine, the server and its replicas, on a host with faked /proc and /sys."""

import os
import re
import sys

import pytest

from ggml_paged import Engine, ModelError
from ggml_paged._paths import native_path
from ggml_paged._server import Client, free_ports, running
from ggml_paged.cli import serve
from support import BUILD, cli, llama, python, with_the_whole_log
from tiny_models import write_tiny_model

MIB = 1 << 20
TOKEN_BYTES = 3 * 2 * 32 * 2  # A tiny model has 3 layers, each with a K and a V of 32 halves.
CELL_BYTES = 160
SERVE = (sys.executable, "-m", "ggml_paged", "serve")
LLAMA_SERVER = native_path("bin") / "llama-server"


def fake_host(folder, mib=1024, quota="max"):
    """Returns the environment of a process that has `mib` left in its parent cgroup, and a core for each CPU."""
    files = {
        "proc/meminfo": "MemAvailable: 900000000 kB",
        "proc/self/cgroup": "0::/pod/container",
        "sys/fs/cgroup/pod/memory.max": int(mib * MIB),
        "sys/fs/cgroup/pod/cpu.max": f"{quota} 100000",
        "sys/devices/cpu_atom/cpus": "",
        **{f"sys/devices/system/cpu/cpu{i}/topology/thread_siblings": i for i in range(os.cpu_count())},
    }
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(f"{content}\n")
    return {"LD_PRELOAD": str(BUILD / "bin" / "libfake-host.so"), "TEST_HOST": str(folder)}


def start(folder, env, *command, routes=("/metrics",)):
    """Runs a server, and returns its log and the text of each route."""
    client = Client(*free_ports(1))
    words = [*map(str, command), "--metrics", "-lv", "4", "--port", str(client.port)]
    with (folder / "log").open("wb") as log, running(words, log, os.environ | with_the_whole_log(env)) as process:
        assert client.wait_for(process), (folder / "log").read_text()
        texts = [client.text(route) for route in routes]
    return (folder / "log").read_text(errors="replace"), *texts


def metric(text, name):
    return float(re.search(rf"^llamacpp:kv_paged_{name} (\S+)$", text, re.MULTILINE)[1])


@pytest.mark.parametrize(
    ("words", "variables", "threads"),
    [
        ([LLAMA_SERVER, "--kv-paged"], {}, 1),
        ([LLAMA_SERVER, "--kv-exact"], {}, 1),
        ([LLAMA_SERVER], {"LLAMA_KV_PAGED": "1"}, 1),
        ([LLAMA_SERVER, "--kv-paged", "-t", os.cpu_count()], {}, os.cpu_count()),
        ([LLAMA_SERVER, "-t", os.cpu_count(), "--kv-paged"], {}, os.cpu_count()),
        ([LLAMA_SERVER], {}, os.cpu_count()),
    ],
)
def test_the_servers_threads_follow_a_quota_unless_they_are_given(tiny_model, tmp_path, words, variables, threads):
    env = fake_host(tmp_path, quota=150_000) | variables
    log, _ = start(tmp_path, env, *words, "-m", tiny_model(), "-c", 256)
    assert f"n_threads = {threads} (n_threads_batch = {threads})" in log


def test_serve_starts_no_more_threads_than_its_affinity_allows(tiny_model, tmp_path):
    log, _ = start(tmp_path, {}, "taskset", "-c", min(os.sched_getaffinity(0)), *SERVE, "-m", tiny_model(), "-c", 256)
    assert "n_threads = 1 (n_threads_batch = 1)" in log


def default_pool(model, env):
    code = f"import ggml_paged; print(16 * ggml_paged.Engine({str(model)!r}).stats().total_blocks)"
    done = python(code, env | {"GGML_PAGED_VERBOSE": "1"})
    return int(done.stdout), done.stderr


def test_the_default_pool_counts_mapped_weights_once_and_others_once_for_each_replica(tmp_path):
    mapped = write_tiny_model(tmp_path / "f16.gguf", "llama", wide=True, experts=16)
    llama("llama-quantize", "--pure", mapped, tmp_path / "q4.gguf", "Q4_0")
    env, two = fake_host(tmp_path, 32), {"GGML_PAGED_MEMORY": "64", "GGML_PAGED_REPLICAS": "2"}

    def tokens_in(spare):
        return pytest.approx(spare / 2 / (TOKEN_BYTES + CELL_BYTES), abs=600)

    assert default_pool(mapped, env)[0] == tokens_in(32 * MIB - mapped.stat().st_size)
    assert default_pool(mapped, two)[0] == tokens_in(32 * MIB - mapped.stat().st_size / 2)
    tokens, log = default_pool(tmp_path / "q4.gguf", env)
    size, is_repacked = (tmp_path / "q4.gguf").stat().st_size, "CPU_REPACK" in log
    assert tokens == tokens_in(32 * MIB - (0 if is_repacked else size))  # Repacked weights are already allocated.
    assert default_pool(tmp_path / "q4.gguf", two)[0] == tokens_in(32 * MIB - (size if is_repacked else size / 2))


@pytest.mark.parametrize("weights", ["F16", "Q4_0"])
def test_serve_measures_the_pool_that_an_engine_would_choose_and_reads_no_weight(tmp_path, monkeypatch, weights):
    model = write_tiny_model(tmp_path / "F16.gguf", "llama", wide=True, experts=16)
    if weights != "F16":
        llama("llama-quantize", "--pure", model, model := tmp_path / f"{weights}.gguf", weights)
    monkeypatch.setenv("GGML_PAGED_MEMORY", "64")
    monkeypatch.setenv("GGML_PAGED_REPLICAS", "2")
    tokens = default_pool(model, {})[0]
    with model.open("r+b") as file:  # An engine refuses these NaNs.
        file.seek(-4096, os.SEEK_END)
        file.write(b"\xff" * 4096)
    assert serve.with_defaults(model, ["-np", "64"], 2)[-6:-4] == ["-c", str(tokens)]
    with pytest.raises(ModelError):
        Engine(model)


def test_when_memory_is_short_an_engine_warns_and_replicas_are_refused(tiny_model, tmp_path):
    tokens, log = default_pool(tiny_model(), fake_host(tmp_path, 0.1))
    assert (tokens, "memory is short: there is room for 0 tokens" in log) == (4096, True)
    done = cli("serve", "-m", tiny_model(), "--replicas", 4, "-x", env=fake_host(tmp_path, 10), check=False)
    assert (done.returncode, "4 replicas do not fit in 10 MiB" in done.stderr) == (2, True)


def test_recurrent_state_counts_against_the_memory(tiny_model):
    code = f"import ggml_paged; ggml_paged.Engine({str(tiny_model('qwen35'))!r}, max_sequences=1024)"
    assert "the state of 1024 sequences take all of it" in python(code, {"GGML_PAGED_MEMORY": "5"}).stderr


def test_a_malformed_variable_is_named(tiny_model):
    done = cli("serve", "-m", tiny_model(), "-x", env={"GGML_PAGED_MEMORY": "8G"}, check=False)
    assert (done.returncode, "GGML_PAGED_MEMORY is '8G' but must be a whole number" in done.stderr) == (2, True)


def test_replicas_together_fit_the_memory_and_the_cores(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "gemma3")
    routes = [f"/metrics?replica={number}" for number in (1, 2, 3)]
    command = [*SERVE, "-m", model, "--replicas", 3, "-ctk", "f32", "-ctv", "f32"]
    log, *reports = start(tmp_path, fake_host(tmp_path, 192), *command, routes=routes)
    ((blocks, snapshots),) = {(metric(text, "blocks"), metric(text, "snapshot_budget_bytes")) for text in reports}
    caches = [float(size) * MIB for size in re.findall(r"llama_kv_cache: size = +([\d.]+) MiB", log)]
    pool, weights = max(caches) + min(caches), model.stat().st_size  # The model has a cache for each kind of layer.
    spare = (192 * MIB - weights) / 3
    assert blocks * 16 == pytest.approx(spare / 2 / (4 * TOKEN_BYTES + CELL_BYTES), abs=300)  # 2 heads in f32
    assert 2 * snapshots == pytest.approx((spare - pool) / 2, rel=0.01)  # Swap space takes as much as snapshots.
    assert re.findall(r"n_threads_batch = (\d+)", log) == [str(max(1, len(os.sched_getaffinity(0)) // 3))] * 3


@pytest.mark.parametrize("flags", [[], ["--kv-swap", 0]])
def test_beside_a_pool_that_takes_all_memory_snapshots_get_only_room_for_one_chat(tiny_model, tmp_path, flags):
    command = [LLAMA_SERVER, "-m", tiny_model("gemma3"), "--kv-paged", "-c", 1 << 17, "-np", 8, *flags]
    log, report = start(tmp_path, fake_host(tmp_path, 8), *command)
    assert 0 < metric(report, "snapshot_budget_bytes") < 4 * 3 * 64 * TOKEN_BYTES, log


def test_a_plain_servers_default_context_fits_its_cgroup(tiny_model, tmp_path):
    command = [LLAMA_SERVER, "-m", tiny_model(), "--kv-paged", "--override-kv", f"llama.context_length=int:{1 << 20}"]
    _, report = start(tmp_path, fake_host(tmp_path, 128), *command)
    assert 32 * MIB < metric(report, "blocks") * 16 * TOKEN_BYTES < 0.9 * 128 * MIB
