"""Shows progress on standard error: a bar on a terminal, and a line every few seconds in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_SECONDS = 10


@contextmanager
def progress(label: str, total: int) -> Iterator[Callable[[float], None]]:
    """Yields a function, which the caller calls with how much of `total` is done."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.markup import escape
        from rich.progress import Progress

        # The bar redraws only on a call, since a thread of its own would take a core from the timed work.
        console = Console(stderr=True, soft_wrap=True)
        with Progress(console=console, transient=True, auto_refresh=False, redirect_stdout=sys.stdout.isatty()) as bar:
            task = bar.add_task(escape(label), total=total)
            yield _at_most_every(0.25, lambda done: bar.update(task, completed=done, refresh=True))
    else:
        yield _at_most_every(LOG_INTERVAL_SECONDS, lambda done: print(f"{label}: {done / total:.0%}", file=sys.stderr))


def _at_most_every(seconds: float, show: Callable[[float], None]) -> Callable[[float], None]:
    shown = time.monotonic()

    def update(done: float) -> None:
        nonlocal shown
        if time.monotonic() - shown >= seconds:
            shown = time.monotonic()
            show(done)

    return update
