"""Turns prompts and options into the requests of a job, and waits for the job's events."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._bindings.native import Struct, int32_array, to_c
from .._bindings.prefix import emit_warnings, take_warnings, warn
from .._errors import Error, InvalidArgumentError, ModelError, TooLargeError, UnsupportedError, with_prompt_index
from .chat import CHAT_SETTINGS, ChatRequest, chat_request
from .driver import Driver
from .jobs import Event, Job, Request
from .options import Options
from .prompts import Prompt, refuse_data_as_options
from .results import Token

# Given a prompt's index, returns more fields of its ggml_paged_engine_request.
ExtraFields = Callable[[int], dict[str, object]]

MAX_SAMPLES = 4096


class Submitter:
    """Checks and tokenizes prompts, loads the adapters and the projector that they need, and submits them."""

    def __init__(self, driver: Driver, projector: Path | None) -> None:
        self._driver = driver
        self._projector = projector
        self._has_loaded_projector = False
        self._adapters: dict[tuple[Path, int, int], int] = {}
        self._threads_in_callbacks: set[int] = set()

    def refuse_call_from_callback(self) -> None:
        """Raises an error inside a callback. The worker waits for the callback, so a new job would never finish."""
        if threading.get_ident() in self._threads_in_callbacks:
            raise Error("generate cannot be called from its own callbacks")

    @contextmanager
    def running(self, job: Job, submit: Callable[[], None]) -> Iterator[Iterator[Event]]:
        """Calls `Driver.start`, and yields the job's events. Leaving the block aborts what has not finished."""
        self.refuse_call_from_callback()
        thread = threading.get_ident()
        events = job.subscribe()
        try:
            if job.lockstep:
                self._threads_in_callbacks.add(thread)
            self._driver.start(job, submit)
            yield events
        finally:
            if job.lockstep:
                self._threads_in_callbacks.discard(thread)
            self._driver.cancel(job)
        with suppress(Error):
            emit_warnings(self._driver)

    async def run_async(self, job: Job, prompts: list[Prompt], options: Options, n: int) -> AsyncIterator[Token]:
        """Runs the job without blocking the event loop, and yields its tokens if it streams."""

        def post(event: Event) -> None:
            with suppress(RuntimeError):  # The event loop may have closed.
                loop.call_soon_threadsafe(posted.put_nowait, event)

        posted: asyncio.Queue[Event] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        job.post = post
        try:
            await asyncio.to_thread(self._driver.start, job, lambda: self.submit(job, prompts, options, n))
            while (event := await posted.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                if isinstance(event, Token):
                    yield event
        finally:
            self._driver.cancel(job)
        with suppress(Error):
            warn(await asyncio.to_thread(take_warnings, self._driver))

    def submit(
        self, job: Job, prompts: list[Prompt], options: Options, n: int, fields: ExtraFields | None = None
    ) -> None:
        if not 1 <= n <= MAX_SAMPLES:
            raise InvalidArgumentError(f"n is {n} but must be from 1 to {MAX_SAMPLES}")
        for index, prompt in enumerate(prompts):
            try:
                self.submit_prompt(job, index, prompt, options, n, fields(index) if fields else {})
            except Error as error:
                raise with_prompt_index(error, index) from None

    def submit_prompt(
        self, job: Job, index: int, prompt: Prompt, options: Options, n: int, fields: dict[str, object]
    ) -> None:
        """Submits `n` requests for the prompt. The later requests are forks of the first, and share its KV."""
        first_sample = index * n
        chat = None
        if isinstance(prompt, Mapping):
            refuse_data_as_options(prompt)
            own = dict(prompt)
            if "messages" in own and "prompt" not in own:
                settings = {name: own.pop(name) for name in CHAT_SETTINGS if name in own}
                chat = chat_request(self._driver.info, own.pop("messages"), settings)
            prompt = own.pop("prompt", None)
            options = options.overridden(own)
            first_sample = 0 if "seed" in own else first_sample
        common = self._prompt_fields(prompt) if chat is None else self._chat_fields(chat)
        adapter = None if options.lora is None else self._adapter(Path(options.lora))
        common |= {"adapter": adapter, "stream": job.streams} | fields
        if options.prediction is not None:
            try:
                prediction = self.prompt_tokens(options.prediction)
            except Error as error:
                raise type(error)(f"the prediction is read as a prompt is, and {error}") from None
            common |= {"prediction": prediction, "prediction_length": len(prediction)}
        if options.max_tokens is None:
            common |= {"max_tokens": self._driver.info.max_length, "clips_max_tokens": True}
        scored: list[Token] | None = None if options.prompt_logprobs is None else []
        for sample in range(n):
            request = Struct("engine_request", **options.fields(first_sample + sample) | common)
            request_id = self._driver._value("submit", "int64_t", request.pointer)
            job.requests[request_id] = Request(index, options.logprobs is not None, scored, options.json_schema)
            common.setdefault("parent", request_id)
            common["prompt_logprobs"] = None  # The first request scores the prompt for all.

    def _prompt_fields(self, prompt: object) -> dict[str, object]:
        tokens = self.prompt_tokens(prompt)
        return {"prompt": tokens, "prompt_length": len(tokens)}

    def _chat_fields(self, chat: ChatRequest) -> dict[str, object]:
        """The projector is loaded for the first image, so that it takes no memory in a job of text."""
        if chat.images and not self._has_loaded_projector:
            if self._projector is None:
                raise UnsupportedError(
                    "this model came with no vision projector: name its file as Engine(..., mmproj=)"
                )
            self._driver._call("load_projector", to_c("mmproj", os.fsencode(self._projector)))
            self._has_loaded_projector = True
        return chat.fields()

    def _adapter(self, path: Path) -> int:
        """Returns the id of a LoRA adapter. Its file is loaded on first use, and again if it has changed."""
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the adapter {path}: {error}") from None
        key = (path.resolve(), status.st_mtime_ns, status.st_size)
        if key not in self._adapters:
            self._adapters[key] = self._driver._value("load_adapter", "int32_t", to_c("lora", os.fsencode(path)))
        return self._adapters[key]

    def prompt_tokens(self, prompt: object) -> NDArray[np.int32]:
        if isinstance(prompt, str):
            # Some tokenizers would turn an empty string into a lone start token.
            return int32_array(self.tokenize_prompt(prompt) if prompt else [], "the prompt")
        if not isinstance(prompt, Sequence | np.ndarray) or isinstance(prompt, bytes):
            raise InvalidArgumentError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
        return int32_array(prompt, "the prompt")

    def tokenize_prompt(self, text: str) -> list[int]:
        info = self._driver.info
        if info.has_tokenizer and _has_more_bytes_than(text, info.max_prompt_bytes):
            raise TooLargeError(
                f"a prompt of {len(text):,} characters cannot fit the {info.max_length:,} tokens that the pool "
                "and the model's context allow: shorten it"
            )
        return self._driver.tokenize(text)


def _has_more_bytes_than(text: str, limit: int) -> bool:
    """True if the text has over `limit` bytes of UTF-8. It encodes as little as it can: a character is 1 to 4 bytes."""
    return 4 * len(text) > limit and len(text[: limit + 1].encode(errors="replace")) > limit
