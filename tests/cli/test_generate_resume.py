"""`ggml-paged generate` loses no answer of a job, and never mixes the answers of two jobs."""

import json
import re
import shutil
import signal
import subprocess
import sys

import pytest

from ggml_paged._batches import answers
from ggml_paged.cli import main
from serving import eventually
from support import ROOT, cli
from tiny_models import write_tiny_model

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}{% endfor %}>"
TEXT = "One\nTwo\nThree\n"
OPTIONS = ["-n", "5", "--temperature", "1", "--seed", "5", "--exact", "--kv-tokens", "256", "-t", "1"]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("chat") / "chat.gguf", "llama", chat_template=TEMPLATE)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out"


@pytest.fixture
def generate(model, tmp_path, out, capsys):
    """Gives a function that runs the command on `text` or an existing file, and returns the status and the messages."""

    def run(text, *options, name="prompts.txt"):
        if text is not None:
            (tmp_path / name).write_bytes(text.encode() if isinstance(text, str) else text)
        words = ["generate", "-m", model, "--prompts", tmp_path / name, "-o", out, *OPTIONS, *options]
        return main(list(map(str, words))), re.sub(r"ggml-paged: \d+ done, .*\n$", "", capsys.readouterr().err)

    return run


@pytest.fixture
def interrupted(generate, monkeypatch):
    """Gives a function like `generate`, in which Ctrl-C comes just before the third answer."""
    success = answers.success

    def success_until_the_third(index, *others):
        if index == 2:
            raise KeyboardInterrupt
        return success(index, *others)

    def run(text, *options):
        with monkeypatch.context() as patch:
            patch.setattr(answers, "success", success_until_the_third)
            assert generate(text, *options) == (130, "ggml-paged: 2 of 3 are done: --resume goes on\n")

    return run


def files_in(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir() if "out" in path.name}


def assert_refused(folder, call, cause):
    before = files_in(folder)
    status, errors = call()
    assert (status, files_in(folder)) == (2, before)
    assert cause in errors


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_a_running_job_keeps_others_out_and_resumes_once_it_is_stopped(generate, model, tmp_path, out, stop):
    text = "".join(f"prompt {i}\n" for i in range(150))
    options = ["--max-sequences", "1", "-n", "20"]
    generate(text, *options, "-o", tmp_path / "whole")
    words = ["-m", "ggml_paged", "generate", "-m", model, "--prompts", tmp_path / "prompts.txt", "-o", out]
    with subprocess.Popen([sys.executable, *words, *OPTIONS, *options], stderr=subprocess.PIPE, text=True) as process:
        eventually(lambda: process.poll() is not None or (out.exists() and out.stat().st_size))
        process.send_signal(signal.SIGSTOP)
        others = [generate(None, *options, *more) for more in ([], ["--resume"])]
        process.send_signal(stop)
        process.send_signal(signal.SIGCONT)
        assert ("--resume goes on" in process.communicate()[1]) == (stop == signal.SIGINT)
    assert [(status, "another run is writing it" in errors) for status, errors in others] == [(2, True)] * 2
    assert 0 < out.read_text().count("\n") < 150

    assert_refused(tmp_path, lambda: generate(None, *options), "the answers of an unfinished job: go on with --resume")
    assert generate(text.encode("utf-16"), *options, "--resume")[0] == 0
    assert out.read_text() == (tmp_path / "whole").read_text()
    assert files_in(tmp_path).keys() == {"out", ".out.finished"}


def test_an_unfinished_job_starts_again_once_its_output_is_deleted(generate, interrupted, out):
    interrupted(TEXT)
    out.unlink()
    assert generate("Another\n") == (0, "")
    assert out.read_text().count("\n") == 1


def test_an_output_behind_a_link_is_the_same_output(generate, interrupted, tmp_path, out):
    (tmp_path / "link").symlink_to(out)
    interrupted(TEXT, "-o", tmp_path / "link")
    assert_refused(tmp_path, lambda: generate(TEXT), "an unfinished job")
    assert generate(TEXT, "-o", tmp_path / "link", "--resume") == (0, "")
    assert out.read_text().count("\n") == 3


