import json
from pathlib import Path

import pytest

from ggml_paged import Engine
from ggml_paged.cli import main
from ggml_paged.cli.terminal import printable
from support import cli
from tiny_models import VOCABULARY

PROMPTS = ["Once upon a time", "naïve 日本語\u2028🙂", "{braces}"]
TEXT = "\n".join(PROMPTS) + "\n"
JSON_LINES = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)


@pytest.fixture
def generate(tiny_model, tmp_path, capsys):
    """Runs the command on a file of that content. Returns its exit status, its records and its errors."""

    def run(content, *options, name="prompts.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["generate", "-m", str(tiny_model()), "--prompts", str(tmp_path / name), "-n", "5", *options])
        out, errors = capsys.readouterr()
        assert out.isascii()
        return status, [json.loads(line) for line in out.splitlines()], errors

    return run


@pytest.fixture(scope="module")
def expected(tiny_model):
    with Engine(tiny_model()) as engine:
        return [vars(completion) for completion in engine.generate(PROMPTS, 5)]


def test_generate_writes_a_line_for_each_prompt_in_order(generate, expected):
    status, records, _ = generate(TEXT)
    assert (status, records) == (0, expected)
    assert list(records[0]) == ["index", "text", "tokens", "finish_reason", "cached_tokens"]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt", TEXT.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", TEXT.encode("utf-16")),
        ("a.txt", TEXT.replace("\n", "\n \n").rstrip()),
        ("a.jsonl", JSON_LINES),
        ("no-suffix", JSON_LINES),
        ("a.jsonl", "\n".join(json.dumps({"prompt": list(prompt.encode())}) for prompt in PROMPTS)),
    ],
    ids=["bom-crlf", "utf-16", "blank-lines", "json-lines", "json-lines-unnamed", "token-ids"],
)
def test_a_file_saved_another_way_gives_the_same_result(generate, expected, name, content):
    assert generate(content, name=name)[1] == expected


def test_generate_reads_standard_input_and_writes_a_file(tiny_model, tmp_path, expected):
    cli("generate", "-m", tiny_model(), "--prompts", "-", "-n", 5, "-o", tmp_path / "out", stdin=TEXT)
    assert [json.loads(line) for line in (tmp_path / "out").read_text().splitlines()] == expected


def test_a_temperature_samples_and_a_seed_repeats_it(generate, expected):
    first, again = (generate(TEXT, "--temperature", "2", "--seed", "3")[1] for _ in range(2))
    assert first == again != expected


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("a.txt", "\n\n", "holds no prompts"),
        ("a.txt", b"fine\ncaf\xe9\n", "line 2: not valid utf-8"),
        ("a.txt", "fine\n\n" + "x" * 100, "line 3: prompt 1: a prompt of 100 tokens"),
        ("a.jsonl", '{"prompt": "fine"}\n{"prompt": ', "line 2: not JSON"),
        ("a.jsonl", '{"text": "x"}', 'line 1: expected {"prompt"'),
        ("a.jsonl", '{"prompt": ""}', "line 1: prompt 0: the prompt is empty"),
        ("a.jsonl", json.dumps({"prompt": [VOCABULARY]}), "outside the vocabulary"),
    ],
    ids=lambda value: "",
)
def test_a_bad_prompt_file_names_the_line_and_spares_the_old_output(generate, tmp_path, name, content, cause):
    (tmp_path / "out").write_text("earlier results")
    status, _, errors = generate(content, "--kv-tokens", "64", "-o", str(tmp_path / "out"), name=name)
    assert status == 2
    assert cause in errors
    assert (tmp_path / "out").read_text() == "earlier results"


def test_generate_does_not_write_over_its_prompts(generate, tmp_path):
    assert generate(TEXT, "-o", str(tmp_path / "prompts.txt"))[0] == 2
    assert (tmp_path / "prompts.txt").read_bytes() == TEXT.encode()


def test_a_missing_model_is_one_line_and_no_traceback():
    done = cli("verify", "-m", "absent.gguf", check=False)
    assert done.returncode == 2
    assert done.stderr.startswith("ggml-paged: cannot load the model absent.gguf: there is no such file")
    assert done.stderr.count("\n") == 1


def test_control_characters_are_spelt_out():
    assert printable("a\x1b[2J\x9b\r\n\tb") == "a\\x1b[2J\\x9b\\x0d\n\tb"


@pytest.mark.parametrize(
    ("kind", "names"),
    [
        ("bin", ["llama-server", "llama-batched-bench", "llama-perplexity", "llama-quantize"]),
        ("include", ["ggml_paged/attention.h", "llama.h", "ggml.h"]),
        ("lib", ["libggml-paged.so", "libllama.so"]),
        ("cmake", ["ggml-paged-config.cmake"]),
    ],
)
def test_path_prints_a_folder_with_what_it_promises(kind, names):
    folder = Path(cli("path", kind).stdout.strip())
    assert [name for name in names if not (folder / name).is_file()] == []


def test_the_demo_shows_answers_the_pool_and_every_mode(tiny_model):
    shown = cli("demo", "-m", tiny_model(), "-n", 8).stdout
    for part in ("paged attention in 3 of 3 layers", "> What is the capital", "█", "stock -no-kvu -fa off", "MiB"):
        assert part in shown
    assert shown == printable(shown)
