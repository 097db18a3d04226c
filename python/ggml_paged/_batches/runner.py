"""Runs a file's records on an engine, and gives each one's line of output in the file's order."""

import itertools
import time
import warnings
from collections.abc import Iterator, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

from .._engine.chat import CHAT_SETTINGS
from .._engine.embedding import normalised
from .._engine.engine import Engine
from .._engine.prompts import CheckedPrompt
from .._engine.results import Completion
from .._errors import Error, InvalidArgumentError, UnsupportedError
from .._tables.order import prefix_order
from . import answers, openai_output
from .answers import Answer
from .chats import Chat, with_system_message, with_tools_as_text
from .containers import MAX_PROMPTS
from .records import ANY_OBJECT, Cells, Inputs, Record

# Records are reordered for the prefix cache within windows of this many, so no more answers wait for their turn.
WINDOW = 8192

# The texts of this many calls to /v1/embeddings are embedded together.
EMBEDDING_CALLS = 256

# Record i has the seed `seed + i`. The seeds of its `n` choices are this far apart, so that no two records share one.
SEEDS_APART = MAX_PROMPTS


@dataclass(frozen=True)
class Defaults:
    """The command line's options, which hold for each record that has none of its own."""

    max_tokens: int
    temperature: float
    seed: int | None
    ignore_eos: bool
    chat: bool
    system: str | None
    json_schema: object


@dataclass
class Tally:
    """Counts what this run has done. Records that an earlier run answered are not in it."""

    done: int = 0
    cut_off: int = 0
    failed: int = 0
    prompt_tokens: int = 0
    cached_tokens: int = 0
    new_tokens: int = 0
    start: float = field(default_factory=time.monotonic)

    def summary(self) -> str:
        seconds = max(time.monotonic() - self.start, 1e-9)
        return (
            f"{self.done:,} done, {self.cut_off:,} of them cut off, {self.failed:,} failed; "
            f"{self.cached_tokens:,} of {self.prompt_tokens:,} prompt tokens reused; "
            f"{self.new_tokens / seconds:,.1f} new tokens and {self.done / seconds:,.1f} prompts a second"
        )


