"""Complete a file of prompts, and write one JSON line for each."""

import argparse
import collections
import json
import signal
import sys
import warnings
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import Completion, Engine, Error, InvalidArgumentError, resolve_model
from .._batches import answers, checkpoint, old_checkpoints
from .._batches.chats import Chat, with_system_message
from .._batches.checkpoint import BatchJob
from .._batches.data_fields import refuse_doubtful_options
from .._batches.prompt_file import FORMATS, MAX_PROMPTS, PromptFile, read_as_format_1, read_prompts
from .._batches.records import ANY_OBJECT, OPTION_TYPES, OTHER_PROMPT_NAMES, Record, field_name
from .._batches.result_file import ResultFile, ResultStream, is_same_file, open_results
from .._engine.chat import TEMPLATE_SETTINGS
from .._engine.prompts import CheckedPrompt
from .._progress import progress
from . import options
from .terminal import printable, say

MAX_ERRORS_SHOWN = 20

# Record i has the seed `seed + i`. The seeds of its `n` choices are this far apart, so that no two records share one.
SEEDS_APART = MAX_PROMPTS

# These options change the answers, so --resume needs the same values.
_JOB_OPTIONS = ["max_tokens", "temperature", "seed", "ignore_eos", "chat", "system", "json_schema"]
_JOB_OPTIONS += ["kv_type", "exact", "no_paged"]


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--prompts",
        required=True,
        metavar="FILE",
        help="one prompt a line, JSON (Lines), an OpenAI batch file, ShareGPT, CSV or TSV; - is standard input",
    )
    parser.add_argument("--format", choices=FORMATS, help="default: by the file's name and content")
    parser.add_argument(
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
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="default: standard output")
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
    if args.output and args.output.is_file() and is_same_file(args.output, 0 if args.prompts == "-" else args.prompts):
        raise InvalidArgumentError(f"{args.output} is the file of prompts, and would be overwritten: choose another")
    if args.store:  # SIGTERM must exit by an exception, so that the engine is closed and writes the store.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    with closing(open_results(args.output, args.resume)) as results:
        saved = (results.saved if isinstance(results, ResultFile) else None) or {}
        is_format_1 = saved.get("format") == 1 or bool(saved.get("is_read_as_format_1"))
        prompts = read_as_format_1(args.prompts) if is_format_1 else _read(args)
        _say_what_is_left_out(args.prompts, prompts)
        records, model = prompts.records, resolve_model(args.model)
        if isinstance(results, ResultFile):
            chosen = {name: getattr(args, name) for name in _JOB_OPTIONS} | {"temperature": args.temperature or 0.0}
            _start(results, BatchJob(model, records, chosen, is_format_1), prompts.data_named_like_options)
        try:
            if results.count < len(records):
                _complete(model, records, results, args)
        except KeyboardInterrupt:
            if results.is_resumable:
                say(f"{results.count:,} of {len(records):,} are done: --resume goes on")
            raise
    if results.errors:
        raise InvalidArgumentError(f"{results.errors:,} of {len(records):,} prompts were refused")
    return 0


def _read(args: argparse.Namespace) -> PromptFile:
    prompts = read_prompts(args.prompts, args.format, args.column, args.option_columns)
    if args.option_columns is None:
        refuse_doubtful_options(args.prompts, prompts, {"temperature": args.temperature, "seed": args.seed})
    return prompts


def _say_what_is_left_out(name: str, prompts: PromptFile) -> None:
    notes = []
    if prompts.skipped:
        notes.append(f"skipped {', '.join(f'{kind}: {count:,}' for kind, count in prompts.skipped.items())}")
    if count := prompts.dropped_replies:
        notes.append(f"dropped the last reply of {count:,} of the chats; continue_final_message would continue it")
    if names := prompts.data_named_like_options:
        notes.append(f"taken as data and not as options: {', '.join(names)}; --option-columns names the options")
    for note in notes:
        say(printable(f"{name}: {note}"))
    if ignored := sorted(prompts.ignored_fields - OPTION_TYPES.keys()):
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


def _complete(model: Path, records: list[Record], results: ResultFile | ResultStream, args: argparse.Namespace) -> None:
    settings = {name: getattr(args, name) for name in ("exact", "kv_type", "threads", "store")}
    with (
        Engine(model, args.kv_tokens, args.max_sequences, not args.no_paged, **settings) as engine,
        progress("Generating", len(records)) as show,
    ):
        for index, prompt, outcome in _outcomes(engine, records, results.count, args):
            if isinstance(outcome, Error):
                cause = f"{records[index].place}: {outcome}"
                if results.errors < MAX_ERRORS_SHOWN:
                    say(printable(f"{args.prompts}, {cause}"))
                results.add(answers.failure(index, records[index], cause), has_failed=True)
            else:
                results.add(
                    answers.success(index, records[index], outcome, prompt, engine, model.name), has_failed=False
                )
            show(index + 1)


def _prompt_of(engine: Engine, record: Record, args: argparse.Namespace) -> str | list[int]:
    content = record.content
    if isinstance(content, Error):
        raise content
    if "grammar" in record.options and args.json_schema is not None:
        raise InvalidArgumentError("it has a grammar, so it cannot also follow --json-schema: take one of them out")
    if isinstance(content, str) and content and (args.chat or args.system):
        content = Chat([{"role": "user", "content": content}])
    if not isinstance(content, Chat):
        if content and record.options.get("tools"):
            raise InvalidArgumentError('only a chat can show tools: give "messages", or add --chat')
        return content
    settings = {name: value for name, value in record.options.items() if name in TEMPLATE_SETTINGS}
    return engine.chat_prompt(with_system_message(content, args.system), **settings)


def _choices_of(record: Record) -> int:
    return record.call.choices if record.call else 1


def _outcomes(
    engine: Engine, records: list[Record], first: int, args: argparse.Namespace
) -> Iterator[tuple[int, str | list[int], list[Completion] | Error]]:
    """Yields the index, the prompt and the completions or error of each record from `first` on."""
    started: collections.deque[str | list[int] | Error] = collections.deque()

    def requests() -> Iterator[dict[str, Any]]:
        """Yields the requests. A bad record becomes an empty prompt, so that every record has an outcome."""
        for index, record in enumerate(records[first:], first):
            try:
                started.append(prompt := _prompt_of(engine, record, args))
            except Error as error:
                started.append(error)
                prompt = []
            own = {name: value for name, value in record.options.items() if name not in TEMPLATE_SETTINGS}
            if args.json_schema is not None and own.get("json_schema", ANY_OBJECT) is ANY_OBJECT:
                own["json_schema"] = args.json_schema
            seed = own.get("seed", None if args.seed is None else args.seed + index)
            for choice in range(_choices_of(record)):
                yield CheckedPrompt(own, prompt=prompt, seed=None if seed is None else seed + choice * SEEDS_APART)

    outcomes = engine.generate_each(requests(), args.max_tokens, args.temperature or 0.0, ignore_eos=args.ignore_eos)
    for index, record in enumerate(records[first:], first):
        choices = [next(outcomes) for _ in range(_choices_of(record))]
        completions = [choice for choice in choices if isinstance(choice, Completion)]
        if isinstance(prompt := started.popleft(), Error):
            yield index, [], prompt
        else:
            yield index, prompt, next((choice for choice in choices if isinstance(choice, Error)), completions)
    next(outcomes, None)  # Exhausting the iterator makes it issue the engine's warnings.
