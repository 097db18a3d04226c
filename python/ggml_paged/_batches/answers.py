"""Makes the line of output for a record. A call in an OpenAI batch file is answered in that API's format."""

import dataclasses
import itertools
import re
import time
from collections.abc import Sequence
from typing import Any

from .._engine.engine import Engine
from .._engine.results import Completion, ScoredCompletion, Token
from .records import CHAT_URL, Record

Answer = dict[str, Any]

_ANSWER = re.compile(
    rb'\{"index": \d+, .*"tokens": \[[\d, ]*\], "finish_reason": "|\{"id": "batch_req_\d{1,7}", .*"response": '
)


def starts_of(index: int) -> tuple[bytes, bytes]:
    """Returns how the line for record `index` begins in each format."""
    return b'{"index": %d, ' % index, b'{"id": "batch_req_%d", ' % index


def is_answer(line: bytes) -> bool:
    """True for a line of output that any version of `ggml-paged generate` wrote."""
    return _ANSWER.match(line) is not None


def is_failure(line: bytes) -> bool:
    """True for the line of a failed record. No generated text can match, since JSON escapes the quotes in a string."""
    return b'"finish_reason": "error"' in line or b'"response": null' in line


def failure(index: int, record: Record, cause: str) -> Answer:
    if record.call is not None:
        return _batch_line(index, record, None, {"code": "invalid_request", "message": cause})
    empty = {"text": "", "tokens": [], "finish_reason": "error", "cached_tokens": 0}
    return {"index": index, **record.ids, **empty, "error": cause}


def success(
    index: int, record: Record, completions: Sequence[Completion], prompt: str | list[int], engine: Engine, model: str
) -> Answer:
    if record.call is None:
        return {"index": index, **record.ids} | dataclasses.asdict(dataclasses.replace(completions[0], index=index))
    is_chat = record.call.url == CHAT_URL
    prompt_tokens = len(engine.tokenize(prompt) if isinstance(prompt, str) else prompt)
    completion_tokens = sum(len(completion.tokens) for completion in completions)
    body = {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{index}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": record.call.model or model,
        "choices": [_choice(number, completion, is_chat, engine) for number, completion in enumerate(completions)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": completions[0].cached_tokens},
        },
    }
    return _batch_line(index, record, {"status_code": 200, "request_id": f"req_{index}", "body": body}, None)


def _batch_line(index: int, record: Record, response: Answer | None, error: Answer | None) -> Answer:
    return {"id": f"batch_req_{index}", "custom_id": record.ids.get("custom_id"), "response": response, "error": error}


def _choice(index: int, completion: Completion, is_chat: bool, engine: Engine) -> Answer:
    text = {"message": {"role": "assistant", "content": completion.text}} if is_chat else {"text": completion.text}
    logprobs = None
    if isinstance(completion, ScoredCompletion) and completion.logprobs:
        logprobs = (_chat_logprobs if is_chat else _text_logprobs)(completion.logprobs, engine)
    return {"index": index, **text, "logprobs": logprobs, "finish_reason": completion.finish_reason}


def _chat_logprobs(tokens: Sequence[Token], engine: Engine) -> Answer:
    def entry(token: int, logprob: float | None) -> Answer:
        return {"token": engine.detokenize([token]), "logprob": logprob, "bytes": None}

    return {
        "content": [
            entry(token.token, token.logprob) | {"top_logprobs": [entry(*top) for top in (token.top or {}).items()]}
            for token in tokens
        ]
    }


def _text_logprobs(tokens: Sequence[Token], engine: Engine) -> Answer:
    texts = [engine.detokenize([token.token]) for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{engine.detokenize([t]): value for t, value in (token.top or {}).items()} for token in tokens],
        "text_offset": [0, *itertools.accumulate(map(len, texts[:-1]))],
    }
