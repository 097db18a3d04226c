"""Runs any number of prompts with a bounded number of them under way, and gives each one's outcome in order."""

import itertools
from collections import deque
from collections.abc import Generator, Iterable, Iterator, Mapping
from contextlib import suppress

from .._bindings.prefix import emit_warnings
from .._errors import Error, InvalidArgumentError, UnsupportedError
from .driver import Driver
from .jobs import Event, Job, Request
from .options import Options
from .prompts import Prompt
from .submitter import Submitter

# This many prompts are read at a time. That is the limit of `max_sequences`, so batches stay full.
READ_AHEAD = 1024


def outcomes(
    driver: Driver, submitter: Submitter, prompts: Iterable[Prompt], options: Options, fields: Mapping[str, object]
) -> Generator[Request | Error, None, None]:
    """Yields each prompt's finished request, or the error that refused or ended it. Closing aborts the others."""
    unread = enumerate(prompts)
    pending: deque[tuple[Job, Iterator[Event] | Error]] = deque()

    def start(index: int, prompt: Prompt) -> None:
        job = Job()
        pending.append((job, job.subscribe()))
        try:
            driver.start(job, lambda: submitter.submit_prompt(job, index, prompt, options, 1, dict(fields)))
        except (InvalidArgumentError, UnsupportedError) as error:
            error.prompt_index = index
            pending[-1] = job, error

    submitter.refuse_call_from_callback()
    try:
        while True:
            if len(pending) <= READ_AHEAD and (more := list(itertools.islice(unread, READ_AHEAD))):
                with driver._locked():  # No step runs meanwhile, so the batches are repeatable.
                    for index, prompt in more:
                        start(index, prompt)
            if not pending:
                break
            job, outcome = pending[0]
            if not isinstance(outcome, Error):
                try:
                    list(outcome)
                except Error as error:
                    if error.prompt_index is None:
                        raise
                    outcome = error
            pending.popleft()
            yield outcome if isinstance(outcome, Error) else next(iter(job.requests.values()))
    finally:
        with suppress(Error), driver._locked():  # The engine may be closed.
            for job, _ in pending:
                driver.cancel(job)
    with suppress(Error):
        emit_warnings(driver)
