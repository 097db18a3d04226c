"""`ggml-paged generate` on tables: --template, and Parquet, xlsx and compressed files, in and out."""

import bz2
import csv
import datetime
import gzip
import io
import json
import lzma
import re
import zipfile

import openpyxl
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import xlsxwriter

from ggml_paged import Engine, InvalidArgumentError
from ggml_paged._batches import containers, runner
from ggml_paged._batches.prompt_file import read_prompts
from ggml_paged.cli import main
from tiny_models import write_tiny_model

HEADER = ["id", "Title", "body", "day"]
ROWS = [[1, "Quick, é", "two\nlines", datetime.date(2024, 1, 2)], [2, None, "{title}", datetime.date(2024, 3, 4)]]
RECORDS = [dict(zip(HEADER, row, strict=True)) for row in ROWS]
TEMPLATE = r"{{{id}}} {title}\n{body} {day}"
PROMPTS = ["{1} Quick, é\ntwo\nlines 2024-01-02", "{2} \n{title} 2024-03-04"]


def as_csv(rows=(HEADER, *ROWS)):
    csv.writer(text := io.StringIO()).writerows(rows)
    return text.getvalue().encode()


def workbook(**sheets):
    with xlsxwriter.Workbook(file := io.BytesIO(), {"default_date_format": "yyyy-mm-dd"}) as book:
        for name, rows in sheets.items():
            sheet = book.add_worksheet(name)
            for number, row in enumerate(rows):
                sheet.write_row(number, 0, row)
            if name == "hidden":
                sheet.hide()
    return file.getvalue()


def parquet(records):
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), file := io.BytesIO())
    return file.getvalue()


def zipped(**files):
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return file.getvalue()


LINES = "".join(json.dumps(record, default=str) + "\n" for record in RECORDS).encode()
SPELLINGS = {
    "a.csv": as_csv(),
    "a.jsonl": LINES,
    "a.json": json.dumps(RECORDS, default=str, indent=1).encode(),
    "a.parquet": parquet(RECORDS),
    "a.xlsx": workbook(data=[HEADER, *ROWS]),
    "titled.XLSX": workbook(
        notes=[["Read me"]],
        data=[["Reviews"], [], *([None, *row] for row in [HEADER, ROWS[0], [], ROWS[1]])],
        hidden=[HEADER],
    ),
    "piped-workbook": workbook(data=[HEADER, *ROWS]),
    "a.CSV.gz": gzip.compress(as_csv()),
    "a.jsonl.bz2": bz2.compress(LINES),
    "a.jsonl.xz": lzma.compress(LINES),
    "a.jsonl.zst": pyarrow.compress(LINES, "zstd", asbytes=True),
    "a.zip": zipped(**{"in/a.csv": as_csv(), "__MACOSX/._a.csv": b""}),
}


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("tables") / "m.gguf", "llama", ascii_only=True)


@pytest.fixture
def generate(model, tmp_path):
    def run(name, content, output, *options):
        (tmp_path / name).write_bytes(content)
        files = ["--prompts", str(tmp_path / name), "-o", str(tmp_path / output)]
        return main(["generate", "-m", str(model), *files, "-n", "40", "--exact", "--kv-tokens", "512", *options])

    return run


