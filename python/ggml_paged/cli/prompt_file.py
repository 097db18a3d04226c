"""Reads a file of prompts."""

import codecs
import hashlib
import io
import itertools
import json
import re
import sys
import warnings
from contextlib import nullcontext
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .. import InvalidArgumentError, TooLargeError

MAX_FILE_BYTES = 256 << 20
MAX_PROMPTS = 1_000_000

_RECORD = r'^\s*\{.*"(prompt|messages)"\s*:'

# UTF-32's little-endian byte-order mark starts with UTF-16's, so UTF-32 is tried first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


@dataclass(frozen=True)
class Chat:
    messages: Any


Content = str | list[int] | Chat | InvalidArgumentError


@dataclass(frozen=True, slots=True)
class Line:
    number: int
    content: Content  # For a bad line, this is the error that says what is wrong.


def read_prompts(name: str) -> list[Line]:
    """Reads the file `name`, or standard input if that is "-". Blank lines are skipped.

    A bad line becomes a `Line` with an error, and only a fault of the whole file is raised. The file is JSON Lines if
    its suffix says so, or if the suffix is not ".txt" and the first line, or most lines, are objects with a "prompt" or
    "messages". Otherwise each line is a prompt.
    """
    text = _read(name)
    lines = _split(text, name)
    first = lines[0][1]
    if _holds_for_most(lines, "\0"):
        raise InvalidArgumentError(f"{name} holds NUL characters, so it is not text in UTF-8: save the file as UTF-8")
    suffix = Path(name).suffix.lower()
    if suffix != ".txt" and len(lines) > 1 and first.lstrip()[0] in "[{" and _is_json(text):
        raise InvalidArgumentError(f'{name} is one JSON document: write JSON Lines, with a {{"prompt": ...}} a line')
    is_record = re.search(_RECORD, first) is not None or _holds_for_most(lines, _RECORD)
    if suffix in (".jsonl", ".ndjson", ".json") or (is_record and suffix != ".txt"):
        ignored: set[str] = set()
        records = [Line(number, _fault_of(line) or _content_of(line, ignored)) for number, line in lines]
        if ignored:
            warnings.warn(f"{name}: these fields are ignored: {', '.join(sorted(ignored)[:10])[:200]}", stacklevel=1)
        return records
    if is_record:
        warnings.warn(f"{name} is read as plain text: name it .jsonl if it is JSON Lines", stacklevel=1)
    return [Line(number, _fault_of(line) or line) for number, line in lines]


def digest_of(lines: list[Line]) -> str:
    """Returns a hash of the prompts that does not depend on the encoding or format of their file."""
    digest = hashlib.sha256()
    for line in lines:
        digest.update(json.dumps(line.content, default=lambda other: getattr(other, "messages", None)).encode())
    return digest.hexdigest()


def _read(name: str) -> str:
    with nullcontext(sys.stdin.buffer) if name == "-" else Path(name).open("rb") as file:
        data = file.read(MAX_FILE_BYTES + 1)
    if len(data) > MAX_FILE_BYTES:
        raise TooLargeError(f"{name} is past the limit of {MAX_FILE_BYTES >> 20} MiB: split it")
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        # Both error handlers leave surrogates where the bytes are wrong, so that only those lines are lost.
        return data.decode(encoding, "surrogateescape" if encoding == "utf-8-sig" else "surrogatepass")
    except UnicodeDecodeError as error:
        line = data[: error.start].decode(encoding, "replace").count("\n") + 1
        raise InvalidArgumentError(f"{name}, line {line}: not valid {error.encoding}: save the file as UTF-8") from None


def _split(text: str, name: str) -> list[tuple[int, str]]:
    """Returns the lines that are not blank, with their numbers.

    splitlines() would also split at a form feed or U+2028. Files that were concatenated may have a byte-order mark at
    the start of any line.
    """
    every = (line.removesuffix("\n").removeprefix("\ufeff") for line in io.StringIO(text, newline=None))
    lines = list(itertools.islice(((n, line) for n, line in enumerate(every, 1) if line.strip()), MAX_PROMPTS + 1))
    if not lines:
        raise InvalidArgumentError(f"{name} holds no prompts")
    if len(lines) > MAX_PROMPTS:
        raise TooLargeError(f"{name} is past the limit of {MAX_PROMPTS:,} prompts: split it")
    return lines


def _holds_for_most(lines: list[tuple[int, str]], pattern: str) -> bool:
    return 2 * sum(re.search(pattern, line) is not None for _, line in lines[:100]) > len(lines[:100])


def _is_json(text: str) -> bool:
    try:
        json.loads(text)
    except (ValueError, RecursionError):
        return False
    return True


def _fault_of(line: str) -> InvalidArgumentError | None:
    if "\0" in line:
        return InvalidArgumentError("it holds a NUL character")
    if re.search("[\ud800-\udfff]", line):
        return InvalidArgumentError("not valid utf-8 text: save the file as UTF-8")
    return None


def _content_of(line: str, ignored: set[str]) -> Content:
    try:
        record = json.loads(line, strict=False)  # Strict parsing would refuse a tab in a string.
    except (ValueError, RecursionError) as error:
        return InvalidArgumentError(f"not JSON: {getattr(error, 'msg', error)}")
    fields = record if isinstance(record, dict) else {"prompt": record}
    ignored |= fields.keys() - {"prompt", "messages"}
    prompt, messages = fields.get("prompt"), fields.get("messages")
    if messages is not None:
        return Chat(messages) if prompt is None else InvalidArgumentError('give "prompt" or "messages", not both')
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        return prompt
    return InvalidArgumentError('expected {"prompt": ...} with a string or a list of token ids, or {"messages": [...]}')
