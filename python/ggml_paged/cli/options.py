"""Options that several commands take."""

import argparse
import math

EXIT_ERROR = 2
MODEL_HELP = "a GGUF file or a Hugging Face name"


def positive(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) < 2**31:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from 1 to {2**31 - 1:,}")
    return int(text)


def not_negative(text: str) -> float:
    if not 0 <= float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text!r} is not a number of 0 or more")
    return float(text)


def add_model(parser: argparse.ArgumentParser, default: str | None = None) -> None:
    parser.add_argument(
        "-m",
        "--model",
        default=default,
        required=default is None,
        help=MODEL_HELP + (f" (default: {default})" if default else ""),
    )


def add_threads(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-t", "--threads", type=positive, help="CPU threads (default: one per core)")


def add_tokens(parser: argparse.ArgumentParser, default: int) -> None:
    parser.add_argument(
        "-n", "--max-tokens", type=positive, default=default, metavar="TOKENS", help=f"new tokens (default: {default})"
    )


def add_json(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the full result as JSON")
