"""Finds the tokenizer of llama.cpp that splits ordinary text as a checkpoint's does, or refuses the checkpoint."""

import enum
import itertools
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from gguf.vocab import bytes_to_unicode

from .._errors import ModelError
from .config import Json, refuse_any

SPACE = "▁"  # SentencePiece writes a space as this character.
BYTE_TOKENS = frozenset(f"<0x{byte:02X}>" for byte in range(256))
BYTE_ALPHABET = frozenset(bytes_to_unicode().values())

_LLAMA3_WORDS = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}"
    r"| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)

# Maps the steps of a pre-tokenizer and the model's `ignore_merges` to llama.cpp's name for the two together.
_BYTE_LEVEL_NAMES = {
    (("ByteLevel words",), False): "gpt-2",
    (("each digit", "ByteLevel words"), False): "smollm",
    ((_LLAMA3_WORDS, "ByteLevel"), True): "llama-bpe",
    ((_LLAMA3_WORDS, "ByteLevel"), False): "dbrx",
}

# Under this name llama.cpp applies merges to whole lines, with SPACE for a space and bytes for unknown characters.
_METASPACE_NAME = "domyn-small"

_GENERIC_CLASSES = (None, "PreTrainedTokenizer", "TokenizersBackend")


class Prefix(enum.Enum):
    """Says where the tokenizer puts a space before text. Added tokens cut a text into pieces."""

    NEVER = enum.auto()
    FIRST = enum.auto()  # before the text's start, unless that is a space
    UNSPACED = enum.auto()  # before each piece that does not start with a space; llama.cpp cannot do this
    EVERY = enum.auto()  # before each piece, as SentencePiece does


_PREFIXES: dict[tuple[tuple[str, ...], tuple[str, ...]], Prefix] = {
    (("Replace",), ()): Prefix.NEVER,
    (("Prepend", "Replace"), ()): Prefix.EVERY,
    **{
        (normalizers, (f"Metaspace {scheme}",)): prefix
        for normalizers in ((), ("Replace",))
        for scheme, prefix in (("never", Prefix.NEVER), ("first", Prefix.FIRST), ("always", Prefix.UNSPACED))
    },
}


@dataclass(frozen=True)
class Tokenizer:
    """A tokenizer without its added tokens. llama.cpp merges by `scores` if there are any, and else by `merges`."""

    pre: str  # llama.cpp's name for the pre-tokenizer
    tokens: list[str]
    merges: list[tuple[str, str]] = field(default_factory=list)
    scores: list[float] = field(default_factory=list)
    prefix: Prefix = Prefix.NEVER
    is_byte_level: bool = False
    # The tokenizer has these special tokens even if its JSON files do not declare them. `named_tokens` maps a name
    # such as "bos_token" to the token's text.
    control_tokens: list[str] = field(default_factory=list)
    named_tokens: dict[str, str] = field(default_factory=dict)


def class_of(config: Json, settings: Json) -> str | None:
    name = settings.get("tokenizer_class") or config.get("tokenizer_class")
    return str(name).removesuffix("Fast") if name else None


def read_tokenizer(folder: Path, config: Json, settings: Json, pipeline: Json) -> Tokenizer:
    """`settings` is tokenizer_config.json, and `pipeline` is tokenizer.json. Without that, tokenizer.model is read."""
    kind = class_of(config, settings)
    known = (*_GENERIC_CLASSES, "LlamaTokenizer", "GPT2Tokenizer")
    unsupported = ("auto_map", "split_special_tokens", "fix_mistral_regex", "fast_tokenizer_files", "sp_model_kwargs")
    refuse_any({f"its tokenizer is a {kind}": kind not in known})
    refuse_any({f"its tokenizer_config.json sets {key}": settings.get(key) for key in unsupported})
    if not pipeline:
        return _from_sentencepiece(folder, config, settings)

    model = pipeline["model"]
    refuse_any({f"its tokenizer is {model.get('type')}, not BPE": model.get("type", "BPE") != "BPE"})
    options = ("dropout", "continuing_subword_prefix", "end_of_word_suffix")
    refuse_any({f"its tokenizer sets {key}": model.get(key) for key in options})
    tokens = sorted(model["vocab"], key=model["vocab"].get)
    if [model["vocab"][token] for token in tokens] != list(range(len(tokens))):
        raise ModelError("its tokenizer's ids have gaps or repeats")
    if any(step.startswith("ByteLevel") for step in _steps(pipeline, "pre_tokenizer")):
        return _byte_level(pipeline, tokens, kind, settings)
    return _metaspace(folder, pipeline, tokens, config, settings)


def flatten(step: Json | None) -> list[Json]:
    """Returns the steps of one stage of tokenizer.json, which may be a single step or a Sequence."""
    if step is None:
        return []
    if step["type"] != "Sequence":
        return [step]
    (steps,) = (value for value in step.values() if isinstance(value, list))
    return [inner for outer in steps for inner in flatten(outer)]


