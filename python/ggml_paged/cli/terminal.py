"""Prints messages and tables for a person at a terminal."""

import re
import sys

from rich import box
from rich.console import Console
from rich.table import Table


def printable(text: str) -> str:
    """Escapes control characters, so that no prompt, answer or file name can control the terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def say(message: str) -> None:
    """Prints a message on standard error, after the command's name."""
    print(f"ggml-paged: {message}", file=sys.stderr, flush=True)


def console() -> Console:
    """Returns a console that prints text as it is, never as markup."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = 160
    return out


def table(first: str, *others: str) -> Table:
    """Returns a table with a column of names, and right-aligned columns of figures."""
    result = Table(first, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in others:
        result.add_column(heading, justify="right")
    return result
