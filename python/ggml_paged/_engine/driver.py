"""Lets many callers share one engine.

A worker thread steps the engine while there is work, and posts each job's events to its caller. A caller only ever
waits for a queue or a lock, so Ctrl-C reaches it at once and never interrupts a step.
"""

import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np

from .._bindings.native import Handle, Struct, call, ffi, int32_array, lib, pointer_to, text_of, to_c, to_dataclass
from .._bindings.scheduler import Result, take_result
from .._errors import Error, InvalidArgumentError, NotFoundError, with_prompt_index
from .answers import read_answer
from .jobs import Job, Logits, Request, StepDone
from .results import EngineInfo, Token

# The worker stays in C for this long, without the GIL, before it looks for new callers.
SLICE_SECONDS = 0.02


def _set_log_level() -> None:
    lib.ggml_paged_engine_set_quiet(os.environ.get("GGML_PAGED_VERBOSE", "0") in ("", "0"))


def measure_pool(model: Path, **params: object) -> tuple[int, bool]:
    """Returns the `kv_tokens` that an engine would choose, and whether it fits the memory. No weight is loaded."""
    _set_log_level()
    tokens, fits = ffi.new("int32_t *"), ffi.new("bool *")
    struct = Struct("engine_params", model_path=os.fsencode(model), **params)
    call("engine_measure", struct.pointer, tokens, fits)
    return tokens[0], fits[0]


def calls_tools(chat_template: str) -> bool:
    """True if llama.cpp can show tools in this template, and parse their calls."""
    _set_log_level()
    result = ffi.new("bool *")
    call("template_calls_tools", to_c("the chat template", chat_template), result)
    return bool(result[0])


