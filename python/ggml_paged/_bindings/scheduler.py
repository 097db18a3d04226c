"""The continuous-batching scheduler, which needs no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .cache import Cache
from .native import Handle, Struct, int32_array, lib, pointer_to, to_dataclass
from .prefix import Inputs, Scope, key_fields

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chunk:
    """The tokens of one request that a step computes: a chunk of its prefill, or its next token to decode.

    request: the id that `Scheduler.submit` returned.
    sequence: the request's sequence in the cache.
    position: the position of tokens[0] in the sequence.
    samples: true if the chunk ends at the request's last token, so that its logits give the next token.
    drafts: how many of the last tokens are draft tokens. `Scheduler.commit` takes one more sampled token for each.
    """

    request: int
    sequence: int
    position: int
    tokens: list[int]
    samples: bool
    drafts: int


@dataclass(frozen=True)
class Result:
    """A request that has finished.

    tokens: the generated tokens, with any stop token.
    finish_reason: "stop" after a stop token or `Scheduler.stop_after`, or "length" after `max_tokens`.
    cached_tokens: how many of the prompt's tokens needed no prefill.
    """

    request: int
    tokens: list[int]
    finish_reason: FinishReason
    cached_tokens: int


@dataclass(frozen=True)
class SchedulerStats:
    """A scheduler's counters. `waiting` and `running` count requests now, and the rest are peaks or totals so far.

    prefill_tokens: the prompt tokens that were computed, and all tokens that were recomputed after a preemption.
    prompt_tokens, cached_tokens: the prompt tokens of the requests that have started, and how many needed no prefill.
    drafted_tokens, accepted_tokens: the draft tokens of speculative decoding, and how many were right.
    first_tokens, first_token_seconds: how many requests have had a first token, and the sum of their TTFTs.
    later_token_seconds: the sum of the times between tokens.
    step_seconds: the time from each `next_step` to its `commit`.
    scheduling_seconds: the time inside those two calls, swapping included.
    """

    waiting: int
    running: int
    peak_running: int
    peak_used_blocks: int
    steps: int
    prefill_tokens: int
    generated_tokens: int
    preemptions: int
    prompt_tokens: int
    cached_tokens: int
    drafted_tokens: int
    accepted_tokens: int
    first_tokens: int
    first_token_seconds: float
    later_token_seconds: float
    step_seconds: float
    scheduling_seconds: float

    @property
    def hit_rate(self) -> float:
        """The fraction of prompt tokens that needed no prefill."""
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def time_to_first_token(self) -> float:
        """The mean time to first token (TTFT), in seconds from a request's submission."""
        return self.first_token_seconds / max(self.first_tokens, 1)

    @property
    def time_per_token(self) -> float:
        """The mean time between tokens of a request, in seconds."""
        return self.later_token_seconds / max(self.generated_tokens - self.first_tokens, 1)


def take_result(owner: Handle) -> Result | None:
    """Removes and returns the result of a request that a scheduler or an engine has finished, if there is one."""
    with owner._lock:
        if (found := owner._struct_if_found("take_result", "result")) is None:
            return None
        reason = "stop" if found.finish_reason == lib.GGML_PAGED_FINISH_STOP else "length"
        return to_dataclass(Result, found, tokens=list(found.tokens[0 : found.length]), finish_reason=reason)