class Runner:
    def __init__(self, engine: Engine, model: str, records: Sequence[Record], defaults: Defaults) -> None:
        self._engine, self._model, self._records, self._defaults = engine, model, records, defaults
        self.tally = Tally()

    def lines(self, first: int) -> Iterator[tuple[Answer, str | None]]:
        """Yields the line of each record from `first` on, with the cause if the record failed."""
        for start in range(first, len(self._records), WINDOW):
            window = range(start, min(start + WINDOW, len(self._records)))
            waiting: dict[int, Answer | Error] = {}
            due = start
            for index, outcome in itertools.chain(self._embeddings(window), self._completions(window)):
                waiting[index] = outcome
                while due in waiting:
                    yield self._line(due, waiting.pop(due))
                    due += 1

    def _line(self, index: int, outcome: Answer | Error) -> tuple[Answer, str | None]:
        if not isinstance(outcome, Error):
            self.tally.done += 1
            return outcome, None
        self.tally.failed += 1
        cause = f"{self._records[index].place}: {outcome}"
        return answers.failure(index, self._records[index], cause), cause

    def _completions(self, window: range) -> Iterator[tuple[int, Answer | Error]]:
        """A record with later turns runs again once each reply is known."""
        indices = [index for index in window if not isinstance(self._records[index].content, Inputs)]
        order = prefix_order([_text_of(self._records[index]) for index in indices])
        replies: dict[int, list[Completion]] = {indices[place]: [] for place in order}
        while replies:
            unfinished, replies = replies, {}
            for index, outcome in self._generate(unfinished):
                if isinstance(outcome, Error):
                    yield index, outcome
                elif len(unfinished[index]) < len(self._records[index].later_turns):
                    replies[index] = unfinished[index] + outcome
                else:
                    yield index, self._answer(index, unfinished[index] + outcome)

    def _generate(self, replies: dict[int, list[Completion]]) -> Iterator[tuple[int, list[Completion] | Error]]:
        refusals: dict[int, Error] = {}

        def requests() -> Iterator[dict[str, Any]]:
            """A bad record becomes an empty prompt, so that every record has an outcome."""
            for index, so_far in replies.items():
                try:
                    request = self._request(self._records[index], so_far)
                except Error as error:
                    refusals[index], request = error, {"prompt": []}
                seed = request.get("seed", None if self._defaults.seed is None else self._defaults.seed + index)
                for choice in range(_choices_of(self._records[index])):
                    yield CheckedPrompt(request, seed=None if seed is None else seed + choice * SEEDS_APART)

        defaults = self._defaults
        run = self._engine.generate_each(
            requests(), defaults.max_tokens, defaults.temperature, ignore_eos=defaults.ignore_eos
        )
        with closing(run) as outcomes:
            for index in replies:
                choices = list(itertools.islice(outcomes, _choices_of(self._records[index])))
                error = refusals.pop(index, next((choice for choice in choices if isinstance(choice, Error)), None))
                yield index, error or [choice for choice in choices if isinstance(choice, Completion)]
            next(outcomes, None)  # Exhausting the iterator makes it issue the engine's warnings.

    def _request(self, record: Record, replies: list[Completion]) -> dict[str, Any]:
        content = record.content.prompt() if isinstance(record.content, Cells) else record.content
        if isinstance(content, Error):
            raise content
        request, schema = dict(record.options), self._defaults.json_schema
        if "grammar" in request and schema is not None:
            raise InvalidArgumentError("it has a grammar, so it cannot also follow --json-schema: take one of them out")
        if schema is not None and request.get("json_schema", ANY_OBJECT) is ANY_OBJECT:
            request["json_schema"] = schema
        if isinstance(content, str) and content and (self._defaults.chat or self._defaults.system):
            content = Chat([{"role": "user", "content": content}])
        if not isinstance(content, Chat):
            if content and (request.get("tools") or request.get("tool_choice", "auto") not in ("auto", "none")):
                raise InvalidArgumentError('only a chat can show tools: give "messages", or add --chat')
            return {name: value for name, value in request.items() if name not in CHAT_SETTINGS} | {"prompt": content}
        messages = with_system_message(content, self._defaults.system)
        for reply, turn in zip(replies, record.later_turns, strict=False):
            messages = [*messages, reply.message, {"role": "user", "content": turn}]
        if content.is_sharegpt and not self._can_show_tools(messages, request.get("tools")):
            warnings.warn(
                "the model's chat template cannot show tools, so ShareGPT's are written as text", stacklevel=1
            )
            messages = with_tools_as_text(messages, request.pop("tools", None))
        return request | {"messages": messages}

    def _can_show_tools(self, messages: list[dict[str, Any]], tools: Any) -> bool:
        """A chat that has no tools, or that is refused for another cause, counts as shown."""
        has_tools = tools or any(message.get("tool_calls") for message in messages)
        try:
            if has_tools and all(isinstance(message["content"], str | None) for message in messages):
                self._engine.chat_prompt(messages, tools=tools)
        except Error as error:
            return not (isinstance(error, UnsupportedError) and "tool" in str(error))
        return True

    def _answer(self, index: int, completions: list[Completion]) -> Answer:
        record = self._records[index]
        self.tally.cut_off += any(completion.finish_reason == "length" for completion in completions)
        for completion in completions:
            self.tally.prompt_tokens += completion.prompt_length
            self.tally.cached_tokens += completion.cached_tokens
            self.tally.new_tokens += len(completion.tokens)
        if (call := record.call) is None:
            return answers.success(index, record, completions)
        body = openai_output.completions_body(index, record, call, completions, self._engine, call.model or self._model)
        return openai_output.batch_line(index, record, body)

    def _embeddings(self, window: range) -> Iterator[tuple[int, Answer | Error]]:
        calls = [(index, inputs) for index in window if isinstance(inputs := self._records[index].content, Inputs)]
        for start in range(0, len(calls), EMBEDDING_CALLS):
            yield from self._embed(calls[start : start + EMBEDDING_CALLS])

    def _embed(self, calls: list[tuple[int, Inputs]]) -> Iterator[tuple[int, Answer | Error]]:
        """If one call is refused, each call is tried alone."""
        try:
            rows = self._engine.embed(
                [text for _, inputs in calls for text in inputs.texts], normalize=False, progress=False
            )
        except Error as error:
            if error.prompt_index is None:
                raise
            for call in calls:
                yield from self._embed([call]) if len(calls) > 1 else [(call[0], error)]
            return
        for index, inputs in calls:
            record, (own, rows) = self._records[index], (rows[: len(inputs.texts)], rows[len(inputs.texts) :])
            if (inputs.dimensions or 0) > own.shape[1]:
                yield (
                    index,
                    InvalidArgumentError(f"dimensions is {inputs.dimensions}, but the model has {own.shape[1]}"),
                )
                continue
            tokens = sum(len(self._engine.tokenize(text) if isinstance(text, str) else text) for text in inputs.texts)
            self.tally.prompt_tokens += tokens
            model = (record.call and record.call.model) or self._model
            body = openai_output.embeddings_body(
                normalised(own[:, : inputs.dimensions]), tokens, inputs.is_base64, model
            )
            yield index, openai_output.batch_line(index, record, body)


def _choices_of(record: Record) -> int:
    return record.call.choices if record.call else 1


def _text_of(record: Record) -> str:
    """Returns a text that two records begin alike in, if their prompts do."""
    content = record.content
    if isinstance(content, Cells):
        return "\0".join(content.texts)
    return str(content.messages if isinstance(content, Chat) else content)