@pytest.mark.parametrize("is_finished", [False, True])
def test_resume_refuses_other_prompts_options_and_weights(generate, interrupted, model, tmp_path, is_finished):
    (generate if is_finished else interrupted)(TEXT, "--system", "secret")
    assert b"secret" not in b"".join(files_in(tmp_path).values())
    namesake = write_tiny_model(tmp_path / model.name, "llama", seed=1, chat_template=TEMPLATE)
    changes = [
        ("prompts", TEXT.replace("One", "Uno"), []),
        ("prompts", f"Zero\n{TEXT}", []),
        ("prompts", "One\nTwo\n", []),
        ("model", TEXT, ["-m", namesake]),
        ("max_tokens and seed", TEXT, ["-n", 6, "--seed", 6]),
        ("temperature and ignore_eos", TEXT, ["--temperature", 0, "--ignore-eos"]),
        ("system and json_schema", TEXT, ["--system", "other", "--json-schema", "{}"]),
        ("kv_type and no_paged", TEXT, ["--kv-type", "q8_0", "--no-paged"]),
    ]
    for what, text, options in changes:
        words = [text, "--system", "secret", "--resume", *options]
        assert_refused(tmp_path, lambda words=words: generate(*words), f"it was begun with other {what}:")


def test_resume_takes_a_renamed_model_other_memory_and_added_prompts(generate, model, tmp_path, out):
    generate(f"{TEXT}Four\n")
    whole = out.read_text()
    generate(TEXT)
    assert generate(TEXT, "--resume") == (0, "")
    renamed = shutil.copy(model, tmp_path / "renamed.gguf")
    assert generate(f"{TEXT}Four\n", "--resume", "-m", renamed, "--kv-tokens", 128) == (0, "")
    assert (out.read_text(), whole.count("\n")) == (whole, 4)


@pytest.mark.parametrize("kept", [0, 5, 40, -30, -1, None])
def test_resume_replaces_a_line_that_was_cut_short(generate, out, kept):
    generate(TEXT, "--resume")
    whole = out.read_text()
    out.write_text(whole[:kept])
    assert generate(TEXT, "--resume")[0] == 0
    assert (out.read_text(), whole.count("\n")) == (whole, 3)


def test_resume_refuses_answers_that_the_checkpoint_does_not_describe(generate, interrupted, tmp_path, out):
    def resume():
        return generate(TEXT, "--resume")

    generate("One\nDos\n", "-o", tmp_path / "other")
    interrupted(TEXT)
    shutil.copy(tmp_path / "other", out)
    assert_refused(tmp_path, resume, "line 2 is not as this job wrote it")
    out.write_text("my notes")
    assert_refused(tmp_path, resume, "line 1 is not as this job wrote it")
    for content, cause in {"{": "is damaged", '{"format": 3}': "is damaged", '{"format": 4}': "has format 4"}.items():
        (tmp_path / "out.unfinished").write_text(content)
        assert_refused(tmp_path, resume, cause)
    (tmp_path / "out.unfinished").unlink()
    assert_refused(tmp_path, resume, "it has no checkpoint")


def test_generate_does_not_write_over_its_prompts_or_its_model(generate, model, tmp_path, out):
    out.write_text(TEXT)
    assert_refused(tmp_path, lambda: generate(None, name="out"), "is the file of prompts")
    shutil.copy(model, out)
    assert_refused(tmp_path, lambda: generate(TEXT, "-m", out), "holds something other than answers")


@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,mine\n",
        '{"index": 0, "text": "mine"}\n',
        '{"id": "batch_req_67f0a1", "custom_id": "a", "response": {}, "error": null}\n',
        '{"index": 0, "text": "a", "tokens": [97], "finish_reason": "stop"}\nmy notes\n',
    ],
)
def test_generate_does_not_write_over_a_users_file(generate, tmp_path, out, content):
    out.write_text(content)
    assert_refused(tmp_path, lambda: generate(TEXT), "holds something other than answers")


