"""Writes a Hugging Face tokenizer into a GGUF file."""

import json
from pathlib import Path
from typing import Any

import gguf
from gguf.vocab import SentencePieceVocab

from .._errors import ModelError

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Maps the steps of a pre-tokenizer to llama.cpp's name for it. A wrong guess would silently give other tokens.
_PRE_TOKENIZERS = {
    ("ByteLevel words",): "gpt-2",
    ("each digit", "ByteLevel words"): "smollm",
    (_LLAMA3_WORDS, "ByteLevel"): "llama-bpe",
}

Entry = tuple[bytes, float, gguf.TokenType]  # text, score, type


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, size: int) -> None:
    is_sentencepiece = (folder / "tokenizer.model").is_file()
    if is_sentencepiece:
        writer.add_tokenizer_model("llama")
        writer.add_tokenizer_pre("default")
        known = dict(enumerate(SentencePieceVocab(folder).sentencepiece_tokens()))
    else:
        tokenizer = _read_json(folder / "tokenizer.json")
        writer.add_tokenizer_model("gpt2")
        writer.add_tokenizer_pre(_pre_tokenizer_name(tokenizer))
        known = {i: (text.encode(), 0.0, gguf.TokenType.NORMAL) for text, i in tokenizer["model"]["vocab"].items()}
    known |= _added_tokens(folder)

    # A model's embedding may have more rows than its tokenizer has tokens.
    tokens = [known.get(i, (f"[PAD{i}]".encode(), 0.0, gguf.TokenType.UNUSED)) for i in range(size)]
    texts, scores, kinds = zip(*tokens, strict=True)
    writer.add_token_list(list(texts))
    writer.add_token_types(list(kinds))
    if is_sentencepiece:
        writer.add_token_scores(list(scores))
    gguf.SpecialVocab(folder, load_merges=not is_sentencepiece, n_vocab=size).add_to_gguf(writer, quiet=True)


def _read_json(path: Path) -> dict[str, Any]:
    return dict(json.loads(path.read_text(encoding="utf-8"))) if path.is_file() else {}


def _added_tokens(folder: Path) -> dict[int, Entry]:
    in_config = _read_json(folder / "tokenizer_config.json").get("added_tokens_decoder", {})
    added = {int(i): token for i, token in in_config.items()}
    added |= {token["id"]: token for token in _read_json(folder / "tokenizer.json").get("added_tokens", [])}
    return {
        i: (token["content"].encode(), 0.0, gguf.TokenType.CONTROL if token["special"] else gguf.TokenType.USER_DEFINED)
        for i, token in added.items()
    }


def _describe(step: dict[str, Any]) -> str:
    if step["type"] == "ByteLevel" and not step.get("add_prefix_space"):
        return "ByteLevel words" if step.get("use_regex", True) else "ByteLevel"
    if step["type"] == "Digits" and step["individual_digits"]:
        return "each digit"
    return str(step["pattern"].get("Regex")) if step["type"] == "Split" else "unknown"


def _pre_tokenizer_name(tokenizer: dict[str, Any]) -> str:
    if not tokenizer:
        raise ModelError("it has neither tokenizer.json nor tokenizer.model")
    splitter = tokenizer.get("pre_tokenizer") or {"type": None}
    name = _PRE_TOKENIZERS.get(tuple(map(_describe, splitter.get("pretokenizers", [splitter]))))
    if name is None or tokenizer["model"].get("type", "BPE") != "BPE" or tokenizer.get("normalizer"):
        raise ModelError("its tokenizer is of a kind that this converter does not know")
    return name
