"""Answers the calls of an OpenAI batch file in that API's formats."""

import base64
import itertools
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._engine.engine import Engine
from .._engine.results import Completion, ScoredCompletion, Token
from .records import CHAT_URL, RESPONSES_URL, BatchCall, Record

Json = dict[str, Any]


def batch_line(index: int, record: Record, body: Json | None, cause: str | None = None) -> Json:
    return {
        "id": f"batch_req_{index}",
        "custom_id": record.ids.get("custom_id"),
        "response": None if body is None else {"status_code": 200, "request_id": f"req_{index}", "body": body},
        "error": None if cause is None else {"code": "invalid_request", "message": cause},
    }


def embeddings_body(rows: NDArray[np.float32], tokens: int, is_base64: bool, model: object) -> Json:
    vectors = [base64.b64encode(row.astype("<f4").tobytes()).decode() if is_base64 else row.tolist() for row in rows]
    data = [{"object": "embedding", "index": index, "embedding": vector} for index, vector in enumerate(vectors)]
    return {"object": "list", "data": data, "model": model, "usage": {"prompt_tokens": tokens, "total_tokens": tokens}}


def completions_body(
    index: int, record: Record, call: BatchCall, completions: Sequence[Completion], engine: Engine, model: object
) -> Json:
    if call.url == RESPONSES_URL:
        return _response(index, record, completions[0], engine, model)
    is_chat = call.url == CHAT_URL
    prompt_tokens = completions[0].prompt_length
    completion_tokens = sum(len(completion.tokens) for completion in completions)
    return {
        "id": f"{'chatcmpl' if is_chat else 'cmpl'}-{index}",
        "object": "chat.completion" if is_chat else "text_completion",
        "created": int(time.time()),
        "model": model,
        "choices": [_choice(number, completion, is_chat, engine) for number, completion in enumerate(completions)],
        "usage": {
            "prompt_tokens": prompt_tokens,
            "completion_tokens": completion_tokens,
            "total_tokens": prompt_tokens + completion_tokens,
            "prompt_tokens_details": {"cached_tokens": completions[0].cached_tokens},
        },
    }


def _scored_tokens(completion: Completion) -> list[Token]:
    return completion.logprobs if isinstance(completion, ScoredCompletion) else []


def _choice(index: int, completion: Completion, is_chat: bool, engine: Engine) -> Json:
    logprobs = None
    if tokens := _scored_tokens(completion):
        logprobs = {"content": _chat_logprobs(tokens, engine)} if is_chat else _text_logprobs(tokens, engine)
    text = {"message": completion.message} if is_chat else {"text": completion.text}
    has_called = completion.tool_calls and completion.finish_reason == "stop"
    reason = "tool_calls" if has_called else completion.finish_reason
    return {"index": index, **text, "logprobs": logprobs, "finish_reason": reason}


def _chat_logprobs(tokens: Sequence[Token], engine: Engine) -> list[Json]:
    def entry(token: int, logprob: float | None) -> Json:
        return {"token": engine.detokenize([token]), "logprob": logprob, "bytes": list(engine.token_bytes(token))}

    return [
        entry(token.token, token.logprob) | {"top_logprobs": [entry(*top) for top in (token.top or {}).items()]}
        for token in tokens
    ]


def _text_logprobs(tokens: Sequence[Token], engine: Engine) -> Json:
    texts = [engine.detokenize([token.token]) for token in tokens]
    return {
        "tokens": texts,
        "token_logprobs": [token.logprob for token in tokens],
        "top_logprobs": [{engine.detokenize([t]): value for t, value in (token.top or {}).items()} for token in tokens],
        "text_offset": [0, *itertools.accumulate(map(len, texts[:-1]))],
    }


def _response(index: int, record: Record, completion: Completion, engine: Engine, model: object) -> Json:
    """The reasoning's tokens are counted by tokenizing its text again."""
    status = "completed" if completion.finish_reason == "stop" else "incomplete"
    output: list[Json] = []
    if completion.reasoning:
        content = [{"type": "reasoning_text", "text": completion.reasoning}]
        output.append({"type": "reasoning", "id": f"rs_{index}", "summary": [], "content": content})
    if completion.text or not completion.tool_calls:
        logprobs = _chat_logprobs(_scored_tokens(completion), engine)
        text = {"type": "output_text", "text": completion.text, "annotations": [], "logprobs": logprobs}
        output.append(
            {"type": "message", "id": f"msg_{index}", "status": status, "role": "assistant", "content": [text]}
        )
    for call in completion.tool_calls:
        output.append({"type": "function_call", "id": f"fc_{call['id']}", "call_id": call["id"], **call["function"]})
    choice = record.options.get("tool_choice", "auto")
    reasoning_tokens = (
        len(engine.tokenize(completion.reasoning)) - len(engine.tokenize("")) if completion.reasoning else 0
    )
    return {
        "id": f"resp_{index}",
        "object": "response",
        "created_at": int(time.time()),
        "status": status,
        "incomplete_details": None if status == "completed" else {"reason": "max_output_tokens"},
        "model": model,
        "output": output,
        "parallel_tool_calls": record.options.get("parallel_tool_calls", True),
        "tool_choice": choice if isinstance(choice, str) else {"type": "function", **choice["function"]},
        "tools": [{"type": "function", **tool["function"]} for tool in record.options.get("tools", ())],
        "usage": {
            "input_tokens": completion.prompt_length,
            "input_tokens_details": {"cached_tokens": completion.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": len(completion.tokens),
            "output_tokens_details": {"reasoning_tokens": reasoning_tokens},
            "total_tokens": completion.prompt_length + len(completion.tokens),
        },
    }
