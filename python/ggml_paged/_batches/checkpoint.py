"""A checkpoint records which job wrote a file of answers, so that no other job can resume the file.

The checkpoint of OUT is OUT.unfinished until the last answer is written, and .OUT.finished from then on.
"""

import hashlib
import json
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import InvalidArgumentError
from .._models.gguf_files import parts_of
from .chats import Chat
from .records import Cells, Inputs, Record

FORMAT = 3

Checkpoint = dict[str, Any]


def unfinished_path(output: Path) -> Path:
    return output.with_name(f"{output.name}.unfinished")


def finished_path(output: Path) -> Path:
    return output.with_name(f".{output.name}.finished")


def draft_path(output: Path) -> Path:
    """Returns where a checkpoint is written before it is renamed, so that a crash leaves no partial checkpoint."""
    return output.with_name(f".{output.name}.draft")


def read_checkpoint(output: Path) -> Checkpoint:
    """Returns the output's checkpoint. Raises an error if it is missing, damaged or of a later format."""
    path = next((path for path in (unfinished_path(output), finished_path(output)) if path.exists()), None)
    if path is None:
        raise cannot_resume(output, "it has no checkpoint, so its answers may be those of other prompts")
    try:
        checkpoint = dict(json.loads(path.read_bytes()))
    except (ValueError, TypeError, RecursionError):
        raise cannot_resume(output, f"its checkpoint {path.name} is damaged") from None
    if (found := checkpoint.get("format")) not in range(1, FORMAT + 1):
        raise cannot_resume(output, f"{path.name} has format {found}, which is a later version's", "upgrade ggml-paged")
    if found == FORMAT and (type(checkpoint.get("count")), type(checkpoint.get("checksums"))) != (int, str):
        raise cannot_resume(output, f"its checkpoint {path.name} is damaged")
    return checkpoint


def write_checkpoint(output: Path, checkpoint: Checkpoint, is_finished: bool) -> None:
    with draft_path(output).open("w", encoding="utf-8") as file:
        json.dump(checkpoint, file)
        file.flush()
        os.fsync(file.fileno())
    draft_path(output).replace(finished_path(output) if is_finished else unfinished_path(output))
    (unfinished_path(output) if is_finished else finished_path(output)).unlink(missing_ok=True)


def cannot_resume(output: Path, cause: str, remedy: str = "") -> InvalidArgumentError:
    ways_out = f"{remedy}, or " if remedy else ""
    return InvalidArgumentError(f"cannot resume {output}: {cause}: {ways_out}move or delete it to start again")


@dataclass(frozen=True)
class BatchJob:
    """Everything that a job's answers depend on.

    options: the command line's options, by name.
    is_read_as_format_1: version 0.1.0 began the job, so its prompts are still read by that version's rules.
    """

    model: Path
    records: Sequence[Record]
    options: Mapping[str, Any]
    is_read_as_format_1: bool = False

    def checkpoint(self) -> Checkpoint:
        """Returns the job's checkpoint, which takes reading the whole model.

        Texts are stored only as digests, because others may be able to read the checkpoint but not the output.
        """
        options = {
            name: _digest(value) if name in ("system", "json_schema", "template") and value is not None else value
            for name, value in self.options.items()
        }
        return {
            "format": FORMAT,
            "model": _digest_of_model(self.model),
            "options": options,
            "count": len(self.records),
            "prompts": digest_of(self.records),
            "is_read_as_format_1": self.is_read_as_format_1,
        }


def differences(saved: Checkpoint, now: Checkpoint, records: Sequence[Record]) -> list[str]:
    """Names what has changed since `saved`. Prompts may have been added at the end, which changes no answer."""
    before = saved.get("options")
    changed = [
        name for name, value in now["options"].items() if not isinstance(before, dict) or before.get(name) != value
    ]
    if saved.get("model") != now["model"]:
        changed.append("model")
    prompts = now["prompts"] if saved["count"] == now["count"] else digest_of(records[: saved["count"]])
    return changed if saved.get("prompts") == prompts else [*changed, "prompts"]


def digest_of(records: Sequence[Record]) -> str:
    """Returns a hash of the records that does not depend on the encoding or format of their file."""
    digest = hashlib.sha256()
    for record in records:
        call = None if record.call is None else [record.call.url, record.call.model, record.call.choices]
        parts = [_prompt_of(record), record.ids, sorted(record.options.items()), call, *record.later_turns]
        digest.update(json.dumps(parts, default=str).encode())
    return digest.hexdigest()


def _prompt_of(record: Record) -> object:
    content = record.content
    if isinstance(content, Chat):
        return {"messages": content.messages}
    if isinstance(content, Cells):
        return {"cells": content.texts}
    return vars(content) if isinstance(content, Inputs) else None if isinstance(content, Exception) else content


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _digest_of_model(model: Path) -> str:
    return digest_of_files(*filter(Path.is_file, map(model.with_name, parts_of(model.name))))


def digest_of_files(*paths: Path) -> str:
    digest = hashlib.sha256()
    for path in paths:
        with path.open("rb") as file:
            while piece := file.read(1 << 20):
                digest.update(piece)
    return digest.hexdigest()
