"""Complete a file of prompts, and write one JSON line for each."""

import argparse
import collections
import json
import signal
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path
from typing import Any

from .. import Completion, Engine, Error, InvalidArgumentError, resolve_model
from .._batches import answers
from .._batches.prompt_file import FORMATS, MAX_PROMPTS, digest_of, read_as_format_1, read_prompts
from .._batches.records import Chat, Record
from .._batches.result_file import NOTE_FORMAT, ResultFile, read_note
from .._engine.chat import TEMPLATE_SETTINGS
from .._progress import progress
from . import options
from .terminal import printable, say

MAX_ERRORS_SHOWN = 20

# The seeds of a record's choices are this far apart, so that none is the seed of another record.
SEEDS_APART = MAX_PROMPTS


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--prompts",
        required=True,
        metavar="FILE",
        help="one prompt a line, JSON (Lines), an OpenAI batch file, ShareGPT, CSV or TSV; - is standard input",
    )
    parser.add_argument("--format", choices=FORMATS, help="default: by the file's name and content")
    parser.add_argument("--column", metavar="NAME", help="the column or field that holds the prompts (default: prompt)")
    parser.add_argument("--chat", action="store_true", help="send each text prompt as a user's message in a chat")
    parser.add_argument("--system", metavar="TEXT", help="--chat, with this system message")
    parser.add_argument(
        "--json-schema",
        type=_schema,
        metavar="SCHEMA",
        help="make the answers follow this JSON schema, or that in @FILE",
    )
    options.add_tokens(parser, 128)
    parser.add_argument("--temperature", type=options.not_negative, default=0.0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--seed", type=int, help="default: a random one")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end of text")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="default: standard output")
    parser.add_argument("--resume", action="store_true", help="keep the results in OUT, and run the remaining prompts")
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


def run(args: argparse.Namespace) -> int:
    if args.resume and args.output is None:
        raise InvalidArgumentError("--resume needs -o, the file of the results so far")
    if args.output and args.output.is_file() and args.prompts != "-" and args.output.samefile(args.prompts):
        raise InvalidArgumentError(f"{args.output} is the file of prompts, and would be overwritten: choose another")
    if args.store:  # Unwinding closes the engine, which writes the store.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    note = read_note(args.output) if args.resume and args.output.is_file() else None
    note_format = 1 if note is not None and note.get("format") == 1 else NOTE_FORMAT
    records = (
        read_as_format_1(args.prompts) if note_format == 1 else read_prompts(args.prompts, args.format, args.column)
    )
    model = resolve_model(args.model)
    task = {} if args.output is None else {"format": note_format} | _task(model, records, args)
    with closing(ResultFile(args.output, task)) as results:
        if args.resume:
            results.resume(len(records))
        try:
            if results.count < len(records):
                _complete(model, records, results, args)
        except KeyboardInterrupt:
            if results.is_resumable:
                say(f"{results.count:,} of {len(records):,} are done: --resume goes on")
            raise
        results.finish()
    if results.errors:
        raise InvalidArgumentError(f"{results.errors:,} of {len(records):,} prompts were refused")
    return 0


def _task(model: Path, records: list[Record], args: argparse.Namespace) -> dict[str, object]:
    """Returns what must be the same for --resume to continue an output file."""
    sampling = {name: getattr(args, name) for name in ("max_tokens", "temperature", "seed", "ignore_eos")}
    sampling |= {name: getattr(args, name) or None for name in ("chat", "system", "json_schema")}
    return sampling | {"model": model.name, "prompts": digest_of(records)}


def _complete(model: Path, records: list[Record], results: ResultFile, args: argparse.Namespace) -> None:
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
                results.add_failure(answers.failure(index, records[index], cause))
            else:
                results.add(answers.success(index, records[index], outcome, prompt, engine, model.name))
            show(index + 1)


def _prompt_of(engine: Engine, record: Record, args: argparse.Namespace) -> str | list[int]:
    content = record.content
    if isinstance(content, Error):
        raise content
    if isinstance(content, str) and content and (args.chat or args.system):
        system = [{"role": "system", "content": args.system}] if args.system else []
        content = Chat([*system, {"role": "user", "content": content}])
    settings = {name: value for name, value in record.options.items() if name in TEMPLATE_SETTINGS}
    return engine.chat_prompt(content.messages, **settings) if isinstance(content, Chat) else content


def _choices_of(record: Record) -> int:
    return record.call.choices if record.call else 1


def _outcomes(
    engine: Engine, records: list[Record], first: int, args: argparse.Namespace
) -> Iterator[tuple[int, str | list[int], list[Completion] | Error]]:
    """Yields the index, the prompt and the completions or error of each record from `first` on."""
    started: collections.deque[str | list[int] | Error] = collections.deque()

    def requests() -> Iterator[dict[str, Any]]:
        """A bad record goes in as an empty prompt, so that each record has an outcome. No seed depends on `first`."""
        for index, record in enumerate(records[first:], first):
            try:
                started.append(prompt := _prompt_of(engine, record, args))
            except Error as error:
                started.append(error)
                prompt = []
            own = {name: value for name, value in record.options.items() if name not in TEMPLATE_SETTINGS}
            if "grammar" not in own:
                own.setdefault("json_schema", args.json_schema)
            seed = own.get("seed", None if args.seed is None else args.seed + index)
            for choice in range(_choices_of(record)):
                yield own | {"prompt": prompt, "seed": None if seed is None else seed + choice * SEEDS_APART}

    outcomes = engine.generate_each(requests(), args.max_tokens, args.temperature, ignore_eos=args.ignore_eos)
    for index, record in enumerate(records[first:], first):
        choices = [next(outcomes) for _ in range(_choices_of(record))]
        completions = [choice for choice in choices if isinstance(choice, Completion)]
        if isinstance(prompt := started.popleft(), Error):
            yield index, [], prompt
        else:
            yield index, prompt, next((choice for choice in choices if isinstance(choice, Error)), completions)
    next(outcomes, None)  # The iterator gives the engine's warnings as it ends.
