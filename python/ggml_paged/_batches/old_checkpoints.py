"""Reads the checkpoints of versions 0.1.0 (format 1) and 0.2.0 (format 2). Resuming rewrites them in today's format."""

import hashlib
import json
from collections.abc import Sequence

from .chats import Chat, has_role
from .checkpoint import BatchJob, Checkpoint
from .names import IDS
from .records import ANY_OBJECT, Content, Record

# Those versions ignored these fields.
_LATER_OPTIONS = ("tool_choice", "parallel_tool_calls", "regex")


def differences(saved: Checkpoint, job: BatchJob) -> list[str]:
    """Names what has changed since `saved`. These formats identify a model only by the name of its file."""
    now = {name: job.options[name] for name in ("max_tokens", "temperature", "seed", "ignore_eos")}
    now |= {name: job.options[name] or None for name in ("chat", "system", "json_schema", "template")}
    now |= {"model": job.model.name, "prompts": _digest_of(job.records)}
    return [name for name, value in now.items() if saved.get(name) != value]


def answers_to_keep(job: BatchJob) -> int:
    """Returns the index of the first record that those versions misread, from which on the answers are computed again.

    They kept a chat's reference reply in formats other than ShareGPT, could lose a developer's message, left --system
    out of a chat, and let a grammar or a request for any JSON object override --json-schema. They left a
    tool call as text.
    """

    def was_wrong(record: Record) -> bool:
        beat_schema = "grammar" in record.options or record.options.get("json_schema") is ANY_OBJECT
        if (
            record.misread
            or record.options.keys() & {"tools", *_LATER_OPTIONS}
            or (beat_schema and job.options["json_schema"] is not None)
        ):
            return True
        if not isinstance(chat := record.content, Chat):
            return False
        lacked_system = bool(job.options["system"]) and not has_role(chat, "system")
        return (bool(chat.dropped_replies) and not chat.is_sharegpt) or has_role(chat, "developer") or lacked_system

    return next((index for index, record in enumerate(job.records) if was_wrong(record)), len(job.records))


def _digest_of(records: Sequence[Record]) -> str:
    digest = hashlib.sha256()
    for record in (each.misread or each for each in records):
        digest.update(json.dumps(_as_it_was_read(record.content), default=str).encode())
        ids = {name: value for name, value in record.ids.items() if name in IDS}
        options = {name: value for name, value in record.options.items() if name not in _LATER_OPTIONS}
        if ids or options or record.call:
            digest.update(json.dumps([ids, options, record.call], default=vars, sort_keys=True).encode())
    return digest.hexdigest()


def _as_it_was_read(content: Content) -> object:
    if not isinstance(content, Chat):
        return None if isinstance(content, Exception) else content
    if content.is_sharegpt:
        return content.messages or None
    return content.messages + content.dropped_replies if content.dropped_replies else content.messages
