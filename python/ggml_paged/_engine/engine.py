"""`Engine`, the public class that generates text with a model."""

import dataclasses
import functools
import itertools
import os
from collections import deque
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from types import TracebackType
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray

from .._bindings.cache import CacheStats
from .._bindings.native import Struct, int32_array, pointer_to, to_dataclass
from .._bindings.prefix import emit_warnings
from .._errors import Error, InvalidArgumentError, TooLargeError, UnsupportedError
from .._models.resolve import resolve_model
from . import beam, scoring
from .beam import Beam
from .chat import TEMPLATE_SETTINGS, Messages, chat_request
from .driver import Driver
from .jobs import Event, Job, Logits, StepDone
from .options import Options
from .prompts import Prompt, Text, each_prompt
from .results import Completion, EngineStats, Score, Token
from .submitter import Submitter

E = TypeVar("E", bound="Engine")
OnLogits = Callable[[int, int, NDArray[np.float32]], None]

MAX_BEAMS = 1024

# `generate_each` reads this many prompts at a time. That is the limit of `max_sequences`, so batches stay full.
READ_AHEAD = 1024


class Engine:
    """Generates text with a model, by continuous batching over a paged KV cache.

    Calls from any number of threads and tasks are batched together. The engine is a context manager, and its attribute
    `info` is an `EngineInfo`. Set GGML_PAGED_VERBOSE=1 to see llama.cpp's log.

    model: a GGUF file, a Hugging Face name, or anything else that `resolve_model` takes.
    kv_tokens: the size of the KV pool, which is rounded up to whole blocks. By default it is chosen from the free
        memory.
    max_sequences: how many requests may run at once, 64 by default. Any number may wait.
    paged: False runs llama.cpp's own placement and attention under the same scheduler.
    exact: makes a request's logits the same bits in any batch (batch invariance).
    kv_type: the ggml type of the KV cache, such as "f16", "bf16", "q8_0" or "q4_0".
    threads: by default there is a thread for each physical core.
    block_size: the tokens in a block, a power of two up to 256. The default is 16.
    batch_tokens: the most tokens in a step, beyond which prefill is chunked. The default is 512, or twice
        `max_sequences` if that is more.
    flash_attention, kv_unified: llama.cpp's `-fa` and `-kvu`, for an engine that is not paged.
    gpu_layers: llama.cpp's `-ngl`. By default all layers go to the GPU, if there is one.
    prefix_cache: whether requests share the KV of equal prefixes.
    swap_bytes: how much host memory evicted blocks may be swapped out to.
    store, store_bytes: a folder that keeps the KV of prefixes for later runs, and the most that it may hold.
    swap_always: swaps even where recomputing would be faster.
    snapshot_bytes: the most host memory for snapshots of sliding-window and recurrent state. By default there is room
        for three for each of `max_sequences`, within a quarter of the memory that the weights and the pool leave.
    target_tbt: a target for the time between tokens, in seconds, which limits the prefill in a step while requests
        decode; 0 sets none. The default is derived from measured step times, and applies only to streams.
    on_demand: takes a CUDA GPU's memory for the pool as it is needed. Requests wait while another program has it.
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
        snapshot_bytes: int | None = None,
        target_tbt: float | None = None,
        on_demand: bool = False,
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
            snapshot_bytes=snapshot_bytes,
            target_tbt=target_tbt,
            on_demand=bool(on_demand),
        )
        self._driver = Driver(params)
        self._submitter = Submitter(self._driver)
        self.info = self._driver.info
        emit_warnings(self._driver)

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    def generate(
        self,
        prompts: Iterable[Prompt] | str,
        max_tokens: int | None = 16,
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
        """Returns `n` completions of each prompt, as one flat list in the prompts' order.

        If a prompt is refused, no prompt is run. After any exception, Ctrl-C included, the call's requests are gone and
        the engine is still usable.

        prompts: each is a string or a list of token ids. A lone string is one prompt. A mapping such as
            {"prompt": "Hello", "max_tokens": 3} gives a prompt options of its own.
        max_tokens: the most tokens to generate for each completion. With None, the context or the pool is the limit.
        temperature: 0 is greedy.
        ignore_eos: goes on past the end-of-text token.
        cache_salt: requests share KV only if their salts are equal.
        on_step: is called after each step, and may read `stats` and `blocks`.
        on_logits: is called with (prompt index, position, logits) for every position, and again if the position is
            recomputed. A cache hit gives no logits, so the prompts then share no KV, unless `share=True`.
        forced_tokens: has, for each prompt, `max_tokens` tokens to take in place of the sampled tokens (teacher
            forcing).
        options: seed, top_k, top_p, min_p, typical_p, repeat_penalty, frequency_penalty, presence_penalty,
            penalty_window, logit_bias, grammar, json_schema, stop, stop_token_ids, min_tokens, logprobs,
            prompt_logprobs, lora, lora_scale, priority, draft_tokens, prediction and share.
            docs/python.md describes each.
        """
        listed = list(each_prompt(prompts))
        chosen = Options(max_tokens, temperature, ignore_eos, cache_salt, **options)
        if forced_tokens is not None and any(isinstance(p, Mapping) and "max_tokens" in p for p in listed):
            raise InvalidArgumentError("with forced_tokens, a prompt cannot have a max_tokens of its own")
        if forced_tokens is not None and [len(tokens) for tokens in forced_tokens] != [max_tokens] * len(listed):
            raise InvalidArgumentError(f"forced_tokens must hold {max_tokens} tokens for each of {len(listed)} prompts")

        def fields(index: int) -> dict[str, object]:
            forced = int32_array(forced_tokens[index], "forced_tokens") if forced_tokens else None
            return {"keep_logits": on_logits is not None, "forced_tokens": forced}

        job = Job(lockstep=bool(on_step or on_logits))
        with self._submitter.running(job, lambda: self._submitter.submit(job, listed, chosen, n, fields)) as events:
            for event in events:
                if isinstance(event, Logits) and on_logits is not None:
                    on_logits(event.prompt_index, event.position, event.values)
                elif isinstance(event, StepDone):
                    if on_step is not None:
                        on_step()
                    job.step_seen.set()
        return job.completions()

    def generate_each(
        self, prompts: Iterable[Prompt] | str, max_tokens: int | None = 16, temperature: float = 0.0, **options: Any
    ) -> Iterator[Completion | Error]:
        """Yields each prompt's `Completion`, or the `Error` that refused or ended it, in order and as soon as it can.

        The prompts are read as they are needed, so they may be endless. Closing the iterator aborts the requests that
        are under way. `options` are as in `generate`.
        """
        chosen = Options(max_tokens, temperature, **options)
        unread = enumerate(each_prompt(prompts))
        pending: deque[tuple[Job, Iterator[Event] | Error]] = deque()

        def start(index: int, prompt: Prompt) -> None:
            job = Job()
            pending.append((job, job.subscribe()))
            try:
                self._driver.start(job, lambda: self._submitter.submit_prompt(job, index, prompt, chosen, 1, {}))
            except (InvalidArgumentError, UnsupportedError) as error:
                error.prompt_index = index
                pending[-1] = job, error

        self._submitter.refuse_call_from_callback()
        try:
            while True:
                if len(pending) <= READ_AHEAD and (more := list(itertools.islice(unread, READ_AHEAD))):
                    with self._driver._locked():  # No step runs meanwhile, so the batches are repeatable.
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
                yield outcome if isinstance(outcome, Error) else job.completions()[0]
        finally:
            with suppress(Error), self._driver._locked():  # The engine may be closed.
                for job, _ in pending:
                    self._driver.cancel(job)
        with suppress(Error):
            emit_warnings(self._driver)

    def stream(
        self, prompt: Prompt, max_tokens: int | None = 16, temperature: float = 0.0, **options: Any
    ) -> Iterator[Token]:
        """Yields the tokens of one completion as they are generated.

        Closing the iterator aborts the request. `options` are as in `generate`.
        """
        job, chosen = Job(streams=True), Options(max_tokens, temperature, **options)
        with self._submitter.running(job, lambda: self._submitter.submit(job, [prompt], chosen, 1)) as events:
            yield from (event for event in events if isinstance(event, Token))

    async def agenerate(
        self,
        prompts: Iterable[Prompt] | str,
        max_tokens: int | None = 16,
        temperature: float = 0.0,
        *,
        n: int = 1,
        **options: Any,
    ) -> list[Completion]:
        """Does what `generate` does, for asyncio and without the callbacks. Cancelling aborts the requests."""
        job, listed = Job(), list(each_prompt(prompts))
        async for _ in self._submitter.run_async(job, listed, Options(max_tokens, temperature, **options), n):
            pass
        return job.completions()

    def astream(
        self, prompt: Prompt, max_tokens: int | None = 16, temperature: float = 0.0, **options: Any
    ) -> AsyncIterator[Token]:
        """Does what `stream` does, for asyncio. Cancelling aborts the request."""
        return self._submitter.run_async(Job(streams=True), [prompt], Options(max_tokens, temperature, **options), 1)

    def chat(
        self, messages: Messages, max_tokens: int | None = 256, temperature: float = 0.0, **options: Any
    ) -> Completion:
        """Returns the assistant's reply to `messages`, such as [{"role": "user", "content": "Hello"}].

        `options` are those of `chat_prompt` and `generate`. To stream a reply, or to run many chats, pass
        `chat_prompt(messages)` to the other methods.
        """
        if "n" in options:
            raise InvalidArgumentError("chat gives one answer: for n of them, pass chat_prompt(messages) to generate")
        settings = {name: options.pop(name) for name in TEMPLATE_SETTINGS if name in options}
        return self.generate([self.chat_prompt(messages, **settings)], max_tokens, temperature, **options)[0]

    def chat_prompt(
        self,
        messages: Messages,
        *,
        tools: Sequence[Mapping[str, Any]] | None = None,
        chat_template_kwargs: Mapping[str, Any] | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool | None = None,
    ) -> list[int]:
        """Returns the tokens of `messages` in the model's own chat template, up to where the reply begins.

        The tokens are those that llama-server makes for the fields of the same names, except that a special token
        written in a message is tokenized as plain text. If the last message is the assistant's, the reply continues it.

        tools: the functions that the model may call, in OpenAI's format. The template must be able to show them.
        chat_template_kwargs: more variables for the template, such as {"enable_thinking": False}.
        add_generation_prompt: False leaves out the start of the reply.
        continue_final_message: True makes it an error if the last message is not the assistant's.
        """
        values = (tools, chat_template_kwargs, add_generation_prompt, continue_final_message)
        settings = {name: value for name, value in zip(TEMPLATE_SETTINGS, values, strict=True) if value is not None}
        return self._driver.tokenize_chat(chat_request(self.info, messages, settings))

    def score(self, pairs: Iterable[tuple[Text, Text]], **options: Any) -> list[Score]:
        """Returns how likely each continuation is after its context, for pairs of (context, continuation).

        Each is a string or a list of token ids. A context is computed once for all its continuations. An empty context
        stands for the start of a text. If a pair is refused, no pair is run.

        options: cache_salt, share, priority, lora and lora_scale, as in `generate`.
        """
        return scoring.score(self._driver, self._submitter, pairs, options)

    def beam_search(
        self,
        prompt: Text,
        width: int = 4,
        max_tokens: int = 16,
        *,
        length_penalty: float = 1.0,
        ignore_eos: bool = False,
        cache_salt: str | None = None,
        lora: str | os.PathLike[str] | None = None,
    ) -> list[Beam]:
        """Returns the `width` likeliest continuations that beam search finds, with the best first.

        Beams are ranked by logprob / length ** length_penalty. Each beam is a fork, which shares its parent's KV.
        """
        if not (1 <= width <= MAX_BEAMS and max_tokens >= 1):
            raise InvalidArgumentError(
                f"width is {width} and max_tokens {max_tokens}: each must be at least 1, and width at most {MAX_BEAMS}"
            )
        start = self._submitter.prompt_tokens(prompt).tolist()
        if len(start) + max_tokens > self.info.max_length:
            raise TooLargeError(f"{len(start)} tokens and {max_tokens} more exceed the engine's {self.info.max_length}")
        options = Options(1, cache_salt=cache_salt, logprobs=width, lora=lora)
        kept: list[int] = []

        def expand(hypotheses: list[beam.Hypothesis]) -> list[tuple[int, dict[int, float]]]:
            prompts: list[Prompt] = [start + hypothesis.tokens for hypothesis in hypotheses]

            def as_fork(index: int) -> dict[str, object]:
                return {"keep": True, "parent": hypotheses[index].parent}

            job = Job()
            submit = functools.partial(self._submitter.submit, job, prompts, options, 1, as_fork)
            with self._submitter.running(job, submit) as events:
                list(events)
            self._driver.release(kept)
            kept.extend(job.requests)
            return [(key, request.tokens[0].top or {}) for key, request in job.requests.items()]

        ends = () if ignore_eos else self.info.end_tokens
        try:
            hypotheses = beam.search(expand, width, max_tokens, ends, length_penalty)
        finally:
            self._driver.release(kept)
        return [
            Beam(self.detokenize(h.tokens), h.tokens, h.logprob, "stop" if h.tokens[-1] in ends else "length")
            for h in hypotheses
        ]

    def tokenize(self, text: str) -> list[int]:
        """Returns the tokens of `text`, with any that the model puts around a text, such as a start token.

        Special tokens that are written out in `text` are recognised.
        """
        return self._driver.tokenize(text)

    def detokenize(self, tokens: Any) -> str:
        """Returns the text of `tokens`, without special tokens. A character that is cut short becomes U+FFFD."""
        return self._driver.detokenize(tokens)

    def stats(self) -> EngineStats:
        """Returns the counters of the scheduler and the KV cache, as they are now."""
        with self._driver._locked():
            cache = to_dataclass(CacheStats, self._driver._struct("get_cache_stats", "cache_stats"))
            scheduler = self._driver._struct("get_scheduler_stats", "scheduler_stats")
            info = self._driver._struct("get_info", "engine_info")
        own = {"op_runs": info.op_runs, "planning_seconds": info.planning_seconds}
        return to_dataclass(EngineStats, scheduler, **own, **dataclasses.asdict(cache))

    def blocks(self) -> tuple[NDArray[np.int32], NDArray[np.int32]]:
        """Returns a map of the pool, as two arrays with an entry for each block.

        The first has a sequence that holds the block, or -1. The second has the number of tokens in the block.
        """
        sequences, tokens = np.empty((2, self.stats().total_blocks), dtype=np.int32)
        self._driver._call("get_blocks", len(sequences), pointer_to(sequences), pointer_to(tokens))
        return sequences, tokens

    def check(self) -> None:
        """Checks the pool against llama.cpp's cells, for debugging. Raises Error at the first difference."""
        self._driver._call("check")

    def trim(self, evict: bool = False) -> None:
        """Returns the host memory of free blocks to the system. With `evict`, cached prefixes are evicted first."""
        self._driver._call("trim", bool(evict))
        emit_warnings(self._driver)

    def save(self) -> None:
        """Writes every cached prefix to the store, if the engine has a store. `close` does so too."""
        self._driver._call("save")
        emit_warnings(self._driver)

    def close(self) -> None:
        """Saves the cached prefixes and frees the model. Calls that are under way raise Error."""
        with suppress(Error), self._driver._locked():  # The engine may be closed already.
            try:
                self._driver.fail_all(Error("the engine is closed"))
                self.save()
            finally:
                self._driver.close()
