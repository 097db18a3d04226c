"""Complete a file of prompts, and write one JSON line for each."""

import argparse
import dataclasses
import signal
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from .. import Completion, Engine, Error, InvalidArgumentError, resolve_model
from .._progress import progress
from . import options
from .prompt_file import Chat, Line, digest_of, read_prompts
from .result_file import ResultFile
from .terminal import printable, say

MAX_ERRORS_SHOWN = 20


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--prompts",
        required=True,
        metavar="FILE",
        help='one prompt a line, or JSON Lines of {"prompt": ...} or {"messages": [...]}; - is standard input',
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


def run(args: argparse.Namespace) -> int:
    if args.resume and args.output is None:
        raise InvalidArgumentError("--resume needs -o, the file of the results so far")
    if args.output and args.output.is_file() and args.prompts != "-" and args.output.samefile(args.prompts):
        raise InvalidArgumentError(f"{args.output} is the file of prompts, and would be overwritten: choose another")
    if args.store:  # Unwinding closes the engine, which writes the store.
        signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    lines = read_prompts(args.prompts)
    model = resolve_model(args.model)
    task = {} if args.output is None else _task(model, lines, args)
    with closing(ResultFile(args.output, task)) as results:
        if args.resume:
            results.resume(len(lines))
        try:
            if results.count < len(lines):
                _complete(model, lines, results, args)
        except KeyboardInterrupt:
            if results.is_resumable:
                say(f"{results.count:,} of {len(lines):,} are done: --resume goes on")
            raise
        results.finish()
    if results.errors:
        raise InvalidArgumentError(f"{results.errors:,} of {len(lines):,} prompts were refused")
    return 0


def _task(model: Path, lines: list[Line], args: argparse.Namespace) -> dict[str, object]:
    """Returns what must be the same for --resume to continue an output file."""
    sampling = {name: getattr(args, name) for name in ("max_tokens", "temperature", "seed", "ignore_eos")}
    return sampling | {"model": model.name, "prompts": digest_of(lines)}


def _complete(model: Path, lines: list[Line], results: ResultFile, args: argparse.Namespace) -> None:
    settings = {name: getattr(args, name) for name in ("exact", "kv_type", "threads", "store")}
    with (
        Engine(model, args.kv_tokens, args.max_sequences, not args.no_paged, **settings) as engine,
        progress("Generating", len(lines)) as show,
    ):
        first = results.count
        for index, outcome in enumerate(_outcomes(engine, lines, first, args), first):
            if isinstance(outcome, Completion):
                results.add(dataclasses.replace(outcome, index=index))
            else:
                cause = f"line {lines[index].number}: {outcome}"
                if results.errors < MAX_ERRORS_SHOWN:
                    say(printable(f"{args.prompts}, {cause}"))
                results.add_error(cause)
            show(index + 1)


def _outcomes(engine: Engine, lines: list[Line], first: int, args: argparse.Namespace) -> Iterator[Completion | Error]:
    faults: dict[int, Error] = {}

    def prompt_of(index: int, line: Line) -> str | list[int]:
        """A bad line stays in the list as an empty prompt, so that the seeds of the others do not depend on it."""
        try:
            if isinstance(line.content, Error):
                raise line.content
            return engine.chat_prompt(line.content.messages) if isinstance(line.content, Chat) else line.content
        except Error as error:
            faults[index] = error
            return []

    prompts = (prompt_of(index, line) for index, line in enumerate(lines[first:]))
    seed = None if args.seed is None else args.seed + first
    outcomes = engine.generate_each(prompts, args.max_tokens, args.temperature, ignore_eos=args.ignore_eos, seed=seed)
    return (faults.pop(index, outcome) for index, outcome in enumerate(outcomes))
