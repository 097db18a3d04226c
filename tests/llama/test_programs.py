"""Tests llama.cpp's own programs with and without --kv-paged."""

import re
from pydoc_data.topics import topics

import pytest

from ggml_paged import __version__
from support import llama, with_a_wrong_block

REAL_TEXT = "\n".join(topics.values())[:60_000]  # Python's language reference
STOCK_F32 = ["-fa", "off", "-ctk", "f32", "-ctv", "f32"]


def report_lines(done):
    return re.findall(rf"ggml-paged: (.*); version {__version__}", done.stderr)


@pytest.mark.parametrize(
    ("flags", "env", "paged"),
    [
        ([], {}, False),
        ([], {"LLAMA_KV_PAGED": "0"}, False),
        (["--no-kv-paged"], {"LLAMA_KV_PAGED": "1"}, False),
        (["--kv-paged"], {}, True),
        ([], {"LLAMA_KV_PAGED": "1"}, True),
        (["--kv-paged", "-no-kvu", "-fa", "off"], {}, True),
    ],
    ids=str,
)
def test_the_flag_or_the_variable_turns_paging_on_and_one_line_says_so(tiny_model, flags, env, paged):
    # Four sequences on one prompt of 300 tokens fit 512 cells only if the program knows that the cache is unified.
    sizes = ["-c", 512, "-npp", 300, "-ntg", 4, "-npl", 4, "-pps", "--output-format", "jsonl"]
    done = llama("llama-batched-bench", "-m", tiny_model(), *sizes, *flags, env=env | {"GGML_PAGED_KERNEL": "portable"})
    expected = "32 blocks of 16 tokens; paged attention in 3 of 3 layers, portable kernel"
    assert [re.sub(r"; \S+ matmul for f16$", "", line) for line in report_lines(done)] == [expected] * paged
    assert ("speed_tg" in done.stdout) == paged


@pytest.mark.parametrize("flags", [[], ["--kv-paged"], ["--kv-exact"]], ids=str)
def test_llama_bench_takes_the_flag_and_says_so(tiny_model, flags):
    done = llama("llama-bench", *flags, "-m", tiny_model(), "-p", 40, "-n", 4, "-d", "0,20", "-r", 2, "-v")
    paged = [line for line in report_lines(done) if "paged attention in 3 of 3" in line]
    assert (len(paged), "is on in every test" in done.stderr) == (4 * len(flags), bool(flags))
    assert [line for line in paged if ("; exact" in line) != ("--kv-exact" in flags)] == []
    assert "tg4 @ d20" in done.stdout


def test_llama_cli_gives_stocks_answer_under_the_flag(tiny_model):
    asked = [
        "-m",
        tiny_model(),
        "-p",
        "Hello",
        "-n",
        12,
        "--temp",
        0,
        "--single-turn",
        "--grammar",
        "root ::= [a-z]{20}",
    ]
    stock, paged = (llama("llama-cli", *asked, "-lv", 2, *flags) for flags in ([], ["--kv-paged"]))
    assert (report_lines(stock), "paged attention in 3 of 3 layers" in report_lines(paged)[0]) == ([], True)
    assert re.search(r"Hello\s+[a-z]{12}", stock.stdout)[0] == re.search(r"Hello\s+[a-z]{12}", paged.stdout)[0]


def mean_kl_divergence(model, folder, chunks, runs):
    """Returns the mean KL divergence from stock with f32 KV, for each (flags, environment) of `runs`."""
    (folder / "text").write_text(REAL_TEXT)
    common = ["-m", model, "-c", 512, "--chunks", chunks, "--kl-divergence-base", folder / "logits"]
    llama("llama-perplexity", *common, "-f", folder / "text", *STOCK_F32)
    results = []
    for flags, env in runs:
        done = llama("llama-perplexity", *common, "--kl-divergence", *flags, env=env)
        all_on_the_op = [bool(re.search(r"paged attention in (\d+) of \1 layers", line)) for line in report_lines(done)]
        assert all_on_the_op == [True] * ("--kv-paged" in flags)
        results.append(float(re.search(r"Mean\s+KLD:\s+(\S+)", done.stdout + done.stderr)[1]))
    (folder / "logits").unlink()
    return results


def test_a_wrong_block_reaches_llama_cpps_programs_only_under_the_flag(tiny_model, tmp_path):
    together = ["-kvu", "-ub", 2048]  # The injected fault needs two sequences in one micro-batch.
    flagged = ["--kv-paged", *together]
    runs = [(flagged, {}), (flagged, with_a_wrong_block()), (together, with_a_wrong_block())]
    paged, broken, stock = mean_kl_divergence(tiny_model(), tmp_path, 4, runs)
    assert max(paged, stock) < 1e-4 < broken / 10


@pytest.mark.real_model
@pytest.mark.parametrize("chunks", [3, pytest.param(17, marks=pytest.mark.slow)])
def test_smollm_diverges_from_f32_kv_by_at_most_1e_5(smollm, tmp_path, chunks):
    # Each chunk scores 255 tokens, so 17 of them score 4,335.
    (paged,) = mean_kl_divergence(smollm, tmp_path, chunks, [(["--kv-paged"], {})])
    assert paged <= 1e-5
