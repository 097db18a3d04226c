"""The values that an engine returns."""

from dataclasses import dataclass, field
from typing import Any

from .._bindings.cache import CacheStats
from .._bindings.scheduler import FinishReason, SchedulerStats


@dataclass(frozen=True)
class Token:
    """One generated token, from `Engine.stream` or in `ScoredCompletion.logprobs`.

    token: the token's id.
    text: the text that this token makes certain. A partial character, and anything that may begin a stop string, is
        held back for a later token.
    logprob: the model's own log-probability of the token, before any sampler. It is None unless `logprobs` was given.
    top: the log-probabilities of the `logprobs` likeliest tokens, by id, with the likeliest first.
    finish_reason: "stop" or "length" on the last token of a completion, and None on the others.
    """

    token: int
    text: str
    logprob: float | None = None
    top: dict[int, float] | None = None
    finish_reason: FinishReason | None = None


@dataclass(frozen=True)
class Completion:
    """What the engine generated for one prompt.

    index: the prompt's place among those of the call.
    text: the generated text, without the end-of-text token or stop string. A chat's reply is also without its
        reasoning and its tool calls.
    tokens: the generated tokens, with the end-of-text token or stop string.
    finish_reason: "stop" after an end-of-text token or a stop string, or "length" if the answer was cut short: by
        `max_tokens`, or because no token could continue its grammar.
    cached_tokens: how many of the prompt's tokens were shared or came from the prefix cache, and so needed no prefill.
    prompt_length: how many tokens the prompt has, those of its images included.
    reasoning: what a thinking model wrote before its reply to a chat, or None.
    tool_calls: a chat's calls, in OpenAI's format: {"id": ..., "type": "function", "function": {"name": ...,
        "arguments": JSON}}.
    parsed: under `json_schema`, the text's value, which is an instance if the schema is a pydantic class. It is None if
        the text was cut short, or if the class's own validators refuse it.
    """

    index: int
    text: str
    tokens: list[int]
    finish_reason: FinishReason
    cached_tokens: int
    prompt_length: int = field(default=0, kw_only=True)
    reasoning: str | None = field(default=None, kw_only=True)
    tool_calls: list[dict[str, Any]] = field(default_factory=list, kw_only=True)
    parsed: Any = field(default=None, kw_only=True)

    @property
    def message(self) -> dict[str, Any]:
        """The reply as the assistant's message, to append to the chat."""
        parts = {"reasoning_content": self.reasoning, "tool_calls": self.tool_calls}
        return {"role": "assistant", "content": self.text} | {name: part for name, part in parts.items() if part}


@dataclass(frozen=True)
class ScoredCompletion(Completion):
    """The `Completion` of a call with the keyword `logprobs` or `prompt_logprobs`.

    logprobs: a `Token` for each new token, if that keyword was given.
    prompt_logprobs: a `Token` for each token of the prompt but the first, if that keyword was given.
    """

    logprobs: list[Token]
    prompt_logprobs: list[Token] | None


@dataclass(frozen=True)
class Score:
    """How likely a continuation is after its context, from `Engine.score`.

    logprob: the sum of `token_logprobs`.
    token_logprobs: the natural logarithm of the probability of each of the continuation's tokens.
    is_greedy: whether each of those tokens is the likeliest in its place.
    """

    logprob: float
    token_logprobs: list[float]
    is_greedy: bool


@dataclass(frozen=True)
class EngineStats(SchedulerStats, CacheStats):
    """An engine's counters, which are those of `SchedulerStats` and `CacheStats`, and two more.

    op_runs: how often the paged attention op has run, which is once for each paged layer of each step.
    planning_seconds: the time spent so far on placing tokens in cells and planning attention.
    """

    op_runs: int
    planning_seconds: float


@dataclass(frozen=True)
class EngineInfo:
    """Facts about an engine's model and KV cache, which are fixed once the engine exists.

    max_length: the most tokens that a prompt and its completion may have together.
    paged_layers, stock_layers: how many layers run the paged op, and how many run llama.cpp's own attention.
    kv_bytes: the size of the KV cache, as llama.cpp allocated it.
    description: a line that says which layers are paged, with which kernel, and why any layer is not.
    chat_template: the model's Jinja template, or None if it has none.
    shares_prefixes: whether requests can share KV. It is false when the engine is not paged, and for the few
        architectures with a cache of their own kind.
    end_tokens: the tokens that end a text.
    max_prompt_bytes: a text prompt with more bytes than this cannot fit, and is refused before it is tokenized.
    start_token, end_token: the BOS and EOS tokens, or None where the model has none.
    embedding_size, max_embedding_length: the values in a row of `embed`, and the most tokens in one of its texts.
    """

    vocabulary_size: int
    max_length: int
    paged_layers: int
    stock_layers: int
    kv_bytes: int
    has_tokenizer: bool
    description: str
    chat_template: str | None
    shares_prefixes: bool
    end_tokens: tuple[int, ...]
    max_prompt_bytes: int
    start_token: int | None
    end_token: int | None
    embedding_size: int
    max_embedding_length: int