def _describe(step: Json) -> str:
    """Returns a short name for a step that llama.cpp can follow. Any other step is described by its settings."""
    match step:
        case {"type": "ByteLevel", "add_prefix_space": False}:
            return "ByteLevel words" if step.get("use_regex", True) else "ByteLevel"
        case {"type": "Digits", "individual_digits": True}:
            return "each digit"
        case {"type": "Split", "pattern": {"Regex": str(pattern)}, "behavior": "Isolated", "invert": False}:
            return pattern
        case {"type": "Prepend", "prepend": "▁"} | {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}:
            return str(step["type"])
        case {"type": "Metaspace", "replacement": "▁", "split": False, "prepend_scheme": scheme}:
            if step.get("add_prefix_space", True):
                return f"Metaspace {scheme}"
    return f"{step['type']} { ({key: value for key, value in step.items() if key != 'type'}) }"[:200]


def _steps(pipeline: Json, stage: str) -> tuple[str, ...]:
    return tuple(map(_describe, flatten(pipeline.get(stage))))


def _unknown_steps(pipeline: Json) -> ModelError:
    steps = ", then ".join((*_steps(pipeline, "normalizer"), *_steps(pipeline, "pre_tokenizer"))) or "none"
    merges = ", with ignore_merges" if pipeline["model"].get("ignore_merges") else ""
    return ModelError(f"this converter does not know its tokenizer's steps ({steps}{merges})")


def _merges(model: Json) -> list[tuple[str, str]]:
    pairs = [tuple(merge.split(" ") if isinstance(merge, str) else merge) for merge in model["merges"]]
    for pair in pairs:
        if len(pair) != 2 or any(token not in model["vocab"] for token in (*pair, "".join(pair))):
            raise ValueError(f"its tokenizer's merge {pair} does not fit its vocabulary")
        if " " in (text := "".join(pair)) or "\n" in text or not BYTE_TOKENS.isdisjoint(pair):
            raise ModelError(f"llama.cpp cannot apply its tokenizer's merge {pair}")
    refuse_any({"its tokenizer has no merges": not pairs})
    # Of a merge that is listed twice, transformers takes the last rank, and llama.cpp would take the first.
    return list(dict.fromkeys(reversed(pairs)))[::-1]


def _byte_level(pipeline: Json, tokens: list[str], kind: str | None, settings: Json) -> Tokenizer:
    model = pipeline["model"]
    name = _BYTE_LEVEL_NAMES.get((_steps(pipeline, "pre_tokenizer"), bool(model.get("ignore_merges"))))
    if name is None or _steps(pipeline, "normalizer"):
        raise _unknown_steps(pipeline)
    # SmolLM's vocabulary lacks some control characters and lead bytes, which both tokenizers then skip.
    absent = {byte for byte, text in bytes_to_unicode().items() if text not in model["vocab"]}
    rare = {*range(9), 11, 12, *range(14, 32), 0xC0, 0xC1, *range(0xF1, 0x100)}
    decoders = [step["type"] for step in flatten(pipeline.get("decoder"))]
    refuse_any(
        {
            "its tokenizer puts a space before text (add_prefix_space)": settings.get("add_prefix_space"),
            "its GPT2Tokenizer and its tokenizer.json split words differently": kind == "GPT2Tokenizer"
            and name not in ("gpt-2", "smollm"),
            "its tokenizer has no token for some bytes": absent - rare
            or (absent and (model.get("unk_token") or model.get("byte_fallback"))),
            f"its tokenizer decodes with {', '.join(decoders)}": decoders not in ([], ["ByteLevel"]),
        }
    )
    defaults = dict.fromkeys(("bos_token", "eos_token", "unk_token"), "<|endoftext|>")
    named = defaults if kind == "GPT2Tokenizer" else {}
    return Tokenizer(name, tokens, _merges(model), is_byte_level=True, named_tokens=named)


def _prefix(own: Prefix, config: Json, settings: Json) -> Prefix:
    """Returns the prefix that transformers gives, where `own` is that of tokenizer.json or tokenizer.model."""
    kind, wanted = class_of(config, settings), settings.get("add_prefix_space")
    prefix = own
    # For a Llama, but not for a Mistral, LlamaTokenizer ignores `own` and follows tokenizer_config.json.
    if kind == "LlamaTokenizer" and config["model_type"] == "llama":
        prefix = Prefix.NEVER if wanted is False else Prefix.UNSPACED if settings.get("legacy") else Prefix.FIRST
    never = prefix is Prefix.NEVER
    refuse_any(
        {
            "its GPT2Tokenizer has no byte-level vocabulary": kind == "GPT2Tokenizer",
            "its tokenizer's files disagree on the space before text (add_prefix_space)": wanted == never
            or (own is Prefix.NEVER and not never),
            "llama.cpp cannot put spaces after special tokens as its tokenizer does (legacy, or the scheme 'always')": (
                not never and Prefix.UNSPACED in (own, prefix)
            ),
        }
    )
    return prefix