@pytest.mark.parametrize("job", ["checkpoint-1-fields", "checkpoint-2-requests", "checkpoint-2-batch"])
def test_the_finished_answers_of_an_earlier_version_are_replaced(generate, stored, tmp_path, out, job):
    stored(job)
    (tmp_path / "out.unfinished").unlink()
    assert (generate(TEXT), out.read_text().count("\n")) == ((0, ""), 3)


def test_a_device_gets_the_answers_and_no_checkpoint(model):
    done = cli("generate", "-m", model, "--prompts", "-", "-o", "/dev/stdout", *OPTIONS, stdin=TEXT)
    assert [json.loads(line)["index"] for line in done.stdout.splitlines()] == [0, 1, 2]


@pytest.fixture
def stored(tmp_path):
    """Gives a function that copies a job which an earlier version left unfinished, and returns its prompts' name."""

    def copy(job):
        shutil.copytree(ROOT / "tests" / "released" / job, tmp_path, dirs_exist_ok=True)
        return next(tmp_path.glob("prompts.*")).name

    return copy


def answers_in(path):
    """Leaves out the fields that depend on when a prompt ran."""
    return re.sub(r'"(created|cached_tokens)": \d+', "", path.read_text()).splitlines()


@pytest.mark.parametrize(
    ("job", "options", "kept", "like"),
    [
        ("checkpoint-1-table", [], 2, ["--format", "text"]),
        ("checkpoint-1-fields", [], 2, ["--option-columns", "none"]),
        ("checkpoint-2-requests", [], 2, []),
        ("checkpoint-2-batch", [], 2, []),
        ("checkpoint-2-table", ["--option-columns", "max_tokens", "--system", "s"], 2, []),
        ("checkpoint-2-taught", [], 1, []),
        ("checkpoint-3", [], 2, []),
    ],
)
def test_a_stored_checkpoint_resumes_and_keeps_its_right_answers(
    generate, stored, tmp_path, out, job, options, kept, like
):
    name = stored(job)
    old = out.read_text().splitlines()
    assert_refused(tmp_path, lambda: generate(None, *options, name=name), "an unfinished job")
    assert_refused(tmp_path, lambda: generate(None, *options, "--resume", "-n", 6, name=name), "other max_tokens:")
    status, errors = generate(None, *options, "--resume", name=name)
    assert (status, "computed again" in errors) == (0, kept < len(old))
    assert out.read_text().splitlines()[:kept] == old[:kept]
    generate(None, *options, *like, "-o", tmp_path / "whole", name=name)
    assert answers_in(out)[kept:] == answers_in(tmp_path / "whole")[kept:] != []

    resumed = out.read_text()
    assert json.loads((tmp_path / ".out.finished").read_text())["format"] == 3
    assert (generate(None, *options, "--resume", name=name)[0], out.read_text()) == (0, resumed)


@pytest.mark.filterwarnings("ignore:.*are ignored")
@pytest.mark.parametrize(("field", "status"), [({"system": "s"}, 0), ({"echo": True}, 2)])
def test_an_answer_that_format_2_gave_without_a_field_is_computed_again(generate, stored, tmp_path, out, field, status):
    path = tmp_path / stored("checkpoint-2-batch")
    records = [json.loads(line) for line in path.read_text().splitlines()]
    records[1]["body"] |= field
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    old = answers_in(out)
    found, errors = generate(None, "--resume", name=path.name)
    assert (found, "1 answers are computed again" in errors) == (status, True)
    assert [now == then for now, then in zip(answers_in(out), old, strict=False)] == [True, False]


def test_a_table_whose_columns_were_options_in_format_2_says_how_to_go_on(generate, stored, tmp_path):
    name = stored("checkpoint-2-table")
    hint = "add --option-columns max_tokens"
    assert_refused(tmp_path, lambda: generate(None, "--system", "s", "--resume", name=name), hint)
