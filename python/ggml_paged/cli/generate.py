"""Complete a file of prompts, or a prompt for each row of a table."""

import argparse
import json
import re
import signal
import sys
import warnings
from contextlib import closing
from pathlib import Path

from .. import Engine, InvalidArgumentError, resolve_model
from .._batches import answers, checkpoint, old_checkpoints
from .._batches.checkpoint import BatchJob
from .._batches.data_fields import refuse_doubtful_options
from .._batches.formatted_output import FormattedOutput, columns_of
from .._batches.names import OPTION_TYPES, OTHER_PROMPT_NAMES, field_name, is_id
from .._batches.prompt_file import FORMATS, PromptFile, read_as_format_1, read_prompts
from .._batches.records import Record
from .._batches.result_file import ResultFile, ResultStream, is_same_file, open_results
from .._batches.runner import Defaults, Runner, Tally
from .._models.inventory import remember_last_model
from .._progress import progress
from .._tables.answer_columns import AnswerColumns
from .._tables.template import Template
from . import options
from .terminal import printable, say

MAX_ERRORS_SHOWN = 20

# These options change the answers, so --resume needs the same values.
_JOB_OPTIONS = ["max_tokens", "temperature", "seed", "ignore_eos", "chat", "system", "json_schema"]
_JOB_OPTIONS += ["template", "kv_type", "exact", "no_paged"]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--prompts",
        required=True,
        metavar="FILE",
        help="one prompt a line, JSON (Lines), an OpenAI batch file, ShareGPT, CSV, TSV, Parquet or xlsx, "
        "compressed or not; - is standard input",
    )
    parser.add_argument("--format", choices=FORMATS, help="default: by the file's name and content")
    parser.add_argument("--sheet", metavar="NAME", help="a workbook's sheet (default: the one that has the prompts)")
    source = parser.add_mutually_exclusive_group()
    source.add_argument(
        "--template",
        type=_with_escapes,
        metavar="TEXT",
        help=r"each row's prompt, such as 'Classify: {title}\n{body}'; {{ is a brace, and \n a new line",
    )
    source.add_argument(
        "--column",
        metavar="NAME",
        help="the column or field that holds the prompts (default: prompt or messages, conversations in JSON, "
        f"or else the only one of {', '.join(OTHER_PROMPT_NAMES)})",
    )
    parser.add_argument(
        "--option-columns",
        type=_option_names,
        metavar="NAMES",
        help="the columns or fields that set a record's own options, such as max_tokens,seed, or none "
        "(default: none in a table or a data set, and all in a JSON request)",
    )
    parser.add_argument("--chat", action="store_true", help="send each text prompt as a user's message in a chat")
    parser.add_argument("--system", metavar="TEXT", help="--chat, with this system message in each chat that has none")
    parser.add_argument(
        "--json-schema",
        type=_schema,
        metavar="SCHEMA",
        help="make the answers follow this JSON schema, or that in @FILE",
    )
    options.add_tokens(parser, 128)
    parser.add_argument("--temperature", type=options.not_negative, metavar="T", help="default: 0, greedy")
    parser.add_argument("--seed", type=int, help="default: a random one")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end of text")
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        metavar="OUT",
        help="JSON Lines, or by its ending .csv, .tsv, .json, .parquet or .xlsx (default: standard output)",
    )
    parser.add_argument(
        "--resume", action="store_true", help="keep this job's results in OUT, and run the remaining prompts"
    )
    parser.add_argument(
        "--kv-tokens",
        type=options.positive,
        metavar="N",
        help="the KV cache's size in tokens (default: from free memory)",
    )
    parser.add_argument(
        "--max-sequences", type=options.positive, metavar="N", help="the most requests that run at once (default: 64)"
    )
    parser.add_argument("--kv-type", default="f16", metavar="TYPE", help="the KV cache's type (default: f16)")
    parser.add_argument(
        "--store", type=Path, metavar="DIR", help="save the prefix cache in this folder, for later runs"
    )
    parser.add_argument("--no-paged", action="store_true", help="use stock placement and attention")
    parser.add_argument(
        "--exact", action="store_true", help="make each answer independent of the other prompts (batch invariance)"
    )
    options.add_threads(parser)
    parser.set_defaults(run=run)


def _with_escapes(text: str) -> str:
    return re.sub(r"\\([nt\\])", lambda found: {"n": "\n", "t": "\t"}.get(found[1], found[1]), text)


def _schema(text: str) -> object:
    try:
        return json.loads(Path(text[1:]).read_bytes() if text.startswith("@") else text)
    except (OSError, ValueError, RecursionError) as error:
        raise argparse.ArgumentTypeError(f"it is neither JSON nor @ and the name of a JSON file: {error}") from None


def _option_names(text: str) -> list[str]:
    names = [] if field_name(text) == "none" else list(dict.fromkeys(map(field_name, text.split(","))))
    if unknown := [name for name in names if name not in OPTION_TYPES]:
        raise argparse.ArgumentTypeError(
            f"{unknown[0]!r} is no option: give none, or some of {', '.join(OPTION_TYPES)}"
        )
    return names