def _decodes_spaces_and_bytes(decoder: Json | None) -> bool:
    """True if the decoder restores spaces and bytes as llama.cpp does. It may also strip the text's leading space."""
    match flatten(decoder):
        case [{"pattern": {"String": "▁"}, "content": " "}, {"type": "ByteFallback"}, *rest]:
            return all(
                step in ({"type": "Fuse"}, {"type": "Strip", "content": " ", "start": 1, "stop": 0}) for step in rest
            )
    return False


def _metaspace(folder: Path, pipeline: Json, tokens: list[str], config: Json, settings: Json) -> Tokenizer:
    """Reads a SentencePiece vocabulary in the form that transformers saves."""
    model = pipeline["model"]
    own = _PREFIXES.get((_steps(pipeline, "normalizer"), _steps(pipeline, "pre_tokenizer")))
    if own is None or model.get("ignore_merges"):
        raise _unknown_steps(pipeline)
    refuse_any(
        {
            "its tokenizer does not fall back to bytes": not model.get("byte_fallback") or BYTE_TOKENS - set(tokens),
            "this converter does not know its tokenizer's decoder": not _decodes_spaces_and_bytes(pipeline["decoder"]),
        }
    )
    prefix, merges = _prefix(own, config, settings), _merges(model)
    is_llama_class = class_of(config, settings) == "LlamaTokenizer"
    named = {"bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"} if is_llama_class else {}
    if prefix is not Prefix.EVERY:
        return Tokenizer(_METASPACE_NAME, tokens, merges, prefix=prefix, named_tokens=named)

    # Only llama.cpp's SentencePiece tokenizer can put a space before every piece. It needs scores in place of merges,
    # so they are taken from tokenizer.model, after a check that they give the same merges.
    original = _sentencepiece_model(folder).pieces
    scores = {piece.piece: piece.score for piece in original if piece.type == piece.NORMAL}
    splits = {(t[:i], t[i:]) for t in scores for i in range(1, len(t)) if t[:i] in scores and t[i:] in scores}
    if (
        [piece.piece for piece in original] != tokens
        or set(merges) != splits
        or any(scores["".join(a)] < scores["".join(b)] for a, b in itertools.pairwise(merges))
    ):
        raise ModelError("its tokenizer.json and its tokenizer.model differ in their tokens or merges")
    return Tokenizer("default", tokens, scores=[piece.score for piece in original], prefix=prefix, named_tokens=named)


def _sentencepiece_model(folder: Path) -> Any:
    from google.protobuf.message import DecodeError
    from sentencepiece import sentencepiece_model_pb2

    if not (folder / "tokenizer.model").is_file():
        raise ModelError("it has no tokenizer.model, and no tokenizer.json that can do without it")
    with suppress(DecodeError):
        if (model := sentencepiece_model_pb2.ModelProto.FromString((folder / "tokenizer.model").read_bytes())).pieces:
            return model
    raise ValueError("its tokenizer.model is no SentencePiece model")


def _from_sentencepiece(folder: Path, config: Json, settings: Json) -> Tokenizer:
    model = _sentencepiece_model(folder)
    trainer, normalizer, tokens = model.trainer_spec, model.normalizer_spec, [piece.piece for piece in model.pieces]
    refuse_any(
        {
            "its SentencePiece model is not BPE": trainer.model_type != trainer.BPE,
            "its tokenizer does not fall back to bytes": not trainer.byte_fallback or BYTE_TOKENS - set(tokens),
            f"its SentencePiece model normalises text ({normalizer.name})": normalizer.precompiled_charsmap,
            "its SentencePiece model removes or moves spaces": normalizer.remove_extra_whitespaces
            or trainer.treat_whitespace_as_suffix
            or not normalizer.escape_whitespaces,
            "its SentencePiece model has user-defined or unused pieces": any(
                piece.type in (piece.USER_DEFINED, piece.UNUSED) for piece in model.pieces
            ),
        }
    )
    with_prefix = Prefix.EVERY if settings.get("legacy", True) else Prefix.FIRST
    prefix = _prefix(with_prefix if normalizer.add_dummy_prefix else Prefix.NEVER, config, settings)
    if prefix is Prefix.FIRST:
        raise ModelError("its tokenizer is not `legacy`, and so needs the tokenizer.json that save_pretrained writes")
    ids = {"bos_token": trainer.bos_id, "eos_token": trainer.eos_id, "unk_token": trainer.unk_id}
    return Tokenizer(
        "default",
        tokens,
        scores=[piece.score for piece in model.pieces],
        prefix=prefix,
        control_tokens=[piece.piece for piece in model.pieces if piece.type in (piece.CONTROL, piece.UNKNOWN)],
        named_tokens={name: tokens[i] for name, i in ids.items() if i >= 0},
    )
