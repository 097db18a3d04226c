"""Runs the examples of today's docs and of each release's on a tiny model.

test_package.py, test_wheel.py and tests/forks run the examples that build something.
"""

import json
import re
import shlex
import sys
from pathlib import Path

import numpy as np
import pytest

import ggml_paged
from doc_examples import RELEASED, benchmarks, blocks, commands, pages_in
from ggml_paged import Engine
from ggml_paged._models.resolve import DEFAULT_MODEL
from ggml_paged._patcher.tree import to_patch
from ggml_paged._paths import native_path
from ggml_paged._server import Client, free_ports, running
from ggml_paged.cli import _parser, serve
from oracle import Batch, assert_close
from scripted_model import ANSWER
from serving import complete
from support import ROOT, copy_stock_tree, run
from tiny_models import write_tiny_lora, write_tiny_model

DOCS = pages_in(ROOT)
PAGES = DOCS | {RELEASED / "examples.md": (RELEASED / "examples.md").read_text(encoding="utf-8")}
# tests/data runs the example for Ray.
SNIPPETS = {name: code for name, code in blocks(PAGES, "python").items() if not code.startswith("import ray")}
# The commands that start a server go into SERVERS instead, and tests/forks patches llama-cpp-python.
# tests/bench runs a bare `bench`, in less time.
SCRIPTS = [
    text for text in commands(PAGES) if re.match("printf|ggml-paged (?!serve|bench$|patch llama_cpp_python)", text)
]
# --replicas is left to tests/cli/test_serve.py. --host is left out, because tests listen only on loopback.
SERVERS = [text for text in commands(PAGES) if re.match("(ggml-paged serve|llama-server)(?!.*--(replicas|host))", text)]


def with_model(text, model):
    names = (DEFAULT_MODEL, "Qwen/Qwen3-0.6B", "sentence-transformers/all-MiniLM-L6-v2", "model.gguf")
    return re.sub("|".join(map(re.escape, names)), str(model), text)


def stock_answers(model):
    """Returns stock's greedy answers to the two prompts that the README and docs/commands.md use."""
    with Engine(model, 256, paged=False, flash_attention=False) as stock:
        return stock.generate(["The capital of France is", "Once upon a time"], 32)


def check_greedy_texts(printed, _, model):
    assert printed == "".join(f"{answer.text}\n" for answer in stock_answers(model))


def check_stored_prefix(printed, *_):
    assert printed == "0\n352\n"  # The prompt has 355 tokens, which fill 22 blocks.


def check_samples(printed, *_):
    description, *samples, preemptions = printed.splitlines()
    assert description.startswith("128 blocks of 16 tokens; paged attention in 3 of 3 layers")
    indexes, texts = zip(*(re.fullmatch(r"(\d) (?:length|stop) (.+)", line).groups() for line in samples), strict=True)
    assert (indexes, len(set(texts)), preemptions) == (("0", "0", "1", "1"), 4, "0")


def check_stream_grammar_and_beam(printed, _, model):
    *streamed, answers, beam = printed.splitlines()
    assert 1 <= len(streamed) <= 24
    assert all(-20 < float(line.rpartition(" ")[2]) < 0 for line in streamed)
    assert re.fullmatch(r"\[Completion\(index=0, text=' \d+', [^)]*\)\]", answers)
    with Engine(model, 256, paged=False, flash_attention=False) as stock:
        best = stock.beam_search("The capital of France", 3, 8)[0]
    assert beam.startswith(f"Beam(text={best.text!r}, tokens={best.tokens}, ")


def check_attention(printed, variables, _):
    assert printed == f"(6, 8, 64) {ggml_paged.kernels()}\n"
    batch = Batch(*(variables[name] for name in "qkv"), np.array([[5, 0, 3], [7, 1, -1]]), [40, 20], [1, 5])
    assert_close(variables["result"], batch.expected())


def check_copy_on_write(printed, *_):
    assert printed == "[36 37] BlockCopy(from_block=1, to_block=2, tokens=4) [0, 1] [0, 2]\n"