def run(args: argparse.Namespace) -> int:
    _refuse_to_overwrite_the_prompts(args.output, args.prompts)
    is_formatted = args.output is not None and FormattedOutput.is_named_by(args.output, args.resume)
    formatted = FormattedOutput(args.output) if is_formatted else None
    lines_path = formatted.lines_path if formatted else args.output
    _refuse_to_overwrite_the_prompts(lines_path, args.prompts)
    if args.store:  # SIGTERM must exit by an exception, so that the engine is closed and writes the store.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with closing(open_results(lines_path, args.resume)) as results:
        saved = (results.saved if isinstance(results, ResultFile) else None) or {}
        is_format_1 = saved.get("format") == 1 or bool(saved.get("is_read_as_format_1"))
        keeps_rows = args.template is not None or (formatted is not None and formatted.is_table)
        prompts = read_as_format_1(args.prompts) if is_format_1 else _read(args, keeps_rows)
        records = prompts.records
        if formatted and formatted.is_table and any(record.call for record in records):
            raise InvalidArgumentError(f"an OpenAI batch is answered in JSON, so {args.output} cannot be a table")
        schema = args.json_schema if isinstance(args.json_schema, str | None) else json.dumps(args.json_schema)
        columns = AnswerColumns(schema, columns_of(records))
        _say_what_is_left_out(args.prompts, prompts, columns if keeps_rows else None)
        model, tally = resolve_model(args.model), Tally()
        remember_last_model(model)
        if isinstance(results, ResultFile):
            chosen = {name: getattr(args, name) for name in _JOB_OPTIONS} | {"temperature": args.temperature or 0.0}
            _start(results, BatchJob(model, records, chosen, is_format_1), prompts.data_named_like_options)
        try:
            if results.count < len(records):
                tally = _complete(model, records, columns, results, args)
            if formatted and results.errors < len(records):
                formatted.write(records, columns, schema is not None, prompts.arrow)
        except KeyboardInterrupt:
            if results.is_resumable:
                say(f"{results.count:,} of {len(records):,} are done: --resume goes on")
            raise
    if results.errors:
        say(f"{results.errors:,} of {len(records):,} prompts were refused")
    say(tally.summary())
    return options.EXIT_ERROR if results.errors else 0


def _refuse_to_overwrite_the_prompts(output: Path | None, prompts: str) -> None:
    if output and output.is_file() and is_same_file(output, 0 if prompts == "-" else prompts):
        raise InvalidArgumentError(f"{output} is the file of prompts, and would be overwritten: choose another")


def _read(args: argparse.Namespace, keeps_rows: bool) -> PromptFile:
    template = None if args.template is None else Template(args.template)
    prompts = read_prompts(
        args.prompts,
        args.format,
        args.column,
        args.option_columns,
        template=template,
        sheet=args.sheet,
        keeps_rows=keeps_rows,
    )
    if args.option_columns is None:
        refuse_doubtful_options(args.prompts, prompts, {"temperature": args.temperature, "seed": args.seed})
    return prompts


def _say_what_is_left_out(name: str, prompts: PromptFile, columns: AnswerColumns | None) -> None:
    """`columns` is given if the output repeats each row, so that no field is ignored."""
    notes = [columns.note()] if columns and columns.renamed else []
    if prompts.skipped:
        notes.append(f"skipped {', '.join(f'{kind}: {count:,}' for kind, count in prompts.skipped.items())}")
    if count := prompts.dropped_replies:
        notes.append(f"dropped the last reply of {count:,} of the chats; continue_final_message would continue it")
    if names := prompts.data_named_like_options:
        notes.append(f"taken as data and not as options: {', '.join(names)}; --option-columns names the options")
    for note in notes:
        say(printable(f"{name}: {note}"))
    ignored = sorted(name for name in prompts.ignored_fields - OPTION_TYPES.keys() if not is_id(name))
    if ignored and columns is None:
        warnings.warn(f"{name}: these fields are ignored: {', '.join(ignored[:10])[:200]}", stacklevel=1)


def _start(results: ResultFile, job: BatchJob, data_named_like_options: list[str]) -> None:
    """Sets the output's checkpoint. Under --resume, keeps the answers so far, or refuses if they are another job's."""
    results.checkpoint = now = job.checkpoint()
    if (saved := results.saved) is None:
        return
    is_old = saved["format"] < checkpoint.FORMAT
    changed = old_checkpoints.differences(saved, job) if is_old else checkpoint.differences(saved, now, job.records)
    if changed:
        remedy = "use the same"
        if "prompts" in changed and data_named_like_options:
            remedy += f" (if columns set options then, add --option-columns {','.join(data_named_like_options)})"
        raise checkpoint.cannot_resume(results.path, f"it was begun with other {' and '.join(changed)}", remedy)
    if removed := results.resume(old_checkpoints.answers_to_keep(job) if is_old else len(job.records)):
        place = job.records[results.count].place
        say(f"{removed:,} answers are computed again, since an earlier version misread {place}")


def _complete(
    model: Path,
    records: list[Record],
    columns: AnswerColumns,
    results: ResultFile | ResultStream,
    args: argparse.Namespace,
) -> Tally:
    settings = {name: getattr(args, name) for name in ("exact", "kv_type", "threads", "store")}
    defaults = Defaults(
        args.max_tokens, args.temperature or 0.0, args.seed, args.ignore_eos, args.chat, args.system, args.json_schema
    )
    with (
        Engine(model, args.kv_tokens, args.max_sequences, not args.no_paged, **settings) as engine,
        progress("Generating", len(records)) as show,
    ):
        runner = Runner(engine, model.name, records, defaults)
        for index, (line, cause) in enumerate(runner.lines(results.count), results.count):
            if cause and results.errors < MAX_ERRORS_SHOWN:
                say(printable(f"{args.prompts}, {cause}"))
            if args.template is not None:
                line = answers.with_row(line, records[index], columns, args.json_schema is not None)
            results.add(line, has_failed=cause is not None)
            show(index + 1)
    return runner.tally
