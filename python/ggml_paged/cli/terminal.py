"""Output for people."""

import re

from rich import box
from rich.console import Console
from rich.table import Table


def printable(text: str) -> str:
    """With control characters spelt out, so that no prompt, answer or file name can steer a terminal."""
    return re.sub(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]", lambda found: f"\\x{ord(found[0]):02x}", text)


def console() -> Console:
    """Prints text as it is, never as markup."""
    out = Console(markup=False, highlight=False, emoji=False)
    if not out.is_terminal:
        out.width = 160
    return out


def table(first: str, *others: str) -> Table:
    """A column of names and columns of figures."""
    result = Table(first, box=box.SIMPLE_HEAD, pad_edge=False)
    for heading in others:
        result.add_column(heading, justify="right")
    return result
