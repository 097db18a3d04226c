"""A job holds the requests of one call to the engine. The worker thread reports its progress by posting events."""

import codecs
import queue
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from .._bindings.native import to_dataclass
from .._bindings.scheduler import Result
from .answers import Answer
from .options import parse_json
from .results import Completion, ScoredCompletion, Token


@dataclass
class Request:
    """Collects the output of one request of the C engine."""

    prompt_index: int
    wants_logprobs: bool
    prompt_tokens: list[Token] | None = None  # These are the prompt's scored tokens, if the request wants any.
    schema: object = None
    # The C engine reports single tokens only for a request that streams, has stops or wants logprobs.
    tokens: list[Token] = field(default_factory=list)
    result: Result | None = None
    text: str = ""
    answer: Answer = field(default_factory=Answer)
    decoder: codecs.IncrementalDecoder = field(default_factory=lambda: codecs.getincrementaldecoder("utf-8")("replace"))

    def completion(self) -> Completion:
        kind = ScoredCompletion if self.wants_logprobs or self.prompt_tokens is not None else Completion
        scores = {"logprobs": self.tokens if self.wants_logprobs else [], "prompt_logprobs": self.prompt_tokens}
        text = self.text if self.answer.content is None else self.answer.content
        parts = {name: getattr(self.answer, name) for name in ("prompt_length", "reasoning", "tool_calls")}
        return to_dataclass(
            kind, self.result, index=self.prompt_index, text=text, parsed=self._parsed(), **parts, **scores
        )

    def _parsed(self) -> object:
        if self.schema is not None and self.result is not None and self.result.finish_reason == "stop":
            with suppress(ValueError, RecursionError):
                return parse_json(self.text, self.schema)
        return None


@dataclass(frozen=True)
class Logits:
    prompt_index: int
    position: int
    values: NDArray[np.float32]


class StepDone:
    """Tells a job in lockstep that a step has ended. The worker begins no other until the caller sets `step_seen`."""


# A `Request` is posted when it has finished. An exception means that the job has failed, and None that it is done.
Event = Token | Logits | StepDone | Request | BaseException | None


@dataclass(eq=False)
class Job:
    """The requests of one call, by id.

    post: delivers an event to the caller, and may be called from any thread.
    streams: each new token is posted.
    lockstep: the worker posts `StepDone` after each step, and waits for the caller to run its callbacks.
    """

    post: Callable[[Event], None] = lambda _: None
    streams: bool = False
    lockstep: bool = False
    requests: dict[int, Request] = field(default_factory=dict)
    unfinished: int = 0
    cancelled: bool = False
    owner: threading.Thread = field(default_factory=threading.current_thread)
    step_seen: threading.Event = field(default_factory=threading.Event)

    def subscribe(self) -> Iterator[Event]:
        """Returns an iterator that waits for each event, and raises the job's error. Call it before the job starts."""

        def events() -> Iterator[Event]:
            while (event := posted.get()) is not None:
                if isinstance(event, BaseException):
                    raise event
                yield event

        posted: queue.SimpleQueue[Event] = queue.SimpleQueue()
        self.post = posted.put
        return events()

    def completions(self) -> list[Completion]:
        return [request.completion() for request in self.requests.values()]
