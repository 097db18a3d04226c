"""Many callers on one engine. A thread steps it while there is work, and posts each caller's news to it.

Callers only ever wait for a queue or a lock, so Ctrl-C reaches them at once and never interrupts a step.
"""

import codecs
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._bindings.native import Handle, ffi, int32_array, pointer_to
from .._bindings.scheduler import FinishReason, Result, take_results
from .._errors import Error, NotFoundError, naming_prompt

# How long the loop stays in C, without the GIL, before it looks for new callers.
SLICE_SECONDS = 0.02


@dataclass(frozen=True)
class Token:
    token: int
    text: str  # that is now certain: whole characters, and nothing that may start a stop string
    logprob: float | None = None  # the model's own, before any sampler
    top: dict[int, float] | None = None  # the likeliest tokens first
    finish_reason: FinishReason | None = None  # on the last


@dataclass
class Request:
    index: int  # of the prompt
    wants_logprobs: bool
    tokens: list[Token] = field(default_factory=list)  # if they are reported
    result: Result | None = None
    text: str = ""
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))


@dataclass(frozen=True)
class Logits:
    index: int
    position: int
    values: NDArray[np.float32]


@dataclass(frozen=True)
class Stepped:
    """The engine waits until this is set."""

    seen: threading.Event


# None: the job is done.
News = Token | Logits | Stepped | BaseException | None


@dataclass(eq=False)
class Job:
    post: Callable[[News], None] = lambda _: None
    streams: bool = False
    lockstep: bool = False
    requests: dict[int, Request] = field(default_factory=dict)
    unfinished: int = 0
    cancelled: bool = False
    owner: threading.Thread = field(default_factory=threading.current_thread)
    seen: threading.Event = field(default_factory=threading.Event)


