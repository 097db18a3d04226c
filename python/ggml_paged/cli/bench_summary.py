"""Runs `ggml-paged bench` with no kind, and prints its result as Markdown for a bug report."""

import argparse
import json

from .. import resolve_model
from .._bench import SMALL_MODEL, Figures
from .._bench.summary import time_summary
from .._models.inventory import last_model
from . import options
from .terminal import printable, say

SECONDS = 120


def configure(parser: argparse.ArgumentParser) -> None:
    """The options have names of their own, since a kind's defaults would replace them."""
    group = parser.add_argument_group("with no KIND, what the flag gains on your model and this machine")
    group.add_argument(
        "-m",
        "--model",
        dest="summary_model",
        metavar="MODEL",
        help=f"{options.MODEL_HELP} (default: the last that serve or generate ran, or else {SMALL_MODEL})",
    )
    group.add_argument("-t", "--threads", dest="summary_threads", type=options.positive, metavar="N")
    group.add_argument("--seconds", type=options.positive, metavar="N", help=f"about how long (default: {SECONDS})")
    group.add_argument("--json", dest="summary_json", action="store_true", help="print the full result as JSON")


def has_options(args: argparse.Namespace) -> bool:
    return bool(args.summary_model or args.summary_threads or args.seconds or args.summary_json)


def _code(text: str) -> str:
    return f"`{printable(' '.join(text.replace('`', ' ').split()))}`"


def as_markdown(result: Figures) -> str:
    rows = [
        "| {row} | {stock:.1f} | `{best_mode}` | {paged:.1f} | **{ratio:.2f}** "
        "| {lowest_ratio:.2f} to {highest_ratio:.2f} |".format(**row)
        for row in result["rows"]
    ]
    threads = f", -t {result['threads']}" if result["threads"] else ""
    rounds = f"the median of {result['rounds']} rounds" if result["rounds"] > 1 else "one round, as time allowed"
    return "\n".join(
        [
            "| Tokens a second | Stock | Its best mode | `--kv-paged` | Times stock | Range |",
            "|---|--:|---|--:|--:|--:|",
            *rows,
            "",
            f"- Model: {_code(result['model'])}",
            f"- Machine: {result['processor']}, {result['cpus']} CPUs{threads}, {result['system']}",
            f"- ggml-paged: {result['description']}",
            f"- Method: llama-batched-bench, {rounds}. The gains from drafts and cached prompts are not counted.",
        ]
    )


def run(args: argparse.Namespace) -> int:
    given = args.summary_model
    model = resolve_model(given) if given is not None else last_model() or resolve_model(SMALL_MODEL)
    seconds = args.seconds or SECONDS
    say(f"timing {printable(model.name)} for about {seconds} seconds; -m chooses another model")
    result = time_summary(model, seconds, args.summary_threads)
    print(json.dumps(result) if args.summary_json else as_markdown(result))
    return 0
