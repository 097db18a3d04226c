"""`Engine`, the public class that generates text with a model."""

import dataclasses
import functools
import os
from collections.abc import AsyncIterator, Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, suppress
from types import TracebackType
from typing import Any, TypeVar, overload

import numpy as np
from numpy.typing import NDArray

from .. import _progress
from .._bindings.cache import CacheStats
from .._bindings.native import Struct, int32_array, pointer_to, to_dataclass
from .._bindings.prefix import emit_warnings
from .._errors import Error, InvalidArgumentError
from .._models.resolve import projector_of, resolve_model
from . import beam, embedding, mapping, pipeline, scoring
from .beam import Beam
from .chat import CHAT_SETTINGS, TEMPLATE_SETTINGS, Messages, chat_request, is_list_of_chats
from .driver import Driver
from .jobs import Job, Logits, Request, StepDone
from .keywords import refuse_unknown, takes
from .options import OPTION_NAMES, Options
from .prompts import Prompt, Text, each_prompt
from .results import Completion, EngineStats, Score, Token
from .submitter import Submitter

E = TypeVar("E", bound="Engine")
T = TypeVar("T")
OnLogits = Callable[[int, int, NDArray[np.float32]], None]

# These options also apply to a request that generates nothing.
_PREFILL_OPTIONS = ("cache_salt", "share", "priority", "lora", "lora_scale")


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
    mmproj: the GGUF file of a vision model's projector, for images in a chat. A model that was given by its name or its
        folder brings its own.
    """

    @takes()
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
        mmproj: str | os.PathLike[str] | None = None,
    ) -> None:
        path = resolve_model(model)
        projector = projector_of(path) if mmproj is None else resolve_model(mmproj)
        params = Struct(
            "engine_params",
            model_path=os.fsencode(path),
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
        self._submitter = Submitter(self._driver, projector)
        self.info = self._driver.info
        emit_warnings(self._driver)

    def __enter__(self: E) -> E:
        return self

    def __exit__(self, kind: type | None, error: BaseException | None, trace: TracebackType | None) -> None:
        self.close()

    @takes(*OPTION_NAMES)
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
        progress: bool | None = None,
        **options: Any,
    ) -> list[Completion]:
        """Returns `n` completions of each prompt, as one flat list in the prompts' order.

        If a prompt is refused, no prompt is run. After any exception, Ctrl-C included, the call's requests are gone and
        the engine is still usable.

        prompts: each is a string or a list of token ids. A lone string is one prompt. A mapping such as
            {"prompt": "Hello", "max_tokens": 3} gives a prompt options of its own. With "messages" in place of "prompt"
            it is a chat, and may have the options of `chat` too.
        max_tokens: the most tokens to generate for each completion. With None, the context or the pool is the limit.
        temperature: 0 is greedy.
        ignore_eos: goes on past the end-of-text token.
        cache_salt: requests share KV only if their salts are equal.
        on_step: is called after each step, and may read `stats` and `blocks`.
        on_logits: is called with (prompt index, position, logits) for every position, and again if the position is
            recomputed. A cache hit gives no logits, so the prompts then share no KV, unless `share=True`.
        forced_tokens: has, for each prompt, `max_tokens` tokens to take in place of the sampled tokens (teacher
            forcing).
        progress: whether a long call shows its progress. By default it does on a terminal and in a notebook.
        options: seed, top_k, top_p, min_p, typical_p, repeat_penalty, frequency_penalty, presence_penalty,
            penalty_window, logit_bias, grammar, json_schema, regex, choices, stop, stop_token_ids, min_tokens,
            logprobs, prompt_logprobs, lora, lora_scale, priority, draft_tokens, prediction and share.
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
        with (
            self._submitter.running(job, lambda: self._submitter.submit(job, listed, chosen, n, fields)) as events,
            _progress.progress("Generating", len(job.requests), progress) as show,
        ):
            finished = 0
            for event in events:
                if isinstance(event, Request):
                    show(finished := finished + 1)
                elif isinstance(event, Logits) and on_logits is not None:
                    on_logits(event.prompt_index, event.position, event.values)
                elif isinstance(event, StepDone):
                    if on_step is not None:
                        on_step()
                    job.step_seen.set()
        return job.completions()

    @takes(*OPTION_NAMES)
    def generate_each(
        self, prompts: Iterable[Prompt] | str, max_tokens: int | None = 16, temperature: float = 0.0, **options: Any
    ) -> Generator[Completion | Error, None, None]:
        """Yields each prompt's `Completion`, or the `Error` that refused or ended it, in order and as soon as it can.

        The prompts are read as they are needed, so they may be endless. Closing the iterator aborts the requests that
        are under way. `options` are as in `generate`.
        """
        chosen = Options(max_tokens, temperature, **options)
        with closing(pipeline.outcomes(self._driver, self._submitter, each_prompt(prompts), chosen, {})) as outcomes:
            for outcome in outcomes:
                yield outcome if isinstance(outcome, Error) else outcome.completion()

    @takes(*OPTION_NAMES)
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
        refuse_unknown(options, OPTION_NAMES)
        job, listed = Job(), list(each_prompt(prompts))
        async for _ in self._submitter.run_async(job, listed, Options(max_tokens, temperature, **options), n):
            pass
        return job.completions()

    @takes(*OPTION_NAMES)
    def astream(
        self, prompt: Prompt, max_tokens: int | None = 16, temperature: float = 0.0, **options: Any
    ) -> AsyncIterator[Token]:
        """Does what `stream` does, for asyncio. Cancelling aborts the request."""
        return self._submitter.run_async(Job(streams=True), [prompt], Options(max_tokens, temperature, **options), 1)

    @overload
    def chat(
        self, messages: Messages, max_tokens: int | None = ..., temperature: float = ..., **options: Any
    ) -> Completion: ...

    @overload
    def chat(
        self, messages: Sequence[Messages], max_tokens: int | None = ..., temperature: float = ..., **options: Any
    ) -> list[Completion]: ...

    def chat(self, messages: Any, max_tokens: int | None = 256, temperature: float = 0.0, **options: Any) -> Any:
        """Returns the assistant's reply to a chat such as [{"role": "user", "content": "Hello"}], or a list of replies
        to a list of chats.

        A message's content is a string, or a list of parts such as {"type": "text", "text": ...} and
        {"type": "image", "image": ...}. An image is a pathlib.Path, a file's bytes, a Pillow image or a data: URL.

        options: those of `chat_prompt` and `generate`, and these two of OpenAI's. `tool_choice` is "auto", "none",
            "required" or {"type": "function", "function": {"name": ...}}. `parallel_tool_calls` allows several calls.
        """
        if "n" in options:
            raise InvalidArgumentError('chat gives one answer: for n of them, pass {"messages": messages} to generate')
        refuse_unknown(options, (*OPTION_NAMES, *CHAT_SETTINGS, "on_step", "on_logits", "forced_tokens", "progress"))
        settings = {name: options.pop(name) for name in CHAT_SETTINGS if name in options}
        is_list = is_list_of_chats(messages)
        chats = messages if is_list else [messages]
        prompts = [
            {**settings, **(chat if is_list and isinstance(chat, Mapping) else {"messages": chat})} for chat in chats
        ]
        replies = self.generate(prompts, max_tokens, temperature, **options)
        return replies if is_list else replies[0]

    @takes()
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
        chat = chat_request(self.info, messages, dict(zip(TEMPLATE_SETTINGS, values, strict=True)))
        if chat.images:
            raise InvalidArgumentError(
                'an image has no tokens: pass {"messages": messages} as the prompt, or call chat'
            )
        return self._driver.tokenize_chat(chat.json)

    @takes(*OPTION_NAMES, *CHAT_SETTINGS)
    def map(
        self,
        table: T,
        template: str,
        max_tokens: int | None = 256,
        temperature: float = 0.0,
        *,
        system: str | None = None,
        chat: bool | None = None,
        progress: bool | None = None,
        **options: Any,
    ) -> T:
        """Returns a copy of the table with the column "answer", or with a column for each field of `json_schema`.

        A row that gets no answer does not stop the others: the column "error" then says why, and a warning counts them.

        table: a table of pandas, polars, Arrow or datasets, a list of dicts, or a dict of columns.
        template: each row's prompt, in which {name} stands for the row's cell in that column, and {{ for a brace.
        system: a system message for each row's chat.
        chat: whether a prompt is the user's message in a chat. By default it is if the model has a chat template.
        options: those of `chat`. Row i samples with `seed + i`.
        """
        settings = {name: options.pop(name) for name in CHAT_SETTINGS if name in options}
        is_chat = bool(system or settings or self.info.chat_template) if chat is None else chat
        if not is_chat and (system or settings):
            raise InvalidArgumentError(f"{next(iter(settings), 'system')} needs a chat: leave out chat=False")
        start = [{"role": "system", "content": system}] if system else []

        def prompt_of(text: str) -> dict[str, Any]:
            return (
                {"messages": [*start, {"role": "user", "content": text}], **settings} if is_chat else {"prompt": text}
            )

        run = functools.partial(self.generate_each, max_tokens=max_tokens, temperature=temperature, **options)
        result: T = mapping.map_table(run, table, template, prompt_of, Options(**options), progress)
        return result

    @takes(*_PREFILL_OPTIONS)
    def embed(
        self,
        texts: Iterable[Text] | str,
        *,
        pooling: str | None = None,
        normalize: bool = True,
        truncate: bool = False,
        progress: bool | None = None,
        **options: Any,
    ) -> NDArray[np.float32]:
        """Returns an array with a row for each text, which is a string or a list of token ids.

        pooling: "mean", "cls" or "last", for a model that has no pooling of its own. The default is "last" for a model
            that generates, and otherwise "mean".
        normalize: gives each row the length 1, so that a dot product is a cosine.
        truncate: cuts a text to `info.max_embedding_length` tokens. Otherwise a longer text is refused.
        options: cache_salt, share, priority, lora and lora_scale, as in `generate`.
        """
        listed = list(each_prompt(texts))
        with _progress.progress("Embedding", len(listed), progress) as show:
            rows = embedding.embed(self._driver, self._submitter, listed, Options(**options), pooling, truncate, show)
        return embedding.normalised(rows) if normalize else rows

    @takes(*_PREFILL_OPTIONS)
    def score(self, pairs: Iterable[tuple[Text, Text]], **options: Any) -> list[Score]:
        """Returns how likely each continuation is after its context, for pairs of (context, continuation).

        Each is a string or a list of token ids. A context is computed once for all its continuations. An empty context
        stands for the start of a text. If a pair is refused, no pair is run.

        options: cache_salt, share, priority, lora and lora_scale, as in `generate`.
        """
        return scoring.score(self._driver, self._submitter, pairs, options)

    @takes()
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
        options = Options(max_tokens, ignore_eos=ignore_eos, cache_salt=cache_salt, lora=lora)
        return beam.search_with(self._driver, self._submitter, prompt, width, length_penalty, options)

    def tokenize(self, text: str) -> list[int]:
        """Returns the tokens of `text`, with any that the model puts around a text, such as a start token.

        Special tokens that are written out in `text` are recognised.
        """
        return self._driver.tokenize(text)

    def detokenize(self, tokens: Any) -> str:
        """Returns the text of `tokens`, without special tokens. A character that is cut short becomes U+FFFD."""
        return self._driver.detokenize(tokens)

    def token_bytes(self, token: int) -> bytes:
        """Returns the bytes that a token adds to a text, which may be a part of a character."""
        return self._driver.bytes_of([token])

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