def check_scheduler(printed, *_):
    assert printed == "Result(request=0, tokens=[7, 7, 7], finish_reason='length', cached_tokens=0)\n"


def check_evaluation(printed, variables, model):
    items = variables["items"]
    with Engine(model, 256) as engine:
        scores = engine.score([(f"The capital of {i['country']} is", f" {c}") for i in items for c in i["choices"]])
    logged = [
        float(choice[0]) for sample in variables["report"]["samples"]["capitals"] for choice in sample["filtered_resps"]
    ]
    assert logged == pytest.approx([score.logprob for score in scores], abs=0.05)
    assert float(printed) == np.mean([logged[0] > logged[1], logged[2] > logged[3]])


def check_scores(printed, *_):
    (first, second), greedy = ([float(line.split()[0]) for line in printed.splitlines()], printed.count("False"))
    assert (first < 0, second < 0, first != second, greedy) == (True, True, True, 2)


def check_labelled_frame(printed, *_):
    assert re.fullmatch(r" +title +body +is_positive\n(\d .* (True|False)\n){2}", printed)
    (code,) = (code for code in SNIPPETS.values() if "pydantic.BaseModel" in code)
    assert len(list(filter(None, code.splitlines()))) <= 6


def check_embeddings(_, variables, __):
    cosines = variables["vectors"] @ variables["vectors"][0]
    assert (cosines[0], len(cosines), max(cosines[1:]) < 0.999) == (pytest.approx(1), 3, True)


def check_tool_loop(printed, variables, _):
    assert (printed, variables["chat"][-1]["content"]) == (f"{ANSWER}\n", "5")


# Each key is a phrase that only its snippet has. The check takes the snippet's output, its variables and the model.
SNIPPET_CHECKS = {
    "print(completion.text)": check_greedy_texts,
    "store=folder": check_stored_prefix,
    "n=2, seed=1": check_samples,
    "engine.astream(": check_stream_grammar_and_beam,
    "ggml_paged.attention(": check_attention,
    "cache.fork(": check_copy_on_write,
    "ggml_paged.Scheduler(": check_scheduler,
    "lm_eval.simple_evaluate(": check_evaluation,
    "engine.score(": check_scores,
    "pydantic.BaseModel": check_labelled_frame,
    "engine.embed(": check_embeddings,
    "reply.tool_calls": check_tool_loop,
}


def check_answers_file(_, folder, model):
    written = [json.loads(line) for line in (folder / "answers.jsonl").read_text().splitlines()]
    fields = ("index", "text", "tokens", "finish_reason", "cached_tokens")
    assert written == [{name: getattr(answer, name) for name in fields} for answer in stock_answers(model)]


def check_labels(_, folder, __):
    written = [json.loads(line) for line in (folder / "labels.jsonl").read_text().splitlines()]
    assert [(line["id"], json.loads(line["text"]) in ("good", "bad")) for line in written] == [("1", True), ("2", True)]


def check_labelled_table(_, folder, __):
    rows = '"title","body","answer"\n"Quick","And cheap.","(good|bad)"\n"Broke","In a day.","(good|bad)"\n'
    assert re.fullmatch(rows, (folder / "labelled.csv").read_text())


def check_batch_output(_, folder, model):
    line = json.loads((folder / "batch-output.jsonl").read_text())
    with Engine(model, 256) as engine:
        reply = engine.chat([{"role": "user", "content": "Name a tree."}], 8)
    assert (line["custom_id"], line["response"]["body"]["choices"][0]["message"]["content"]) == ("a", reply.text)


def check_verdict(printed, *_):
    assert "paged attention in 3 of 3 layers" in printed
    assert "PASSED" in printed.splitlines()


def check_exact_verdict(printed, *_):
    check_verdict(printed)
    assert "; exact, with" in " ".join(printed.split())


def check_patched_tree(printed, folder, _):
    assert re.search(r"^Patched: changed [1-9]\d* of llama.cpp's files", printed, re.MULTILINE)
    assert to_patch(folder / "fork", ROOT) == {}


def check_matmul_table(printed, *_):
    assert re.search(r"q4_K\W+square\W+256\W", printed)
    assert "geometric mean" in printed


