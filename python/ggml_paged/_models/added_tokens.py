"""Gathers a tokenizer's added tokens, and checks that llama.cpp will find them in a text as transformers does."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from .._errors import ModelError
from .config import Json, read_json
from .tokenizer import BYTE_ALPHABET, SPACE, Prefix, Tokenizer

_LISTS = ("additional_special_tokens", "extra_special_tokens")


@dataclass(frozen=True)
class AddedToken:
    text: str
    is_special: bool
    is_normalized: bool  # transformers seeks such a token only after the others, and in normalised text.


@dataclass(frozen=True)
class AddedTokens:
    by_id: dict[int, AddedToken]
    named: dict[str, int]  # for example, the id of "bos_token"


def _token(given: str | Json, is_special: bool) -> AddedToken:
    fields: Json = {"content": given} if isinstance(given, str) else given
    for flag in ("lstrip", "rstrip", "single_word"):
        if fields.get(flag):
            raise ModelError(f"its added token {fields['content']!r} has {flag}, which a GGUF file cannot record")
    is_special = is_special or bool(fields.get("special"))
    return AddedToken(fields["content"], is_special, fields.get("normalized", not is_special))


def _text(given: Any) -> str:
    return str(given if isinstance(given, str) else given["content"])


def _declared(folder: Path, settings: Json, tokenizer: Tokenizer) -> tuple[Json, list[Any]]:
    """Returns the special tokens that have a name, and all special tokens. Each is a text, or an object with flags."""
    fields = tokenizer.named_tokens | settings
    if "added_tokens_decoder" not in settings:
        fields |= read_json(folder / "special_tokens_map.json")
    named: Json = {}
    unnamed = list(tokenizer.control_tokens)
    for key, value in fields.items():
        if key in _LISTS and isinstance(value, dict):
            named |= value
        elif key in _LISTS:
            unnamed += value or []
        elif key.endswith("_token") and value and isinstance(value, str | dict):
            named[key] = value
    return named, [*named.values(), *unnamed]


def _listed(folder: Path, settings: Json, pipeline: Json, special: set[str]) -> dict[int, AddedToken]:
    """Returns the tokens that the files list with their ids."""
    in_pipeline = {token["id"]: _token(token, False) for token in pipeline.get("added_tokens", [])}
    if "added_tokens_decoder" not in settings:
        old = read_json(folder / "added_tokens.json")
        return {i: _token(text, text in special) for text, i in old.items()} | in_pipeline
    in_settings = {int(i): _token(token, False) for i, token in settings["added_tokens_decoder"].items()}
    for i in sorted(in_pipeline.keys() & in_settings.keys()):
        if in_pipeline[i] != in_settings[i]:
            raise ModelError(f"its tokenizer.json and its tokenizer_config.json disagree on the added token {i}")
    return in_pipeline | in_settings


def read_added_tokens(folder: Path, settings: Json, pipeline: Json, tokenizer: Tokenizer) -> AddedTokens:
    named, special = _declared(folder, settings, tokenizer)
    added = _listed(folder, settings, pipeline, set(map(_text, special)))

    # transformers does not read the ids. It gives each token its id in the vocabulary, or else the next free one.
    ids = {text: i for i, text in enumerate(tokenizer.tokens)}
    for i, token in sorted(added.items()):
        if ids.setdefault(token.text, len(ids)) != i:
            raise ModelError(f"its added token {token.text!r} is listed as {i}, but would be {ids[token.text]}")
    for given in special:
        if (text := _text(given)) not in ids:
            raise ModelError(f"its special token {text!r} is not in its vocabulary")
        if ids[text] not in added:
            added[ids[text]] = _token(given, True)

    for token in added.values():
        _require_plain(token, tokenizer)
        # In a tokenizer.json, a normalizer adds the leading space, and would also add it to a normalized token.
        if token.is_normalized and pipeline and tokenizer.prefix is Prefix.EVERY:
            raise ModelError(f"its added token {token.text!r} is normalized, which a GGUF file cannot record")
    _require_one_reading(list(added.values()))
    return AddedTokens(added, {name: ids[_text(given)] for name, given in named.items()})


def _require_plain(token: AddedToken, tokenizer: Tokenizer) -> None:
    """Refuses an added token with encoded characters, since llama.cpp matches and prints added tokens literally."""
    if tokenizer.is_byte_level:
        is_encoded = not token.text.isascii() and BYTE_ALPHABET.issuperset(token.text)
    else:
        is_encoded = SPACE in token.text or " " in token.text
    if is_encoded:
        raise ModelError(f"its added token {token.text!r} has characters that stand for others in its vocabulary")


def _require_one_reading(tokens: list[AddedToken]) -> None:
    """Refuses added tokens that can overlap in a text, if llama.cpp and transformers would then match different ones.

    llama.cpp takes the longer token. transformers takes the one that is not normalized, or else the one that starts
    first, or else the longer one.
    """
    starting_with = defaultdict(list)
    for token in tokens:
        for end in range(1, len(token.text)):
            starting_with[token.text[:end]].append(token)
    sought_first = [token for token in tokens if not token.is_normalized]
    for first in tokens:
        rivals = [
            later
            for start in range(1, len(first.text))
            for later in starting_with.get(first.text[start:], [])
            if later != first
            and (len(later.text.encode()) >= len(first.text.encode()) or first.is_normalized > later.is_normalized)
        ]
        if first.is_normalized:
            rivals += [inner for inner in sought_first if inner.text in first.text]
        if rivals:
            raise ModelError(f"its added tokens {first.text!r} and {rivals[0].text!r} can overlap in a text")
