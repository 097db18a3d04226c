"""The scheduler, with no model."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from .cache import Cache
from .native import Handle, Struct, int32_array, lib, pointer_to, to_dataclass
from .prefix import Inputs, Scope, key_fields

FinishReason = Literal["stop", "length"]


@dataclass(frozen=True)
class Chunk:
    """The part of one request that a step computes."""

    request: int
    sequence: int  # in the cache
    position: int  # of tokens[0]
    tokens: list[int]
    samples: bool  # it ends at the request's last token, so its logits give the next one
    drafts: int = 0  # so many of the last tokens are guesses, and `commit` takes a token for each too


@dataclass(frozen=True)
class Result:
    request: int
    tokens: list[int]  # the new ones, a stop token included
    finish_reason: FinishReason
    cached_tokens: int


@dataclass(frozen=True)
class SchedulerStats:
    waiting: int
    running: int
    peak_running: int
    peak_used_blocks: int
    steps: int
    prefill_tokens: int
    generated_tokens: int
    preemptions: int
    prompt_tokens: int  # of the requests that have started
    cached_tokens: int  # of those, the ones that were not computed
    drafted_tokens: int
    accepted_tokens: int
    first_tokens: int
    first_token_seconds: float
    later_token_seconds: float
    step_seconds: float
    scheduling_seconds: float

    @property
    def hit_rate(self) -> float:
        return self.cached_tokens / max(self.prompt_tokens, 1)

    @property
    def time_to_first_token(self) -> float:
        """The mean, in seconds."""
        return self.first_token_seconds / max(self.first_tokens, 1)

    @property
    def time_per_token(self) -> float:
        """The mean wait of a request for each token after its first, in seconds."""
        return self.later_token_seconds / max(self.generated_tokens - self.first_tokens, 1)


def take_results(owner: Handle) -> list[Result]:
    """Those that a scheduler or an engine has finished."""
    results = []
    with owner._lock:
        while (found := owner._struct_if_found("take_result", "result")) is not None:
            reason = "stop" if found.finish_reason == lib.GGML_PAGED_FINISH_STOP else "length"
            tokens = list(found.tokens[0 : found.length])
            results.append(to_dataclass(Result, found, tokens=tokens, finish_reason=reason))
    return results


class Scheduler(Handle):
    """Continuous batching over an empty `cache`, which it takes over.

    Drive it so: `next_step`; `cache.append` for each chunk; compute; `commit` the tokens sampled.
    `watermark` is the share of the pool that admission leaves for running requests to grow. Waiting for `ageing_steps`
    makes up for one level of priority.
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
    ) -> None:
        params = Struct(
            "scheduler_params",
            batch_tokens=batch_tokens,
            max_sequences=max_sequences,
            watermark=watermark,
            ageing_steps=ageing_steps,
            prefix_cache=bool(prefix_cache),
        )
        self._cache = cache  # and so its callbacks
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
        """Queues a request and returns its id. Raises TooLargeError if it can never fit.

        scope, inputs: as in `Cache.publish`.
        parent: a running or kept request, of which this one is a fork.
        keep: its KV outlasts its end, until it is aborted or another needs the room.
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
        """Drops a request, at any time but while a step is open."""
        self._call("abort", request)

    def set_draft(self, request: int, tokens: Sequence[int]) -> None:
        """Guesses the request's next tokens. Its next step computes them too, and rolls back those that are wrong."""
        array = int32_array(tokens, "the draft")
        self._call("set_draft", request, pointer_to(array), len(array))

    def stop_after(self, request: int, tokens: int) -> None:
        """Ends the request as a stop token would, once it has that many new tokens."""
        self._call("stop_after", request, tokens)

    def next_step(self) -> list[Chunk]:
        """Opens a step, whose blocks are free. Empty, and not open, if no request is left."""
        with self._lock:
            chunks = [self._struct("get_chunk", "chunk", i) for i in range(self._value("next_step", "int32_t"))]
            return [to_dataclass(Chunk, chunk, tokens=list(chunk.tokens[0 : chunk.length])) for chunk in chunks]

    def commit(self, sampled: Sequence[int]) -> list[Result]:
        """Closes the step, given a token for each chunk that samples. Returns the requests that this finished."""
        tokens = int32_array(sampled, "sampled")
        self._call("commit", pointer_to(tokens), len(tokens))
        results = take_results(self)
        self._cache._warn()
        return results

    def cancel_step(self) -> None:
        """Closes a step that could not be computed. The running requests will be computed again."""
        self._call("cancel_step")

    def stats(self) -> SchedulerStats:
        return to_dataclass(SchedulerStats, self._struct("get_stats", "scheduler_stats"))