def lines_in(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_file_gives_the_same_answers_beside_its_rows(generate, model, tmp_path, name):
    assert generate(name, SPELLINGS[name], "out", "--template", TEMPLATE) == 0
    with Engine(model, 256, exact=True) as engine:
        right = [completion.text for completion in engine.generate(PROMPTS, 40)]
    written = [(str(line["id"]), line["body"], line["text"], line["answer"]) for line in lines_in(tmp_path / "out")]
    assert written == [(str(row[0]), row[2], text, text) for row, text in zip(ROWS, right, strict=True)]


READERS = {
    "out.csv": pandas.read_csv,
    "out.tsv.gz": lambda path: pandas.read_csv(path, sep="\t"),
    "out.parquet": pandas.read_parquet,
    "out.xlsx": pandas.read_excel,
}
SCHEMA = {"type": "object", "properties": {"body": {"const": "=1+1"}, "n": {"const": -5}}, "required": ["body", "n"]}


@pytest.mark.parametrize("output", READERS)
@pytest.mark.parametrize("name", ["a.csv", "a.parquet", "a.xlsx"])
def test_the_table_comes_back_with_a_column_for_each_field_and_no_formula(generate, tmp_path, name, output):
    assert (
        generate(name, SPELLINGS[name], output, "--column", "body", "--json-schema", json.dumps(SCHEMA), "-n", "200")
        == 0
    )
    table = READERS[output](tmp_path / output)
    assert list(table.columns) == [*HEADER, "model_body", "n"]
    assert (table["Title"][0], list(table["body"]), list(table["n"])) == (
        ROWS[0][1],
        [row[2] for row in ROWS],
        [-5] * 2,
    )
    assert list(table["model_body"]) == ["'=1+1" if "sv" in output else "=1+1"] * 2
    if output == "out.parquet" and name != "a.csv":
        assert (list(table["id"]), list(table["day"])) == ([1, 2], [row[3] for row in ROWS])


@pytest.mark.parametrize(
    "text", ["=A1", "{=A1}", "+A1", " @A1", "<r><t>a</t></r>", "https://a.example", "a\x01b", "007"]
)
def test_text_stays_text_in_a_workbook(generate, tmp_path, text):
    assert (
        generate(
            "a.json",
            json.dumps([{"prompt": text}]).encode(),
            "out.xlsx",
            "--json-schema",
            json.dumps({"const": text}),
            "-n",
            "99",
        )
        == 0
    )
    cells = openpyxl.load_workbook(tmp_path / "out.xlsx").active[2]
    assert [(cell.data_type, cell.hyperlink) for cell in cells] == [("s", None)] * 2
    assert containers.read_workbook((tmp_path / "out.xlsx").read_bytes(), None)[0].rows[1] == [text, text]


def test_json_and_compressed_lines_hold_the_lines_of_output(generate, tmp_path):
    for output in ("out.jsonl", "out.json", "out.jsonl.gz"):
        assert generate("a.txt", b"One\nTwo\n", output) == 0
    unpacked = list(map(json.loads, gzip.decompress((tmp_path / "out.jsonl.gz").read_bytes()).splitlines()))
    assert json.loads((tmp_path / "out.json").read_text()) == unpacked == lines_in(tmp_path / "out.jsonl")


def test_a_bad_row_keeps_its_place_and_the_last_line_sums_up(generate, tmp_path, capsys):
    rows = [["question", "answer"], ["a" * 40, "7"], ["b" * 999, "8"], ["a" * 40, "9"]]
    assert generate("a.csv", as_csv(rows), "out.csv", "--ignore-eos") == 2
    table = pandas.read_csv(tmp_path / "out.csv")
    assert (list(table.columns), list(table["answer"])) == (["question", "answer", "model_answer", "error"], [7, 8, 9])
    assert (list(table["model_answer"].isna()), table["error"][1][:7]) == ([False, True, False], "line 3:")
    summary = "2 done, 2 of them cut off, 1 failed; 32 of 80 prompt tokens reused; "
    summary += r"[\d,.]+ new tokens and [\d,.]+ prompts a second"
    assert re.fullmatch(f"ggml-paged: {summary}", capsys.readouterr().err.splitlines()[-1])


def test_a_table_resumes_and_replaces_only_its_own_unedited_file(generate, tmp_path, capsys):
    assert generate("a.txt", b"One\nTwo\n", "out.csv") == generate("a.txt", b"One\nThree\n", "out.csv") == 0
    assert generate("a.txt", b"One\nThree\nFour\n", "out.csv", "--resume") == 0
    assert capsys.readouterr().err.splitlines()[-1].startswith("ggml-paged: 1 done")
    assert list(pandas.read_csv(tmp_path / "out.csv")["prompt"]) == ["One", "Three", "Four"]
    (tmp_path / "out.csv").write_text(edited := "My own notes")
    assert (generate("a.txt", b"One\n", "out.csv"), (tmp_path / "out.csv").read_text()) == (2, edited)
    assert "has been edited" in capsys.readouterr().err


def test_a_job_that_was_begun_as_json_lines_under_a_tables_name_goes_on_in_it(generate, tmp_path):
    assert generate("a.txt", b"One\n", "old") == 0
    (tmp_path / "old").rename(tmp_path / "old.csv")
    (tmp_path / ".old.finished").rename(tmp_path / "old.csv.unfinished")
    assert generate("a.txt", b"One\nTwo\n", "old.csv", "--resume") == 0
    assert [line["index"] for line in lines_in(tmp_path / "old.csv")] == [0, 1]


def test_rows_are_ordered_for_the_cache_and_written_in_their_own_order(generate, tmp_path, monkeypatch):
    content = as_csv([["id", "text"], *([i, "abc"[i % 3] * 300 + str(i)] for i in range(9))])
    outputs = []
    for window in (1, 6):
        monkeypatch.setattr(runner, "WINDOW", window)
        assert (
            generate(
                "a.csv",
                content,
                "out",
                "--max-sequences",
                "1",
                "--kv-tokens",
                "352",
                "--temperature",
                "1",
                "--seed",
                "0",
            )
            == 0
        )
        outputs.append(lines_in(tmp_path / "out"))
    assert [(line["id"], line["tokens"]) for line in outputs[0]] == [
        (line["id"], line["tokens"]) for line in outputs[1]
    ]
    assert [[line["index"] for line in lines if line["cached_tokens"] > 200] for lines in outputs] == [[], [3, 4, 5]]


def with_an_unsaved_formula():
    book = openpyxl.Workbook()
    for row in (["prompt"], ["=1+1"]):
        book.active.append(row)
    book.save(file := io.BytesIO())
    return file.getvalue()


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("two.xlsx", workbook(a=[["prompt"], ["x"]], b=[["prompt"], ["y"]]), "sheet 'a' or 'b': choose with --sheet"),
        ("none.xlsx", workbook(a=[["review", "stars"], ["x", 1]]), "the first row is 'review, stars'"),
        ("empty.xlsx", workbook(a=[]), "holds no prompts"),
        ("formula.xlsx", with_an_unsaved_formula(), "A2 has a formula with no saved value"),
        ("cut.xlsx", workbook(a=[["prompt"]])[:-99], "cannot be read as an xlsx workbook"),
        ("old.xls", b"\xd0\xcf\x11\xe0", "old or encrypted workbook"),
        ("none.parquet", parquet([{"review": "x"}]), "the first row is 'review'"),
        ("cut.parquet", parquet([{"prompt": "x"}])[:-9], "cannot be read as Parquet"),
        ("cut.csv.gz", gzip.compress(as_csv())[:-9], "cannot be read as .gz"),
        ("unnamed.csv", gzip.compress(as_csv()), "it is compressed"),
        ("two.zip", zipped(a="", b=""), "holds 2 files"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_ambiguous_or_damaged_file_is_refused_with_its_cause(tmp_path, name, content, cause):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(InvalidArgumentError, match=cause):
        read_prompts(str(tmp_path / name))


def test_a_sheet_can_be_named_and_a_column_is_data_whatever_its_name(tmp_path):
    (tmp_path / "a.xlsx").write_bytes(workbook(a=[["prompt"], ["x"]], b=[["prompt", "seed"], ["y, z", 3]]))
    (tmp_path / "a.parquet").write_bytes(parquet([{"prompt": "y, z", "seed": 3}]))
    for name, sheet in (("a.xlsx", "B"), ("a.parquet", None)):
        read = [
            read_prompts(str(tmp_path / name), None, None, columns, sheet=sheet).records[0]
            for columns in (None, ["seed"])
        ]
        assert [(record.content, record.options) for record in read] == [("y, z", {}), ("y, z", {"seed": 3})]


def test_a_small_file_that_unpacks_past_the_limit_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(containers, "MAX_FILE_BYTES", 1 << 20)
    for name, content in {
        "a.gz": gzip.compress(b"a" * (2 << 20)),
        "a.parquet": parquet([{"prompt": "a" * 999}] * 2000),
    }.items():
        (tmp_path / name).write_bytes(content)
        with pytest.raises(InvalidArgumentError, match="past the limit of 1 MiB"):
            read_prompts(str(tmp_path / name))


@pytest.mark.parametrize(
    ("output", "template", "cause"),
    [("out.xls", "{body}", "cannot write the format"), ("out.csv", "{body} {titel}", "did you mean 'Title'")],
)
def test_a_wrong_output_or_template_is_refused_before_any_work(generate, tmp_path, capsys, output, template, cause):
    assert generate("a.csv", as_csv(), output, "--template", template) == 2
    assert (cause in capsys.readouterr().err, [path.name for path in tmp_path.iterdir()]) == (True, ["a.csv"])
