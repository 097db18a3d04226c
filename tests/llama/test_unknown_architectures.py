"""A fork's own model runs the op only for batches whose mask agrees with the op's plan."""

import json
import re

import pytest

from ggml_paged._server import ServerError, local_server
from serving import complete, prompts
from support import BUILD, ROOT, run
from tiny_models import write_tiny_model

FORKS_MODEL = str(BUILD / "bin" / "libforks-model.so")


def test_the_known_architectures_are_those_that_are_compared_with_stock(architectures):
    header = (ROOT / "cpp" / "llama" / "graph" / "known_architectures.h").read_text()
    listed = "".join(re.findall(r'^ +"(.*?)";?$', header, re.MULTILINE)).split()
    assert set(listed) == {model.stem.rpartition("-")[0] for model in architectures.glob("*.gguf")}


@pytest.mark.parametrize(
    "name", ["llama-dense", "gemma3-dense", "llama4-moe", "mpt-dense", "qwen2vl-dense", "deepseek2-moe", "qwen35-dense"]
)
def test_one_with_the_usual_mask_keeps_the_op(architectures, name):
    environment = {"TINY_MODEL": str(architectures / f"{name}.gguf"), "LD_PRELOAD": FORKS_MODEL}
    printed = run(BUILD / "bin" / "ggml-paged-compare-model", env=environment).stdout
    result = json.loads(printed.replace(": inf", ": Infinity"))
    assert "checked against this architecture's mask" in result["description"]
    assert "own way" not in result["description"]
    assert result["op_runs"] > 0
    assert result["paged"] <= max(2 * result["stock"], 1e-4)


def logprobs_of(model, *flags):
    with local_server("-m", model, "-c", 256, "-np", 1, *flags) as server:
        answer = complete(server, prompts(8)[0], 30, n_probs=1)
        return [position["logprob"] for position in answer["completion_probabilities"]], server.metrics(), server.log()


@pytest.mark.parametrize("blind_from", [1, 20])
@pytest.mark.parametrize("drafts", [False, True])
def test_one_that_fills_the_mask_in_its_own_way_gets_stocks_answer(tmp_path, monkeypatch, blind_from, drafts):
    model = write_tiny_model(tmp_path / "model.gguf", "qwen35" if drafts else "llama", mtp=drafts)
    flags = ["--spec-type", "draft-mtp", "--spec-draft-p-min", 0] if drafts else []
    usual, _, _ = logprobs_of(model, "-kvu", "-fa", "on")
    monkeypatch.setenv("LD_PRELOAD", FORKS_MODEL)
    monkeypatch.setenv("BLIND_FROM", str(blind_from))
    right, _, _ = logprobs_of(model, "-kvu", "-fa", "on")
    ours, metrics, log = logprobs_of(model, "--kv-paged", *flags)
    assert ours == pytest.approx(right, abs=0.02)
    assert usual != pytest.approx(right, abs=0.1)
    assert (metrics["op_runs_total"] > 0) == (blind_from == 20)
    assert "(the model fills the mask in its own way)" in log


def test_exact_mode_refuses_such_a_batch(tiny_model, monkeypatch):
    monkeypatch.setenv("LD_PRELOAD", FORKS_MODEL)
    monkeypatch.setenv("BLIND_FROM", "20")
    with local_server("-m", tiny_model(), "--kv-exact", "-c", 256) as server:
        with pytest.raises(ServerError, match="500"):
            complete(server, prompts(30)[0])
        assert len(complete(server, prompts(4)[0])["tokens"]) == 12
        assert "exact mode is refused: the model fills the mask in its own way" in server.log()