class Driver(Handle):
    _LAST_CALLS = ("save", "free")

    def __init__(self, *args: object) -> None:
        self._jobs: set[Job] = set()
        self._job_of: dict[int, Job] = {}
        self._callers: set[object] = set()
        self._worker: threading.Thread | None = None
        super().__init__("engine", *args)
        self._vocabulary_size = self._struct("get_info", "engine_info").vocabulary_size

    def detokenize(self, tokens: Any) -> str:
        """Without special tokens. A character that is cut short becomes U+FFFD."""
        array = int32_array(tokens, "tokens")
        text = ffi.new("char **")
        with self._locked():
            size = self._value("detokenize", "size_t", pointer_to(array), len(array), text)
            return str(ffi.unpack(text[0], size).decode(errors="replace"))

    @contextmanager
    def _between_calls(self) -> Iterator[None]:
        """A lock is not fair, so a caller makes itself known, and the worker lets it in."""
        caller = object()
        try:
            self._callers.add(caller)
            with self._lock:
                yield
        finally:
            self._callers.discard(caller)

    def _forget_other_threads(self) -> None:
        self._callers.clear()
        self._worker = None
        for job in self._jobs:
            job.seen = threading.Event()  # The worker may have held the old event's lock.
        self._fail(self._jobs, Error("the call began before the fork, and goes on in the parent process alone"))

    def _start(self, job: Job, submit: Callable[[], None]) -> None:
        """`submit` fills `job.requests`. Whatever happens, the caller must `_cancel` the job in the end."""
        with self._locked():
            if job.cancelled:
                return
            try:
                submit()
            except BaseException:
                self._cancel(job)
                raise
            job.unfinished = len(job.requests)
            if not job.requests:
                job.post(None)
                return
            self._jobs.add(job)
            self._job_of |= dict.fromkeys(job.requests, job)
            if self._worker is None or not self._worker.is_alive():
                self._worker = threading.Thread(target=self._work, name="ggml-paged")
                self._worker.start()

    def _cancel(self, job: Job) -> None:
        job.cancelled = True
        job.seen.set()
        if job.requests and all(request.result is not None for request in list(job.requests.values())):
            return
        with suppress(Error), self._locked():  # the engine may be closed
            self._jobs.discard(job)
            for request in job.requests:
                self._job_of.pop(request, None)
                with suppress(NotFoundError):
                    self._call("abort", request)

    def _fail(self, jobs: Iterable[Job], error: BaseException) -> None:
        for job in list(jobs):
            self._cancel(job)
            job.post(error)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs or self._pointer is None:
                    self._worker = None
                    return
                try:
                    watchers = self._advance()
                except Exception as error:
                    self._fail(self._jobs, error)
                    continue
            for job in watchers:
                while not (job.cancelled or job.seen.wait(0.1)):
                    pass
            for _ in range(20):
                if not self._callers:
                    break
                time.sleep(50e-6)

    def _advance(self) -> list[Job]:
        """Returns the jobs that must see this step before the next."""
        if not (main := threading.main_thread()).is_alive():  # a stream that it left open would hold up the exit
            self._fail([job for job in self._jobs if job.owner is main], Error("the main thread has ended"))
        jobs = list(self._jobs)
        try:
            self._call("run", 0 if any(job.lockstep for job in jobs) else SLICE_SECONDS)
        except Error as error:
            self._fail_those_at_fault(error)
            return []
        self._post_logits()
        fresh = self._take_tokens()
        for result in take_results(self):
            # A request is unknown if Ctrl-C came between its submission and our note of it.
            if (job := self._job_of.pop(result.request, None)) is not None:
                self._finish(job.requests[result.request], result)
                job.unfinished -= 1
        for job, request, index in fresh:
            job.post(request.tokens[index])
        for job in jobs:
            if job.lockstep:
                job.seen.clear()
                job.post(Stepped(job.seen))
            if job.unfinished == 0:
                self._jobs.discard(job)
                job.post(None)
        return [job for job in jobs if job.lockstep]

    def _fail_those_at_fault(self, error: Error) -> None:
        """Raises the error of a step that has failed through no request's fault."""
        requests = ffi.new("int64_t **")
        count = self._value("get_failed", "int32_t", requests)
        if count == 0:
            raise error
        for request in list(requests[0][0:count]):
            if (job := self._job_of.get(request)) is not None:
                self._fail([job], naming_prompt(error, job.requests[request].index))
            with suppress(NotFoundError):  # It has gone with its job, if it had one.
                self._call("abort", request)

    def _post_logits(self) -> None:
        row = 0
        while (found := self._struct_if_found("get_logits", "logits", row)) is not None:
            row += 1
            if (job := self._job_of.get(found.request)) is not None:
                values = np.frombuffer(ffi.buffer(found.values, 4 * self._vocabulary_size), dtype=np.float32)
                job.post(Logits(job.requests[found.request].index, found.position, values.copy()))

    def _take_tokens(self) -> list[tuple[Job, Request, int]]:
        """Returns those to stream."""
        fresh = []
        while (found := self._struct_if_found("take_token", "token")) is not None:
            if (job := self._job_of.get(found.request)) is None:
                continue
            request = job.requests[found.request]
            text = request.decoder.decode(ffi.unpack(found.text, found.text_bytes))
            top = {found.top_tokens[i]: found.top_logprobs[i] for i in range(found.top_count)}
            request.tokens.append(Token(found.token, text, *((found.logprob, top) if request.wants_logprobs else ())))
            if job.streams:
                fresh.append((job, request, len(request.tokens) - 1))
        return fresh

    def _finish(self, request: Request, result: Result) -> None:
        if request.tokens:
            last = request.tokens[-1]
            text = last.text + request.decoder.decode(b"", final=True)
            request.tokens[-1] = Token(last.token, text, last.logprob, last.top, result.finish_reason)
        request.text = (
            "".join(token.text for token in request.tokens) if request.tokens else self.detokenize(result.tokens)
        )
        request.result = result