# Each key is a phrase that only its command has. The check takes the script's output, its folder and the model.
COMMAND_CHECKS = {
    "bench matmul": check_matmul_table,
    "-o answers.jsonl": check_answers_file,
    "-o labels.jsonl": check_labels,
    "-o labelled.csv": check_labelled_table,
    "-o batch-output.jsonl": check_batch_output,
    "verify -m": check_verdict,
    "verify --exact": check_exact_verdict,
    "patch path/to": check_patched_tree,
}


def check_for(example, checks):
    found = [check for phrase, check in checks.items() if phrase in example]
    assert len(found) == 1, f"{len(found)} checks in test_examples.py match this example, but it needs one:\n{example}"
    return found[0]


@pytest.mark.parametrize("name", SNIPPETS)
def test_each_snippet_gives_the_right_output(name, tiny_model, scripted_model, capsys):
    check, variables = check_for(SNIPPETS[name], SNIPPET_CHECKS), {}
    model = scripted_model if check is check_tool_loop else tiny_model()
    exec(with_model(SNIPPETS[name], model), variables)
    check(capsys.readouterr().out, variables, model)


@pytest.mark.parametrize("script", SCRIPTS, ids=lambda script: script.splitlines()[-1])
def test_each_script_gives_the_right_output(script, tmp_path):
    model = write_tiny_model(
        tmp_path / "tiny.gguf", "llama", chat_template="{% for m in messages %}{{ m.content }}{% endfor %}"
    )
    check = check_for(script, COMMAND_CHECKS)
    script = re.sub(r"path/to/\S*llama.cpp", "fork", with_model(script, model))
    if "fork" in script:
        copy_stock_tree(tmp_path / "fork")
    script = re.sub("^ggml-paged", f"{sys.executable} -m ggml_paged", script, flags=re.MULTILINE)
    check(run("sh", "-e", stdin=script, cwd=tmp_path).stdout, tmp_path, model)


def test_each_check_still_has_an_example():
    for checks, examples in ((SNIPPET_CHECKS, SNIPPETS.values()), (COMMAND_CHECKS, SCRIPTS)):
        assert [phrase for phrase in checks if not any(phrase in example for example in examples)] == []
    assert {line.split()[0] for line in SERVERS} == {"ggml-paged", "llama-server"}


@pytest.mark.parametrize("line", SERVERS)
def test_the_servers_answer(line, tiny_model, tmp_path):
    line = re.sub(r"\b[ab]\.gguf", lambda name: str(write_tiny_lora(tmp_path / name[0], 0)), line)
    program, *words = shlex.split(with_model(line, tiny_model()))
    folder = native_path("bin") if program == "llama-server" else Path(sys.executable).parent
    client = Client(*free_ports(1))
    with running([str(folder / program), *words, "--metrics", "--port", str(client.port)]) as process:
        assert client.wait_for(process)
        assert complete(client, [1, 2, 3])["tokens_predicted"] == 12
        assert client.metrics()["op_runs_total"] > 0


def test_each_benchmark_command_and_each_other_server_is_understood():
    named = benchmarks(PAGES) + [text for text in commands(PAGES) if text.startswith("ggml-paged serve")]
    assert len(named) > 8
    for _, command, *words in map(shlex.split, named):
        assert _parser().parse_args([command, *(serve.split(words)[0] if command == "serve" else words)]).run


def test_each_link_leads_somewhere():
    def anchors(page):
        titles = re.findall("^#+ (.*)", PAGES.get(page, ""), re.MULTILINE)
        return {"", *(re.sub(r"[^\w -]", "", title.lower()).replace(" ", "-") for title in titles)}

    link = re.compile(r"\]\((?!https:)([^)#]*)#?([^)]*)\)")
    links = [(page, *found) for page, text in PAGES.items() for found in link.findall(text)]
    assert len(links) > len(PAGES)
    for page, name, anchor in links:
        target = (page.parent / name).resolve() if name else page
        assert target.exists(), f"{page.name}: {name}"
        assert anchor in anchors(target), f"{page.name}: {name}#{anchor}"
