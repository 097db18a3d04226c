"""`ggml-paged bench`: what it reports and how the figures relate. No test looks at a speed."""

import dataclasses
import importlib.util
import json
import math
import os
import signal
from xml.etree import ElementTree

import pytest

from ggml_paged._bench import arrivals, interleaved
from ggml_paged._bench import attention as bench_attention
from ggml_paged._bench import decode as bench_decode
from ggml_paged._bench import matmul as bench_matmul
from ggml_paged._bench import serve as bench_serve
from ggml_paged._bench.load import Answer, Request, summary
from ggml_paged._bench.random_models import RandomModel, WeightTypes
from ggml_paged._paths import native_path
from ggml_paged.cli import main
from support import TAKES_ALL_MATMULS, cli, python, with_the_whole_log
from tiny_models import write_tiny_model


def words_in(chart):
    return {element.text for element in ElementTree.parse(chart).iter()}


@pytest.fixture
def attention(monkeypatch, capsys):
    """Gives a function that runs the command and returns its output. The rows keep their heads, with few tokens."""
    for name, row in bench_attention.ATTENTION_ROWS.items():
        few = bench_attention.AttentionRow(
            min(row.sequences, 3), 1024, min(row.queries, 40), row.heads, row.kv_heads, row.dim
        )
        monkeypatch.setitem(bench_attention.ATTENTION_ROWS, name, few)

    def run(*options):
        assert main(["bench", "attention", "--rounds", "1", *map(str, options)]) == 0
        return capsys.readouterr().out

    return run


def test_attention_compares_each_row_and_type_with_stock_and_the_roofline(attention, tmp_path):
    rows = json.loads(attention("--rows", "small", "prefill", "--json", "--plot", tmp_path / "chart.svg"))
    types = ["f16", "q8_0", "q4_0"]
    assert [(row["row"], row["kv_type"]) for row in rows] == [(n, t) for n in ("small", "prefill") for t in types]
    for row in rows:
        assert ("unfused_ms" in row) == (row["kv_type"] == "f16")
        assert (
            row["stock_ms"] == row[f"{row['best_stock']}_ms"] == min(row["flash_ms"], row.get("unfused_ms", math.inf))
        )
        assert row["ratio"] == pytest.approx(row["stock_ms"] / row["paged_ms"])
        shares = (row["gb_per_second"] / row["read_gb_per_second"], row["gflops"] / row["peak_gflops"])
        assert row["share"] == pytest.approx(max(shares))
        assert ("torch_ms" in row) == (row["kv_type"] == "f16" and importlib.util.find_spec("torch") is not None)
        assert 0 < row["error"] <= max(row["stock_error"], 1e-5)
    assert {"small", "prefill", "q4_0 KV", "% of the roofline"} <= words_in(tmp_path / "chart.svg")


def test_attention_prints_a_table_and_its_geometric_mean(attention):
    shown = attention("--rows", "no-group", "--kv-type", "q5_0")
    for part in ("no-group", "q5_0", "Roofline", "Geometric mean", "GB/s"):
        assert part in shown


def test_scaling_compares_each_length_with_the_first(attention):
    first, idle, _, longest = json.loads(attention("--scaling", "--json"))
    assert idle["ratio"] == pytest.approx(idle["paged_ms"] / first["paged_ms"])
    assert longest["ratio"] == pytest.approx(longest["paged_ms"] / 30000 / (first["paged_ms"] / 3008))


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--plot", "chart.doc"], "must end in one of .svg"),
        (["--plot", "no/such/chart.svg"], "a folder that exists"),
        (["--scaling", "--plot", "chart.svg"], "not allowed with"),
        (["--rows", "small", "--kv-type", "q9"], "q9"),
    ],
)
def test_bad_options_are_refused_with_their_cause(options, cause):
    done = cli("bench", "attention", *options, check=False)
    assert (done.returncode != 0, done.stdout) == (True, "")
    assert cause in done.stderr
    assert "Traceback" not in done.stderr