class Scheduler(Handle):
    """Does continuous batching, with chunked prefill and preemption, for a model that the caller runs.

    For each step, call `next_step`, call `cache.append` for each chunk, compute the chunks, and `commit` the sampled
    tokens. The scheduler is a context manager, and takes calls from any thread.

    cache: an empty `Cache`, which the scheduler takes over.
    batch_tokens: the most tokens in a step.
    max_sequences: the most requests that run at once.
    watermark: the fraction of the pool that admission leaves free, so that running requests can grow.
    ageing_steps: waiting for this many steps makes up for one level of priority. The default is 256.
    prefix_cache: whether requests share equal prefixes, and a preempted request resumes from its cached blocks.
    target_tbt: a target for the time between tokens, in seconds, or -1 to derive one from the steps' times. It limits
        the prefill in a step while requests decode. By default there is none, and the steps are repeatable.
    """

    def __init__(
        self,
        cache: Cache,
        batch_tokens: int = 512,
        max_sequences: int = 64,
        watermark: float = 0.01,
        *,
        ageing_steps: int | None = None,
        prefix_cache: bool = True,
        target_tbt: float | None = None,
    ) -> None:
        params = Struct(
            "scheduler_params",
            batch_tokens=batch_tokens,
            max_sequences=max_sequences,
            watermark=watermark,
            ageing_steps=ageing_steps,
            prefix_cache=bool(prefix_cache),
            target_tbt=target_tbt,
        )
        self._cache = cache  # This keeps the cache's callbacks alive.
        with cache._locked() as pointer:
            super().__init__("scheduler", pointer, params.pointer, lock=cache._lock)

    def submit(
        self,
        prompt: Sequence[int],
        max_tokens: int = 16,
        stop_tokens: Sequence[int] = (),
        *,
        scope: Scope = b"",
        inputs: Inputs | None = None,
        priority: int = 0,
        share: bool = True,
        parent: int | None = None,
        keep: bool = False,
    ) -> int:
        """Queues a request and returns its id. Raises TooLargeError if the request can never fit the pool.

        scope, inputs: are as in `Cache.publish`.
        priority: from -1,000 to 1,000. A higher priority runs first, and may preempt a lower.
        share: if false, the request shares no KV with any other.
        parent: a running or kept request. The new request is a fork of it, and shares all the tokens that they have in
            common.
        keep: the request holds its KV after it ends, until it is aborted, or evicted because another request needs the
            blocks.
        """
        tokens, stops = int32_array(prompt, "the prompt"), int32_array(stop_tokens, "stop_tokens")
        request = Struct(
            "request",
            prompt=tokens,
            prompt_length=len(tokens),
            max_tokens=max_tokens,
            stop_tokens=stops,
            stop_token_count=len(stops),
            priority=priority,
            share=bool(share),
            parent=parent,
            keep=bool(keep),
            **key_fields(scope, inputs),
        )
        return self._value("submit", "int64_t", request.pointer)

    def abort(self, request: int) -> None:
        """Removes a request, with its result and any KV that it keeps. It cannot be called while a step is open."""
        self._call("abort", request)

    def set_draft(self, request: int, tokens: Sequence[int]) -> None:
        """Proposes the request's next tokens, for speculative decoding.

        The request's next step computes the draft tokens too, and its commit rolls back those that were wrong.
        """
        array = int32_array(tokens, "the draft")
        self._call("set_draft", request, pointer_to(array), len(array))

    def stop_after(self, request: int, tokens: int) -> None:
        """Ends the request as a stop token would, once it has generated `tokens` tokens."""
        self._call("stop_after", request, tokens)

    def next_step(self) -> list[Chunk]:
        """Opens a step and returns its chunks, after evicting and preempting as needed to free their blocks.

        If no request is left, the list is empty and no step is opened.
        """
        with self._lock:
            chunks = [self._struct("get_chunk", "chunk", i) for i in range(self._value("next_step", "int32_t"))]
            return [to_dataclass(Chunk, chunk, tokens=list(chunk.tokens[0 : chunk.length])) for chunk in chunks]

    def commit(self, sampled: Sequence[int]) -> list[Result]:
        """Closes the step, and returns the requests that it finished.

        `sampled` has a token for each chunk that samples, in order, each followed by a token for each of that chunk's
        drafts.
        """
        tokens = int32_array(sampled, "sampled")
        self._call("commit", pointer_to(tokens), len(tokens))
        results = list(iter(lambda: take_result(self), None))
        self._cache._emit_warnings()
        return results

    def cancel_step(self) -> None:
        """Closes a step that could not be computed. The running requests are preempted, and run again later."""
        self._call("cancel_step")

    def stats(self) -> SchedulerStats:
        """Returns the scheduler's counters as they are now."""
        return to_dataclass(SchedulerStats, self._struct("get_stats", "scheduler_stats"))
