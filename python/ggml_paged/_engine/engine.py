"""Generation with a model."""

import dataclasses
import itertools
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._bindings.cache import CacheStats
from .._bindings.native import Struct, int32_array, lib, pointer_to, text_of, to_dataclass
from .._bindings.prefix import pass_on_warnings
from .._errors import Error, InvalidArgumentError, TooLargeError, UnsupportedError
from .._models.resolve import resolve_model
from . import beam
from .beam import Beam
from .chat import Messages, render
from .jobs import Job, Logits, News, Stepped, Token
from .options import Options
from .results import Completion, EngineStats, completions_of
from .submitter import Prompt, Submitter, news_of

OnLogits = Callable[[int, int, NDArray[np.float32]], None]

MAX_BEAMS = 1024

# How many prompts `generate_each` takes at a time. As many as can run at once, so the engine never runs short.
READ_AHEAD = 1024


def _listed(prompts: Iterable[Prompt] | str) -> list[Prompt]:
    return [prompts] if isinstance(prompts, str) else list(prompts)


class Engine(Submitter):
    """A model, a pool of `kv_tokens` and a scheduler that runs up to `max_sequences` (64) at once.

    `model` is anything that `resolve_model` takes. Calls from any number of threads and tasks are batched together.
    docs/python.md describes the arguments. GGML_PAGED_VERBOSE=1 shows llama.cpp's log.
    """

    def __init__(
        self,
        model: str | os.PathLike[str],
        kv_tokens: int | None = None,
        max_sequences: int | None = None,
        paged: bool = True,
        exact: bool = False,
        kv_type: str = "f16",
        threads: int | None = None,
        *,
        block_size: int | None = None,
        batch_tokens: int | None = None,
        flash_attention: bool = True,
        kv_unified: bool = True,
        gpu_layers: int | None = None,
        prefix_cache: bool = True,
        swap_bytes: int = 0,
        store: str | os.PathLike[str] | None = None,
        store_bytes: int | None = None,
        swap_always: bool = False,
    ) -> None:
        params = Struct(
            "engine_params",
            model_path=os.fsencode(resolve_model(model)),
            kv_type=kv_type,
            kv_tokens=kv_tokens,
            max_sequences=max_sequences,
            block_size=block_size,
            batch_tokens=batch_tokens,
            threads=threads,
            paged=bool(paged),
            exact=bool(exact),
            flash_attention=bool(flash_attention),
            kv_unified=bool(kv_unified),
            gpu_layers=gpu_layers,
            prefix_cache=bool(prefix_cache),
            swap_bytes=swap_bytes,
            store_path=None if store is None else os.fsencode(store),
            store_bytes=store_bytes,
            swap_always=bool(swap_always),
        )
        lib.ggml_paged_engine_set_quiet(os.environ.get("GGML_PAGED_VERBOSE", "0") in ("", "0"))
        super().__init__(params.pointer)
        pass_on_warnings(self)

    def generate(
        self,
        prompts: Iterable[Prompt] | str,
        max_tokens: int = 16,
        temperature: float = 0.0,
        ignore_eos: bool = False,
        n: int = 1,
        cache_salt: str | None = None,
        *,
        on_step: Callable[[], None] | None = None,
        on_logits: OnLogits | None = None,
        forced_tokens: Sequence[Sequence[int]] | None = None,
        **options: Any,
    ) -> list[Completion]:
        """`n` completions of each prompt, a string or a list of token ids, as one flat list in the prompts' order.

        If a prompt is refused, none is run. After any exception, Ctrl-C included, its requests are gone and the engine
        is usable.

        options: the other fields of `Options`.
        on_step: called after each batch, when `stats` and `blocks` may be read.
        on_logits: called with (prompt index, position, logits) for every position, and again if it is recomputed. So
            the prompts share no KV, unless `share=True`.
        forced_tokens: for each prompt, `max_tokens` tokens to take in place of the sampled ones.
        """
        listed = _listed(prompts)
        chosen = Options(max_tokens, temperature, ignore_eos, cache_salt, **options)
        if forced_tokens is not None and [len(tokens) for tokens in forced_tokens] != [max_tokens] * len(listed):
            raise InvalidArgumentError(f"forced_tokens must hold {max_tokens} tokens for each of {len(listed)} prompts")

        def fields(index: int) -> dict[str, object]:
            forced = int32_array(forced_tokens[index], "forced_tokens") if forced_tokens else None
            return {"keep_logits": on_logits is not None, "forced_tokens": forced}

        with self._running(listed, chosen, n, fields, lockstep=bool(on_step or on_logits)) as (job, news):
            for item in news:
                if isinstance(item, Logits) and on_logits is not None:
                    on_logits(item.index, item.position, item.values)
                elif isinstance(item, Stepped):
                    if on_step is not None:
                        on_step()
                    item.seen.set()
        return completions_of(job)

    def generate_each(
        self, prompts: Iterable[Prompt] | str, max_tokens: int = 16, temperature: float = 0.0, **options: Any
    ) -> Iterator[Completion | Error]:
        """For each prompt in turn, as soon as it is there: its completion, or the Error that refused or ended it.

        It reads `prompts` as it goes, so they may be endless. Closing the iterator aborts what is under way.
        """
        chosen = Options(max_tokens, temperature, **options)
        unread = enumerate([prompts] if isinstance(prompts, str) else prompts)
        pending: deque[tuple[Job, Iterator[News] | Error]] = deque()

        def start(index: int, prompt: Prompt) -> None:
            job = Job()
            pending.append((job, news_of(job)))
            try:
                self._start(job, lambda: self._submit_prompt(job, index, prompt, chosen, 1, {}))
            except (InvalidArgumentError, UnsupportedError) as error:
                error.prompt_index = index
                pending[-1] = job, error

        self._refuse_callbacks()
        try:
            while True:
                if len(pending) <= READ_AHEAD and (more := list(itertools.islice(unread, READ_AHEAD))):
                    with self._locked():  # so that the batches are the same in every run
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
                yield outcome if isinstance(outcome, Error) else completions_of(job)[0]
        finally:
            with suppress(Error), self._locked():  # the engine may be closed
                for job, _ in pending:
                    self._cancel(job)
        with suppress(Error):
            pass_on_warnings(self)

    def stream(self, prompt: Prompt, max_tokens: int = 16, temperature: float = 0.0, **options: Any) -> Iterator[Token]:
        """The tokens of one completion, as they come. Closing the iterator aborts it."""
        with self._running([prompt], Options(max_tokens, temperature, **options), streams=True) as (_, news):
            yield from (item for item in news if isinstance(item, Token))

    async def agenerate(
        self,
        prompts: Iterable[Prompt] | str,
        max_tokens: int = 16,
        temperature: float = 0.0,
        *,
        n: int = 1,
        **options: Any,
    ) -> list[Completion]:
        """`generate` for asyncio, without the callbacks. Cancelling it aborts its requests."""
        job = Job()
        async for _ in self._async_news(job, _listed(prompts), Options(max_tokens, temperature, **options), n):
            pass
        return completions_of(job)

    def astream(
        self, prompt: Prompt, max_tokens: int = 16, temperature: float = 0.0, **options: Any
    ) -> AsyncIterator[Token]:
        """`stream` for asyncio."""
        return self._async_news(Job(streams=True), [prompt], Options(max_tokens, temperature, **options), 1)

    def chat(self, messages: Messages, max_tokens: int = 256, temperature: float = 0.0, **options: Any) -> Completion:
        """The assistant's next turn. To stream it, or to run many, pass `chat_prompt` to the other methods."""
        if "n" in options:
            raise InvalidArgumentError("chat gives one answer: for n of them, pass chat_prompt(messages) to generate")
        return self.generate([self.chat_prompt(messages)], max_tokens, temperature, **options)[0]

    def chat_prompt(self, messages: Messages) -> list[int]:
        """The messages in the model's own template."""
        if self.info.chat_template is None:
            raise UnsupportedError("this model has no chat template: pass a plain prompt to generate")
        with self._locked():
            info = self._struct("get_info", "engine_info")
            start, end = text_of(info.start_text), text_of(info.end_text)
        text = render(self.info.chat_template, messages, start, end)
        return self._tokenize_prompt(text.removeprefix(start) if info.adds_start else text)

    def beam_search(
        self,
        prompt: Prompt,
        width: int = 4,
        max_tokens: int = 16,
        *,
        length_penalty: float = 1.0,
        ignore_eos: bool = False,
        cache_salt: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> list[Beam]:
        """The `width` likeliest continuations found, by logprob / length ** length_penalty. Beams are forks."""
        if not (1 <= width <= MAX_BEAMS and max_tokens >= 1):
            raise InvalidArgumentError(
                f"width is {width} and max_tokens {max_tokens}: each from 1, width to {MAX_BEAMS}"
            )
        start = self._prompt_tokens(prompt).tolist()
        if len(start) + max_tokens > self.info.max_length:
            raise TooLargeError(f"{len(start)} tokens and {max_tokens} more exceed the engine's {self.info.max_length}")
        options = Options(1, cache_salt=cache_salt, logprobs=width, lora=lora)
        kept: list[int] = []

        def expand(paths: list[beam.Path]) -> list[tuple[int, dict[int, float]]]:
            prompts: list[Prompt] = [start + path.tokens for path in paths]
            with self._running(prompts, options, 1, lambda i: {"keep": True, "parent": paths[i].parent}) as (job, news):
                list(news)
            self._release(kept)
            kept.extend(job.requests)
            return [(key, request.tokens[0].top or {}) for key, request in job.requests.items()]

        ends = () if ignore_eos else self.info.end_tokens
        try:
            paths = beam.search(expand, width, max_tokens, ends, length_penalty)
        finally:
            self._release(kept)
        return [
            Beam(self.detokenize(p.tokens), p.tokens, p.logprob, "stop" if p.tokens[-1] in ends else "length")
            for p in paths
        ]

    def stats(self) -> EngineStats:
        with self._locked():
            cache = to_dataclass(CacheStats, self._struct("get_cache_stats", "cache_stats"))
            scheduler = self._struct("get_scheduler_stats", "scheduler_stats")
            info = self._struct("get_info", "engine_info")
        own = {"op_runs": info.op_runs, "planning_seconds": info.planning_seconds}
        return to_dataclass(EngineStats, scheduler, **own, **dataclasses.asdict(cache))

    def blocks(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """For each block of the pool: a sequence that holds it, or -1; and how many tokens it holds."""
        sequences, tokens = np.empty((2, self.stats().total_blocks), dtype=np.int32)
        self._call("get_blocks", len(sequences), pointer_to(sequences), pointer_to(tokens))
        return sequences, tokens

    def check(self) -> None:
        """Compares the pool with llama.cpp's cells, and raises Error at the first difference."""
        self._call("check")

    def trim(self, evict: bool = False) -> None:
        """Returns the memory of free blocks to the system, and with `evict` that of cached prefixes too."""
        self._call("trim", bool(evict))
        pass_on_warnings(self)

    def save(self) -> None:
        """Writes every known prefix to the store, if there is one. `close` does so too."""
        self._call("save")
        pass_on_warnings(self)

    def close(self) -> None:
        """Calls that are under way raise Error."""
        with suppress(Error), self._locked():  # it may be closed already
            try:
                self._fail(self._jobs, Error("the engine is closed"))
                self.save()
            finally:
                super().close()