def test_matmul_compares_each_cell_with_ggml_and_the_roofline(monkeypatch, capsys):
    monkeypatch.setitem(bench_matmul.MATMUL_ROWS, "square", bench_matmul.MatmulRow(64, 256))
    monkeypatch.setitem(bench_matmul.MATMUL_ROWS, "experts", bench_matmul.MatmulRow(32, 256, 4, 2))
    options = ["bench", "matmul", "--rounds", "1", "--tokens", "1", "64", "--types", "q4_K", "--rows", "square"]
    assert main([*options, "experts", "--json"]) == 0
    cells = json.loads(capsys.readouterr().out)
    assert [(cell["row"], cell["tokens"]) for cell in cells] == [(r, n) for r in ("square", "experts") for n in (1, 64)]
    for cell in cells:
        assert cell["ratio"] == pytest.approx(cell["paged_gops"] / cell["stock_gops"])
        assert cell["difference"] < 1e-4
        assert "share" not in cell or cell["share"] >= 0.999 * cell["paged_gops"] / cell["peak_gops"]
    assert cells[1]["kernel"] != "ggml" or not TAKES_ALL_MATMULS
    assert main(options) == 0
    assert "geometric mean" in capsys.readouterr().out


def test_the_progress_of_finalists_ends_at_the_whole():
    shown = []
    assert "".join(interleaved("abcd", 2, lambda: {"a", "c"}, shown.append)) == "abcdca"
    assert shown == [0.25, 0.5, 0.75, 1, 1.5, 2]


