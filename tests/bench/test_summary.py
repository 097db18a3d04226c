"""`ggml-paged bench` with no kind."""

import json
import shutil

import pytest

from ggml_paged._bench.summary import ROUNDS, sized
from ggml_paged._models.inventory import last_model, remember_last_model
from ggml_paged.cli import main
from support import cli


def test_the_model_that_generate_ran_last_is_timed_in_a_table_without_paths(tiny_model, tmp_path):
    model = shutil.copy(tiny_model(), tmp_path / "my `own` model.gguf")
    (tmp_path / "prompts.txt").write_text("a\n")
    cli("generate", "-m", model, "--prompts", tmp_path / "prompts.txt", "-n", 1)
    shown = cli("bench", "--seconds", 3, "-t", 1).stdout
    assert [line.count("|") for line in shown.splitlines()[:6]] == [7] * 5 + [0]
    assert ("`my own model.gguf`" in shown, "paged attention in 3 of 3 layers" in shown) == (True, True)
    assert str(tmp_path) not in shown


@pytest.mark.parametrize(("name", "found"), [("mamba", "no KV cache"), ("qwen35", "paged attention in")])
def test_a_recurrent_or_hybrid_model_is_timed_too(architectures, name, found):
    result = json.loads(cli("bench", "-m", architectures / f"{name}-dense.gguf", "--seconds", 1, "--json").stdout)
    assert found in result["description"]
    assert [(row["sequences"], row["phase"]) for row in result["rows"]] == [
        (4, "prefill"),
        (1, "decode"),
        (4, "decode"),
    ]
    assert all(row["ratio"] > 0 for row in result["rows"])


def test_a_model_that_has_been_deleted_is_forgotten(tmp_path):
    remember_last_model(tmp_path / "gone.gguf")
    assert last_model() is None


@pytest.mark.parametrize(("prefill", "decode", "load"), [(600, 60, 0.3), (40, 10, 1), (15, 4, 4)])
def test_the_runs_are_sized_to_fit_the_time(prefill, decode, load):
    row, rounds = sized({"speed_pp": prefill, "speed_tg": decode}, load, 120)
    seconds = (5 + 3 * (rounds - 1)) * (load + 5 * row.prompt / prefill + 3 * row.new / decode)
    assert 90 < seconds <= 120


def test_a_model_too_slow_for_the_time_gets_one_round():
    assert sized({"speed_pp": 1, "speed_tg": 0.5}, 60, 120)[1] == 1 < ROUNDS


def test_an_option_before_a_kind_is_refused_and_not_lost(capsys):
    assert main(["bench", "-m", "model.gguf", "decode"]) == 2
    assert "go after it" in capsys.readouterr().err
