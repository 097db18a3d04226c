"""Turns prompts and options into jobs, and waits for their news."""

import asyncio
import os
import queue
import threading
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from .._bindings.native import Struct, ffi, int32_array, text_of, to_c, to_dataclass
from .._bindings.prefix import pass_on_warnings
from .._errors import Error, InvalidArgumentError, ModelError, TooLargeError, naming_prompt
from .jobs import Driver, Job, News, Request, Token
from .options import Options
from .results import EngineInfo

Prompt = str | Sequence[int] | NDArray[np.integer]

MAX_SAMPLES = 4096


def news_of(job: Job) -> Iterator[News]:
    """Call it before the job starts."""

    def news() -> Iterator[News]:
        while (item := posted.get()) is not None:
            if isinstance(item, BaseException):
                raise item
            yield item

    posted: queue.SimpleQueue[News] = queue.SimpleQueue()
    job.post = posted.put
    return news()


class Submitter(Driver):
    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        info = self._struct("get_info", "engine_info")
        self.info = to_dataclass(
            EngineInfo,
            info,
            description=text_of(info.description),
            chat_template=text_of(info.chat_template) if info.chat_template else None,
            end_tokens=tuple(info.end_tokens[i] for i in range(info.end_token_count)),
        )
        self._adapters: dict[tuple[Path, int, int], int] = {}
        self._in_callbacks: set[int] = set()

    def tokenize(self, text: str) -> list[int]:
        """With the tokens that the model puts around a text. Special tokens written out in `text` are recognised."""
        try:
            data = text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError(f"the text is not valid Unicode: {error}") from None
        tokens = ffi.new("int32_t **")
        with self._locked():
            count = self._value("tokenize", "int32_t", data, len(data), tokens)
            return list(tokens[0][0:count]) if count else []

    def _refuse_callbacks(self) -> None:
        if threading.get_ident() in self._in_callbacks:
            raise Error("generate cannot be called from its own callbacks")

    @contextmanager
    def _running(
        self,
        prompts: list[Prompt],
        options: Options,
        n: int = 1,
        fields: Callable[[int], dict[str, object]] = lambda _: {},
        *,
        streams: bool = False,
        lockstep: bool = False,
    ) -> Iterator[tuple[Job, Iterator[News]]]:
        self._refuse_callbacks()
        thread = threading.get_ident()
        job = Job(streams=streams, lockstep=lockstep)
        news = news_of(job)
        try:
            if lockstep:
                self._in_callbacks.add(thread)
            self._start(job, lambda: self._submit(job, prompts, options, n, fields))
            yield job, news
        finally:
            if lockstep:
                self._in_callbacks.discard(thread)
            self._cancel(job)
        with suppress(Error):
            pass_on_warnings(self)

    async def _async_news(self, job: Job, prompts: list[Prompt], options: Options, n: int) -> AsyncIterator[Token]:
        def post(item: News) -> None:
            with suppress(RuntimeError):  # the loop has closed
                loop.call_soon_threadsafe(posted.put_nowait, item)

        posted: asyncio.Queue[News] = asyncio.Queue()
        loop = asyncio.get_running_loop()
        job.post = post
        try:
            await asyncio.to_thread(self._start, job, lambda: self._submit(job, prompts, options, n, lambda _: {}))
            while (item := await posted.get()) is not None:
                if isinstance(item, BaseException):
                    raise item
                if isinstance(item, Token):
                    yield item
        finally:
            self._cancel(job)
        with suppress(Error):
            await asyncio.to_thread(pass_on_warnings, self)

    def _submit(
        self, job: Job, prompts: list[Prompt], options: Options, n: int, fields: Callable[[int], dict[str, object]]
    ) -> None:
        if not 1 <= n <= MAX_SAMPLES:
            raise InvalidArgumentError(f"n is {n} but must be from 1 to {MAX_SAMPLES}")
        for index, prompt in enumerate(prompts):
            try:
                self._submit_prompt(job, index, prompt, options, n, fields(index))
            except Error as error:
                raise naming_prompt(error, index) from None

    def _submit_prompt(
        self, job: Job, index: int, prompt: Prompt, options: Options, n: int, fields: dict[str, object]
    ) -> None:
        """Its later samples are forks of its first."""
        adapter = None if options.lora is None else self._adapter(Path(options.lora))
        tokens = self._prompt_tokens(prompt)
        own = {"prompt": tokens, "prompt_length": len(tokens), "adapter": adapter, "stream": job.streams} | fields
        for sample in range(n):
            request = Struct("engine_request", **options.fields(index * n + sample), **own)
            key = self._value("submit", "int64_t", request.pointer)
            job.requests[key] = Request(index, options.logprobs is not None)
            own.setdefault("parent", key)

    def _adapter(self, path: Path) -> int:
        try:
            status = path.stat()
        except (OSError, ValueError) as error:
            raise ModelError(f"cannot load the adapter {path}: {error}") from None
        key = (path.resolve(), status.st_mtime_ns, status.st_size)
        if key not in self._adapters:
            self._adapters[key] = self._value("load_adapter", "int32_t", to_c("lora", os.fsencode(path)))
        return self._adapters[key]

    def _release(self, kept: list[int]) -> None:
        while kept:
            with suppress(Error):  # another request may have needed its room
                self._call("abort", kept.pop())

    def _prompt_tokens(self, prompt: Prompt) -> NDArray[np.int32]:
        if isinstance(prompt, str):
            # Some tokenizers would turn it into a lone start token.
            return int32_array(self._tokenize_prompt(prompt) if prompt else [], "the prompt")
        if not isinstance(prompt, Sequence | np.ndarray) or isinstance(prompt, bytes):
            raise InvalidArgumentError(f"a prompt is a string or a list of token ids, not {type(prompt).__name__}")
        return int32_array(prompt, "the prompt")

    def _tokenize_prompt(self, text: str) -> list[int]:
        limit = self.info.max_prompt_bytes
        if self.info.has_tokenizer and len(text[: limit + 1].encode(errors="replace")) > limit:
            raise TooLargeError(
                f"a prompt of {len(text):,} characters cannot fit the {self.info.max_length:,} tokens that the pool "
                "and the model's context allow: shorten it"
            )
        return self.tokenize(text)
