"""Complete a file of prompts, and write one JSON line for each."""

import argparse
import dataclasses
import json
import sys
from contextlib import ExitStack
from pathlib import Path

from .. import Completion, Engine, Error, InvalidArgumentError
from .._progress import progress
from . import options
from .prompt_file import read_prompts


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser)
    parser.add_argument(
        "--prompts",
        required=True,
        metavar="FILE",
        help='one prompt a line, or JSON Lines of {"prompt": text or token ids}; - is standard input',
    )
    options.add_tokens(parser, 128)
    parser.add_argument("--temperature", type=float, default=0.0, metavar="T", help="default: 0, greedy")
    parser.add_argument("--seed", type=int, help="default: a random one")
    parser.add_argument("--ignore-eos", action="store_true", help="go on past the end of text")
    parser.add_argument("-o", "--output", type=Path, metavar="OUT", help="default: standard output")
    parser.add_argument(
        "--kv-tokens", type=options.positive, metavar="N", help="the pool's size (default: from free memory)"
    )
    parser.add_argument("--max-sequences", type=options.positive, metavar="N", help="running at once (default: 64)")
    parser.add_argument("--kv-type", default="f16", metavar="TYPE", help="default: f16")
    parser.add_argument("--store", type=Path, metavar="DIR", help="keep the KV of prefixes there, for later runs")
    parser.add_argument("--no-paged", action="store_true", help="use stock placement and attention")
    parser.add_argument("--exact", action="store_true", help="make each answer independent of the other prompts")
    options.add_threads(parser)
    parser.set_defaults(run=run)


def run(args: argparse.Namespace) -> int:
    prompts = read_prompts(args.prompts)
    with ExitStack() as stack:
        engine = stack.enter_context(
            Engine(
                args.model,
                args.kv_tokens,
                args.max_sequences,
                not args.no_paged,
                exact=args.exact,
                kv_type=args.kv_type,
                threads=args.threads,
                store=args.store,
            )
        )
        if args.output is not None:
            _check_output(args.output, args.prompts)
        completions = _complete(engine, prompts, args)
        out = sys.stdout if args.output is None else stack.enter_context(args.output.open("w", encoding="utf-8"))
        for completion in completions:
            # ASCII alone, so that no control character reaches a terminal raw.
            print(json.dumps(dataclasses.asdict(completion)), file=out)
    return 0


def _check_output(output: Path, prompts: str) -> None:
    """Fails before the work if it cannot be written. What it holds stays until there are results to replace it."""
    if output.is_file() and prompts != "-" and output.samefile(prompts):
        raise InvalidArgumentError(f"{output} is the file of prompts, and would be overwritten: choose another output")
    existed = output.exists()
    output.open("a").close()
    if not existed:
        output.unlink()


def _complete(engine: Engine, prompts: dict[int, str | list[int]], args: argparse.Namespace) -> list[Completion]:
    def on_step() -> None:
        stats = engine.stats()
        finished = len(prompts) - stats.waiting - stats.running
        show(max(stats.generated_tokens, finished * args.max_tokens))

    try:
        with progress("Generating", len(prompts) * args.max_tokens) as show:
            return engine.generate(
                prompts.values(), args.max_tokens, args.temperature, args.ignore_eos, seed=args.seed, on_step=on_step
            )
    except Error as error:
        if error.prompt_index is None:
            raise
        raise type(error)(f"{args.prompts}, line {list(prompts)[error.prompt_index]}: {error}") from None