class Driver(Handle):
    """Owns the C engine and the worker thread that steps it."""

    _FINALIZERS = ("save", "free")

    def __init__(self, params: Struct) -> None:
        self._jobs: set[Job] = set()
        self._job_of: dict[int, Job] = {}
        self._callers: set[object] = set()
        self._worker: threading.Thread | None = None
        _set_log_level()
        super().__init__("engine", params.pointer)
        info = self._struct("get_info", "engine_info")
        self.info = to_dataclass(
            EngineInfo,
            info,
            description=text_of(info.description),
            chat_template=text_of(info.chat_template) if info.chat_template else None,
            end_tokens=tuple(info.end_tokens[i] for i in range(info.end_token_count)),
            start_token=info.start_token if info.start_token >= 0 else None,
            end_token=info.end_token if info.end_token >= 0 else None,
        )

    def tokenize(self, text: str) -> list[int]:
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None
        tokens = ffi.new("int32_t **")
        with self._locked():
            count = self._value("tokenize", "int32_t", data, len(data), tokens)
            return list(tokens[0][0:count]) if count else []

    def bytes_of(self, tokens: Any) -> bytes:
        array = int32_array(tokens, "tokens")
        text = ffi.new("char **")
        with self._locked():
            size = self._value("detokenize", "size_t", pointer_to(array), len(array), text)
            return bytes(ffi.unpack(text[0], size))

    def detokenize(self, tokens: Any) -> str:
        return self.bytes_of(tokens).decode(errors="replace")

    def apply_template(self, chat: str) -> str:
        """Returns the text of a `chat_request`, without a start token that tokenizing would add."""
        text = ffi.new("char **")
        with self._locked():
            size = self._value("apply_template", "size_t", chat.encode(), text)
            return str(ffi.unpack(text[0], size).decode(errors="replace"))

    def tokenize_chat(self, chat: str) -> list[int]:
        tokens = ffi.new("int32_t **")
        with self._locked():
            count = self._value("tokenize_chat", "int32_t", chat.encode(), tokens)
            return list(tokens[0][0:count]) if count else []

    def start(self, job: Job, submit: Callable[[], None]) -> None:
        """Calls `submit` to fill `job.requests`, and passes the job to the worker.

        The caller must `cancel` the job afterwards, also if this call or the job fails.
        """
        with self._locked():
            if job.cancelled:
                return
            try:
                submit()
            except BaseException:
                self.cancel(job)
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

    def cancel(self, job: Job) -> None:
        """Aborts the requests of the job that have not finished. It is safe to call more than once."""
        job.cancelled = True
        job.step_seen.set()
        if job.requests and all(request.result is not None for request in list(job.requests.values())):
            return
        with suppress(Error), self._locked():  # The engine may be closed.
            self._jobs.discard(job)
            for request in job.requests:
                self._job_of.pop(request, None)
                with suppress(NotFoundError):
                    self._call("abort", request)

    def release(self, kept: list[int]) -> None:
        """Frees the KV of kept requests, and empties the list."""
        while kept:
            with suppress(Error):  # The request may have been evicted already.
                self._call("abort", kept.pop())

    def fail_all(self, error: BaseException) -> None:
        """Cancels every job, and raises `error` in its caller. The lock must be held."""
        self._fail(self._jobs, error)

    @contextmanager
    def _between_calls(self) -> Iterator[None]:
        """Takes the engine's lock. The worker would always win it back, so it pauses while `_callers` is not empty."""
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
            job.step_seen = threading.Event()  # The worker may have held the old event's lock.
        self.fail_all(Error("the call began before the fork, and goes on in the parent process alone"))

    def _fail(self, jobs: Iterable[Job], error: BaseException) -> None:
        for job in list(jobs):
            self.cancel(job)
            job.post(error)

    def _work(self) -> None:
        while True:
            with self._lock:
                if not self._jobs or self._pointer is None:
                    self._worker = None
                    return
                try:
                    lockstep_jobs = self._advance()
                except Exception as error:
                    self.fail_all(error)
                    continue
            for job in lockstep_jobs:
                while not (job.cancelled or job.step_seen.wait(0.1)):
                    pass
            self._give_way_to_callers()

    def _give_way_to_callers(self) -> None:
        for _ in range(20):
            if not self._callers:
                break
            time.sleep(50e-6)

    def _advance(self) -> list[Job]:
        """Runs the engine for a time slice and posts the events. Returns the jobs that are in lockstep."""
        # A stream that the main thread left open would keep the process from exiting.
        if not (main := threading.main_thread()).is_alive():
            self._fail([job for job in self._jobs if job.owner is main], Error("the main thread has ended"))
        jobs = list(self._jobs)
        try:
            self._call("run", 0 if any(job.lockstep for job in jobs) else SLICE_SECONDS)
        except Error as error:
            self._fail_jobs_at_fault(error)
            return []
        self._post_logits()
        to_stream = self._take_tokens()
        while (result := take_result(self)) is not None:
            # A request is unknown if Ctrl-C came after it was submitted and before `start` recorded it.
            if (job := self._job_of.pop(result.request, None)) is not None:
                self._finish(job.requests[result.request], result)
                job.post(job.requests[result.request])
                job.unfinished -= 1
        for job, request, index in to_stream:
            job.post(request.tokens[index])
        for job in jobs:
            if job.lockstep:
                job.step_seen.clear()
                job.post(StepDone())
            if job.unfinished == 0:
                self._jobs.discard(job)
                job.post(None)
        return [job for job in jobs if job.lockstep]

    def _fail_jobs_at_fault(self, error: Error) -> None:
        """Fails the jobs whose requests made the step fail. Raises `error` if no request is at fault."""
        requests = ffi.new("int64_t **")
        count = self._value("get_failed", "int32_t", requests)
        if count == 0:
            raise error
        for request in list(requests[0][0:count]):
            if (job := self._job_of.get(request)) is not None:
                self._fail([job], with_prompt_index(error, job.requests[request].prompt_index))
            with suppress(NotFoundError):  # Failing the request's job has aborted it already.
                self._call("abort", request)

    def _post_logits(self) -> None:
        row = 0
        while (found := self._struct_if_found("get_logits", "logits", row)) is not None:
            row += 1
            if (job := self._job_of.get(found.request)) is not None:
                values = np.frombuffer(ffi.buffer(found.values, 4 * self.info.vocabulary_size), dtype=np.float32)
                job.post(Logits(job.requests[found.request].prompt_index, found.position, values.copy()))

    def _take_tokens(self) -> list[tuple[Job, Request, int]]:
        """Adds the new tokens to their requests. Returns the job, request and index of each token to stream."""
        to_stream = []
        while (found := self._struct_if_found("take_token", "token")) is not None:
            if (job := self._job_of.get(found.request)) is None:
                continue
            request = job.requests[found.request]
            piece = ffi.unpack(found.text, found.text_bytes)
            top = {found.top_tokens[i]: found.top_logprobs[i] for i in range(found.top_count)}
            if found.is_prompt and request.prompt_tokens is not None:
                request.prompt_tokens.append(Token(found.token, piece.decode(errors="replace"), found.logprob, top))
                continue
            text = request.decoder.decode(piece)
            request.tokens.append(Token(found.token, text, *((found.logprob, top) if request.wants_logprobs else ())))
            if job.streams:
                to_stream.append((job, request, len(request.tokens) - 1))
        return to_stream

    def _finish(self, request: Request, result: Result) -> None:
        if request.tokens:
            last = request.tokens[-1]
            text = last.text + request.decoder.decode(b"", final=True)
            request.tokens[-1] = Token(last.token, text, last.logprob, last.top, result.finish_reason)
        request.text = (
            "".join(token.text for token in request.tokens) if request.tokens else self.detokenize(result.tokens)
        )
        request.answer = read_answer(self._struct("get_answer", "answer"), self.info.embedding_size)
        request.result = result