def test_decode_times_rivals_and_goes_on_with_the_finalists(tiny_model, monkeypatch, capsys):
    monkeypatch.setitem(bench_decode.LARGE_DECODE_ROWS, "1.7b-short", bench_decode.DecodeRow(8, 4, (1, 2)))
    monkeypatch.setenv("LD_PRELOAD", with_the_whole_log({})["LD_PRELOAD"])
    rivals = [f"{native_path('bin') / 'llama-batched-bench'} -ub {size}" for size in (1, 2, 16)]
    options = ["-m", str(tiny_model()), "--rows", "1.7b-short", "--rounds", "2", "--finalists", "--json"]
    assert main(["bench", "decode", *options, *(f"--rival={rival}" for rival in rivals)]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert len(rows) == 4
    for row in rows:
        finalists = {side for side, speeds in row["rounds"].items() if len(speeds) == 2}
        assert {"paged", row["best_mode"], row["rival"]["command"]} <= finalists
        assert (len(row["rounds"]), len(finalists) <= 5) == (8, True)
        assert row["rival"]["speed"] == pytest.approx(
            max(sum(row["rounds"][rival]) / 2 for rival in finalists & {*rivals})
        )


def test_a_row_writes_its_random_model_and_a_rival_may_fail_on_the_largest_batch(monkeypatch, capsys, tmp_path):
    shape = RandomModel("qwen35moe", 4, 256, 256, 2, 1, 128, delta_heads=(1, 2), experts=(4, 2), vocabulary=256)
    row = bench_decode.DecodeRow(8, 4, (1,), models=((shape, WeightTypes("Q4_K", "Q5_K", "Q8_0")),), batches=(2, 3))
    monkeypatch.setitem(bench_decode.LARGE_DECODE_ROWS, "a3b-q4", row)
    monkeypatch.setenv("LD_PRELOAD", with_the_whole_log({})["LD_PRELOAD"])
    (rival := tmp_path / "rival").write_text(
        "#!/bin/sh\necho '| 4 | 16 | 2 | 40 | 1 | 50 | 1 | 70 | 2 | 60 |'\nexit 1\n"
    )
    rival.chmod(0o755)
    assert main(["bench", "decode", "--rows", "a3b-q4", "--rounds", "1", "-t", "1", "--json", f"--rival={rival}"]) == 0
    rows = json.loads(capsys.readouterr().out)
    assert [(row["sequences"], row["phase"], row.get("rival", {}).get("speed")) for row in rows] == [
        (1, "prefill", 50),
        (1, "decode", 70),
        (2, "decode", 70),
        (3, "decode", None),
    ]
    assert "matmul for q4_K, q5_K, q6_K, q8_0; fused delta net" in rows[0]["description"] or not TAKES_ALL_MATMULS


def test_the_row_of_a_real_model_asks_for_its_file():
    done = cli("bench", "decode", "--rows", "granite-moe", check=False)
    assert (done.returncode, "name a GGUF file with -m" in done.stderr) == (2, True)


def test_a_rival_that_cannot_be_run_is_refused_before_any_timing():
    done = cli("bench", "decode", "--rival", "no/such/program -rtr", check=False)
    assert (done.returncode, "does not begin with a program" in done.stderr) == (2, True)


def test_decode_compares_with_the_best_stock_mode(tiny_model, tmp_path):
    options = ["-m", tiny_model(), "--rows", "short", "--rounds", 1, "--json", "--plot", tmp_path / "chart.svg"]
    rows = json.loads(cli("bench", "decode", *options, env=with_the_whole_log({})).stdout)
    assert [(row["sequences"], row["phase"]) for row in rows] == [
        (sequences, phase) for sequences in (1, 2, 16) for phase in ("prefill", "decode")
    ]
    for row in rows:
        stock = [speeds[0] for mode, speeds in row["rounds"].items() if mode != "paged"]
        assert (len(stock), row["stock"]) == (4, max(stock))
    assert {"short, 16", "prefill", "decode"} <= words_in(tmp_path / "chart.svg")


def test_decode_compares_exact_mode_with_the_paged_path_and_stock(tiny_model):
    options = ["bench", "decode", "-m", tiny_model(), "--rows", "short", "--rounds", 1, "--exact"]
    rows = json.loads(cli(*options, "--json", env=with_the_whole_log({})).stdout)
    assert len(rows) == 6
    for row in rows:
        assert "; exact, with" in row["description"]
        assert row["exact"]["to_paged"]["ratio"] == pytest.approx(row["exact"]["speed"] / row["paged"])
        assert row["exact"]["to_stock"]["ratio"] == pytest.approx(row["exact"]["speed"] / row["stock"])
    shown = cli(*options, "--no-stock", env=with_the_whole_log({})).stdout
    assert ("Exact, of paged" in shown, "tock" in shown) == (True, False)


def test_schedule_gives_the_share_of_a_step(tiny_model, monkeypatch, capsys):
    """Counts replace the engine's clocks: a prompt's 257 tokens take a second, and so does each new token."""

    def seconds(engine):
        stats = engine.stats()
        return stats.prompt_tokens / 257 * stats.total_blocks / 256, stats.generated_tokens

    monkeypatch.setattr("ggml_paged._bench.schedule._seconds", seconds)
    assert main(["bench", "schedule", "-m", str(tiny_model()), "--rows", "32", "--rounds", "1", "--json"]) == 0
    (row,) = json.loads(capsys.readouterr().out)
    assert (row["sequences"], row["microseconds"], row["ratio"]) == pytest.approx((32, 1e6, 10))
    assert row["share"] == pytest.approx((1 + 10) / 2 / 32)


def test_scale_compares_each_size_with_the_first(monkeypatch, capsys):
    monkeypatch.setattr("ggml_paged._bench.scale.SCALE_ROWS", {"base": (400, 256, 16), "both": (4000, 2560, 16)})
    assert main(["bench", "scale", "--rounds", "1", "--json"]) == 0
    base, both = json.loads(capsys.readouterr().out)
    assert (base["completed"], both["completed"], base["preemptions"] > 0) == (400, 4000, True)
    assert both["ratio"] == pytest.approx(both["seconds"] / base["seconds"])
    assert both["memory_ratio"] == pytest.approx(both["bytes"] / base["bytes"])


def test_serve_compares_with_the_fastest_stock_setting_that_completes(tiny_model, monkeypatch, capsys, tmp_path):
    def requests(prompts):
        return prompts.requests(4, (100, 100), (100, 100))

    unified = bench_serve.UNIFIED[0]
    row = bench_serve.ServeRow(requests, 256, 4, [(4, unified), (1, unified)], clients=4)
    monkeypatch.setitem(bench_serve.SERVE_ROWS, "pressure", row)
    monkeypatch.setattr("ggml_paged.cli.bench.SWEEP_ROWS", {"sweep-4": row})
    model = write_tiny_model(tmp_path / "model.gguf", "llama", ascii_only=True)
    options = ["-m", model, "--rows", "pressure", "--json", "--plot", tmp_path / "chart.svg"]
    assert main(["bench", "serve", *map(str, options)]) == 0
    paged, crowded, alone = json.loads(capsys.readouterr().out)[:3]
    assert (paged["completed"], alone["completed"]) == (4, 4)
    assert crowded["completed"] < 4
    assert (paged["best_stock"], paged["ratio"]) == (alone["side"], pytest.approx(alone["seconds"] / paged["seconds"]))
    assert paged["tokens_per_second"] == pytest.approx(400 / paged["seconds"])
    assert 0 < paged["token_ms_50"] <= paged["token_ms_99"]
    assert {"paged", "stock -np 1 -kvu -fa on"} <= words_in(tmp_path / "chart.svg")


def test_the_adapters_row_compares_with_stock_and_with_no_adapter(monkeypatch, capsys, tmp_path):
    row = bench_serve.LARGE_SERVE_ROWS["adapters"]
    small = dataclasses.replace(row, requests=lambda p: p.requests(4, (9, 9), (9, 9)), stock=row.stock[:1], adapters=2)
    monkeypatch.setitem(bench_serve.LARGE_SERVE_ROWS, "adapters", small)
    model = write_tiny_model(tmp_path / "model.gguf", "llama", ascii_only=True)
    assert main(["bench", "serve", "-m", str(model), "--rows", "adapters", "-t", "1", "--json"]) == 0
    paged, plain, stock = json.loads(capsys.readouterr().out)
    assert [side["completed"] for side in (paged, plain, stock)] == [4, 4, 4]
    assert (paged["best_stock"], plain["side"]) == (stock["side"], "paged, no adapter")
    assert paged["to_no_adapter"]["ratio"] == pytest.approx(plain["seconds"] / paged["seconds"])


def test_the_arrivals_row_tries_each_side_at_four_rates(monkeypatch, capsys, tmp_path):
    monkeypatch.setattr(arrivals, "REQUESTS", 3)
    model = write_tiny_model(tmp_path / "model.gguf", "llama", ascii_only=True)
    options = ["-m", model, "--rows", "arrivals", "-t", 1, "--json", "--plot", tmp_path / "chart.svg"]
    assert main(["bench", "serve", *map(str, options)]) == 0
    results = json.loads(capsys.readouterr().out)[:4]
    for result in results:
        assert [trial["completed"] for trial in result["trials"]] == [3] * 4
        sustained = [trial["rate"] for trial in result["trials"] if trial["within_limits"] == 1]
        assert result["sustained_rate"] == max(sustained, default=0)
    assert {"paged", "stock -b 64", "requests a second"} <= words_in(tmp_path / "chart.svg")


@pytest.mark.parametrize(("capacity", "found"), [(0.1, 0), (0.3, 0.25), (0.65, 2**-0.75), (3, 2**1.5), (99, 8)])
def test_the_search_finds_the_highest_sustained_rate_of_four(capacity, found):
    assert arrivals.search(1, lambda rate: rate <= capacity) == pytest.approx(found)


def test_one_late_token_puts_a_request_outside_its_limits():
    limits = arrivals.Limits.from_answer_alone(Answer(sent=0.0, times=[1.0, 1.1, 1.2]))
    spans = {(4.9, 7.3, 7.4): True, (5.1, 5.2, 5.3): False, (1.0, 1.1, 3.7): False}
    assert {times: limits.hold_for(Answer(0.0, list(times), is_complete=True)) for times in spans} == spans
    assert not limits.hold_for(Answer(0.0, [1.0]))


def test_a_request_counts_as_running_from_its_first_token_to_its_last():
    spans = [[1.0, 4.0], [2.0, 3.0], [4.0, 6.0], [5.0, 7.0]]
    answers = [Answer(sent=0.0, times=times, is_complete=True) for times in spans]
    figures = summary([Request([1], 2)] * 4, answers)
    assert (figures["peak_concurrency"], figures["seconds"], figures["first_token_s_50"]) == (2, 7.0, 3.0)


@pytest.mark.parametrize("ending", [signal.SIGTERM, signal.SIGHUP])
def test_a_benchmark_that_is_ended_takes_its_server_with_it(tiny_model, ending):
    code = f"""
import signal
from ggml_paged._server import local_server
signal.signal({int(ending)}, signal.SIG_DFL)
with local_server("-m", {str(tiny_model())!r}) as server:
    print(server.process.pid, flush=True)
    signal.raise_signal({int(ending)})
"""
    done = python(code, check=False)
    with pytest.raises(ProcessLookupError):
        os.kill(int(done.stdout), signal.SIGTERM)
    assert done.returncode == 128 + ending


def test_a_soak_answers_every_client_that_stays_and_leaves_no_block_in_use(tmp_path):
    model = write_tiny_model(tmp_path / "model.gguf", "llama", ascii_only=True)
    parts = json.loads(cli("bench", "serve", "-m", model, "--soak", 1000, "--json").stdout)
    assert [(part["completed"], part["hung_up"], part["blocks_used"]) for part in parts] == [(180, 20, 0)] * 5
    assert min(parts[-1]["preemptions_total"], parts[-1]["op_runs_total"]) > 0
    assert parts[-1]["resident_mib"] < 1.25 * parts[1]["resident_mib"]
