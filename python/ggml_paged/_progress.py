"""Shows progress on standard error: a bar on a terminal or in a notebook, and a line every few seconds in a log."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_INTERVAL_SECONDS = 10
BAR_DELAY_SECONDS = 1  # A call that is done sooner shows nothing.


def is_interactive() -> bool:
    return "ipykernel" in sys.modules or (sys.stderr is not None and sys.stderr.isatty())


@contextmanager
def progress(label: str, total: int, shows: bool | None = True) -> Iterator[Callable[[float], None]]:
    """Yields a function, which the caller calls with how much of `total` is done.

    shows: with None, progress is shown to a person, but is not written into a log.
    """
    if shows is not False and is_interactive():
        from tqdm import tqdm

        layout = "{l_bar}{bar}| {n:.0f}/{total} [{elapsed}<{remaining}]"
        with tqdm(desc=label, total=total, leave=False, delay=BAR_DELAY_SECONDS, bar_format=layout) as bar:

            def advance(done: float) -> None:
                bar.update(done - bar.n)

            yield advance
    elif shows:
        yield _at_most_every(LOG_INTERVAL_SECONDS, lambda done: print(f"{label}: {done / total:.0%}", file=sys.stderr))
    else:
        yield lambda _: None


def _at_most_every(seconds: float, show: Callable[[float], None]) -> Callable[[float], None]:
    shown = time.monotonic()

    def update(done: float) -> None:
        nonlocal shown
        if time.monotonic() - shown >= seconds:
            shown = time.monotonic()
            show(done)

    return update
