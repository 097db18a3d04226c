"""`ggml-paged generate`."""

import json
import re

import pytest

from ggml_paged import Engine
from ggml_paged.cli import main
from ggml_paged.cli.terminal import printable
from support import cli
from tiny_models import VOCABULARY, write_tiny_model

PROMPTS = ["Once upon a time", "naïve 日本語\u2028🙂", "{braces}"]
TEXT = "\n".join(PROMPTS) + "\n"
JSON_LINES = "".join(json.dumps({"prompt": prompt}) + "\n" for prompt in PROMPTS)


@pytest.fixture
def generate(tiny_model, tmp_path, capsys):
    """Gives a function that runs the command on a file with given content, and returns status, records and stderr."""

    def run(content, *options, name="prompts.txt"):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        status = main(["generate", "-m", str(tiny_model()), "--prompts", str(tmp_path / name), "-n", "5", *options])
        out, errors = capsys.readouterr()
        assert out.isascii()
        return status, [json.loads(line) for line in out.splitlines()], errors

    return run


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture(scope="module")
def expected(tiny_model):
    with Engine(tiny_model()) as engine:
        fields = ("index", "text", "tokens", "finish_reason", "cached_tokens")
        return [{name: getattr(completion, name) for name in fields} for completion in engine.generate(PROMPTS, 5)]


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
        ("a.txt", TEXT.replace("\n", "\r\ufeff")),
        ("a.jsonl", JSON_LINES),
        ("no-suffix", JSON_LINES),
        ("a.jsonl", "\n".join(json.dumps({"prompt": list(prompt.encode())}) for prompt in PROMPTS)),
    ],
    ids=["bom-crlf", "utf-16", "blank-lines", "joined-cr", "json-lines", "json-lines-unnamed", "token-ids"],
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
        ("a.txt", b"bin\0ary", "NUL characters"),
        ("a.txt", TEXT.encode("utf-16")[:-1], "line 3: not valid utf-16"),
        ("a.jsonl", "{}", 'line 1: expected {"prompt"'),
    ],
    ids=lambda value: "",
)
def test_a_file_with_no_good_prompt_names_the_cause_and_keeps_the_old_output(generate, out, name, content, cause):
    out.write_text(earlier := '{"index": 0, "text": "a", "tokens": [97], "finish_reason": "stop"}\n')
    status, _, errors = generate(content, "-o", str(out), name=name)
    assert status == 2
    assert cause in errors
    assert out.read_text() == earlier
    assert {path.name for path in out.parent.iterdir()} == {name, "out"}


def test_a_bad_line_is_named_and_loses_no_other(generate, expected):
    bad = {
        b'{"prompt": "caf\xe9"}': "not valid utf-8",
        b'{"prompt": "\\ud800"}': "not valid Unicode",
        b'{"prompt": ': "not JSON",
        b"[" * 100_000: "not JSON",
        b'{"prompt": 5}': 'expected {"prompt"',
        b'{"prompt": ""}': "the prompt is empty",
        b'{"prompt": "%s"}' % (b"x" * 100): "a prompt of 100 tokens",
        b'{"prompt": [%d]}' % VOCABULARY: "outside the vocabulary",
        b'{"prompt": [%d]}' % 2**70: "32-bit",
        b'{"prompt": "a", "messages": []}': "not both",
        b'{"messages": [{"role": "user", "content": "a"}]}': "no chat template",
    }
    first, *rest = JSON_LINES.encode().splitlines()
    status, records, errors = generate(b"\n".join([first, b"", *bad, *rest]), "--kv-tokens", "64", name="a.jsonl")
    assert status == 2
    assert [record["index"] for record in records] == list(range(len(bad) + 3))
    assert [record["tokens"] for record in records if "error" not in record] == [each["tokens"] for each in expected]
    for number, (record, cause) in enumerate(zip(records[1:], bad.values(), strict=False), 3):
        assert (record["finish_reason"], record["text"]) == ("error", "")
        assert re.match(f"line {number}: .*{re.escape(cause)}", record["error"])
        assert record["error"] in errors
    assert f"{len(bad)} of {len(bad) + 3} prompts were refused" in errors


@pytest.mark.parametrize("content", [f"nul\0\n{TEXT}", f"# a comment\n{JSON_LINES}"], ids=["text", "json-lines"])
def test_a_bad_first_line_does_not_change_how_the_others_are_read(generate, expected, content):
    records = generate(content, name="no-suffix")[1]
    assert [record["tokens"] for record in records] == [[], *(each["tokens"] for each in expected)]


def test_messages_go_through_the_models_template(generate, tmp_path):
    template = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>"
    model = write_tiny_model(tmp_path / "chat.gguf", "llama", chat_template=template)
    contents = ["hi", [{"type": "text", "text": "hi"}], [{"type": "image_url"}], None]
    lines = [{"prompt": "<user>hi>"}, *({"messages": [{"role": "user", "content": each}]} for each in contents)]
    _, records, _ = generate("\n".join(map(json.dumps, [*lines, {"messages": 5}])), "-m", str(model), name="chats")
    assert [record["tokens"] for record in records] == [records[0]["tokens"]] * 3 + [[]] * 3
    assert ["is not text" in record["error"] for record in records[3:]] == [True, True, False]


def test_ignored_fields_give_a_warning(generate):
    with pytest.warns(UserWarning, match="these fields are ignored: label, lora"):
        generate('{"prompt": "a", "lora": "a.gguf", "label": 1}', name="a.jsonl")


def test_no_control_character_reaches_the_terminal(tiny_model, tmp_path):
    prompts = tmp_path / "\x1b[2J.jsonl"
    prompts.write_text(json.dumps({"prompt": "\x1b[2J", "\x1b[2J": 1}) + "\n\x1b[2J\x9b\n", encoding="utf-8")
    done = cli("generate", "-m", tiny_model(), "--prompts", prompts, "-n", 200, "--ignore-eos", check=False)
    assert "\\u001" in done.stdout
    assert done.stdout + done.stderr == printable(done.stdout + done.stderr)


def test_skipped_lines_are_counted(generate, expected):
    _, records, errors = generate("\n" + TEXT.replace("\n", "\n \n", 1))
    assert (records, "skipped blank lines: 2" in errors) == (expected, True)
