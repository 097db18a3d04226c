"""Reads a file of prompts."""

import codecs
import json
import re
import sys
from pathlib import Path

from .. import InvalidArgumentError

# UTF-32's little-endian mark starts with UTF-16's, so it goes first.
_MARKS = {
    codecs.BOM_UTF32_LE: "utf-32",
    codecs.BOM_UTF32_BE: "utf-32",
    codecs.BOM_UTF16_LE: "utf-16",
    codecs.BOM_UTF16_BE: "utf-16",
}


def read_prompts(name: str) -> dict[int, str | list[int]]:
    """The prompts by line number. "-" is standard input. Blank lines are skipped.

    The file is JSON Lines if it is named so, or if it has no ".txt" name and its first line is an object with a
    "prompt". Otherwise each line is a prompt.
    """
    text = _decode(sys.stdin.buffer.read() if name == "-" else Path(name).read_bytes(), name)
    # Not splitlines(), which would also cut at a form feed or U+2028.
    lines = {number: line for number, line in enumerate(re.split(r"\r\n|\r|\n", text), 1) if line.strip()}
    if not lines:
        raise InvalidArgumentError(f"{name} holds no prompts")
    suffix = Path(name).suffix.lower()
    if suffix in (".jsonl", ".ndjson", ".json") or (suffix != ".txt" and _is_record(lines[min(lines)])):
        return {number: _prompt_of(line, f"{name}, line {number}") for number, line in lines.items()}
    return dict(lines)


def _decode(data: bytes, name: str) -> str:
    encoding = next((encoding for mark, encoding in _MARKS.items() if data.startswith(mark)), "utf-8-sig")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidArgumentError(f"{name}, line {line}: not valid {error.encoding}: save the file as UTF-8") from None
    if "\0" in text:
        raise InvalidArgumentError(f"{name} holds NUL characters, so it is not text in UTF-8: save the file as UTF-8")
    return text


def _is_record(line: str) -> bool:
    return re.match(r'\s*\{.*"(prompt|messages)"\s*:', line) is not None


def _prompt_of(line: str, place: str) -> str | list[int]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        raise InvalidArgumentError(f"{place}: not JSON: {getattr(error, 'msg', error)}") from None
    prompt = record.get("prompt") if isinstance(record, dict) else record
    if isinstance(prompt, str) or (isinstance(prompt, list) and all(type(token) is int for token in prompt)):
        return prompt
    raise InvalidArgumentError(f'{place}: expected {{"prompt": ...}} with a string or a list of token ids')
