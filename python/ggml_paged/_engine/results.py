"""What an engine gives back."""

from dataclasses import dataclass

from .._bindings.cache import CacheStats
from .._bindings.native import to_dataclass
from .._bindings.scheduler import FinishReason, SchedulerStats
from .jobs import Job, Token


@dataclass(frozen=True)
class Completion:
    index: int  # of the prompt
    text: str
    tokens: list[int]  # the new ones, the end of text included
    finish_reason: FinishReason
    cached_tokens: int


@dataclass(frozen=True)
class ScoredCompletion(Completion):
    """What `logprobs` asks for."""

    logprobs: list[Token]


@dataclass(frozen=True)
class EngineStats(SchedulerStats, CacheStats):
    op_runs: int  # of the paged op: one for each paged layer of each step
    planning_seconds: float  # on choosing slots and planning attention


@dataclass(frozen=True)
class EngineInfo:
    vocabulary_size: int
    max_length: int  # of a prompt and its new tokens together
    paged_layers: int
    stock_layers: int
    kv_bytes: int
    has_tokenizer: bool
    description: str  # what is paged, with which kernel, and why any layer is not
    chat_template: str | None
    shares_prefixes: bool  # false for models with sliding-window, recurrent or M-RoPE layers
    end_tokens: tuple[int, ...]
    max_prompt_bytes: int  # a longer text is refused before it is tokenized


def completions_of(job: Job) -> list[Completion]:
    return [
        to_dataclass(
            ScoredCompletion if r.wants_logprobs else Completion,
            r.result,
            index=r.index,
            text=r.text,
            logprobs=r.tokens,
        )
        for r in job.requests.values()
    ]
