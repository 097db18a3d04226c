"""Writes a checkpoint's tokenizer, its tokens that start and end a text, and its chat templates into a GGUF file."""

from pathlib import Path

import gguf

from .._errors import ModelError
from .added_tokens import AddedTokens, read_added_tokens
from .chat_templates import read_chat_templates, require_known_tokens
from .config import Json, read_json, refuse_any
from .tokenizer import BYTE_TOKENS, Prefix, Tokenizer, class_of, flatten, read_tokenizer

# llama.cpp knows some tokens by their text, whatever a file says of them. These end a generation:
END_TEXTS = frozenset(
    """</s> <eos> <EOT> _<EOT> [EOT] [EOS] [e~[ <turn|> <end_of_turn> <end_of_utterance> <|end|> <|eot|> <|eot_id|>
    <|eom_id|> <|im_end|> <|ifm|im_end|> <|endoftext|> <|end_of_text|> <|return|> <|flush|>
    <\uff5cend▁of▁sentence\uff5c>""".split()  # noqa: SIM905
)
# These are for filling in the middle. They and the ones above are always special tokens.
FILL_TEXTS = frozenset(
    """<PRE> <SUF> <MID> ▁<PRE> ▁<SUF> ▁<MID> <PAD> [PAD] <REPO> <reponame> <|repo_name|> <|file_sep|>
    <fim-prefix> <fim-suffix> <fim-middle> <fim-pad> <fim-repo> <fim_prefix> <fim_suffix> <fim_middle> <fim_pad>
    <|fim_prefix|> <|fim_suffix|> <|fim_middle|> <|fim_pad|> <|fim_repo|> <|prefix|> <|suffix|> <|middle|>
    <|code_prefix|> <|code_suffix|> <|code_middle|> <|plamo:fim_prefix|> <|plamo:fim_suffix|> <|plamo:fim_middle|>
    <|plamo:file_separator|> <\uff5cfim▁begin\uff5c> <\uff5cfim▁hole\uff5c> <\uff5cfim▁end\uff5c>""".split()  # noqa: SIM905
)
# These tokens make llama.cpp apply another model family's rules for what is printed and what ends a generation.
FOREIGN_TEXTS = frozenset(
    "<|channel|> <|message|> <|start|> <|constrain|> <|call|> <|calls|> <|tool_response>".split()  # noqa: SIM905
)


def add_vocabulary(writer: gguf.GGUFWriter, folder: Path, config: Json) -> None:
    settings, pipeline = read_json(folder / "tokenizer_config.json"), read_json(folder / "tokenizer.json")
    tokenizer = read_tokenizer(folder, config, settings, pipeline)
    added = read_added_tokens(folder, settings, pipeline, tokenizer)
    texts = _texts(tokenizer, added, config["vocab_size"])
    ends = _end_tokens(folder, config, added)
    _add_rules(writer, tokenizer)
    writer.add_token_list(texts)
    writer.add_token_types(_types(texts, tokenizer, added, ends))
    if tokenizer.scores:
        writer.add_token_scores(tokenizer.scores + [0.0] * (len(texts) - len(tokenizer.scores)))
    _add_end_tokens(writer, ends, texts)

    before, after = _tokens_around_text(config, settings, pipeline, added)
    given_bos = [config["bos_token_id"]] if config.get("bos_token_id") in range(len(texts)) else []
    bos = added.named.get("bos_token", [*before, *given_bos, *ends][0])
    if before not in ([], [bos]) or after not in ([], ends[:1]):
        raise ModelError(f"its tokenizer puts {before} before a text and {after} after it, which are not BOS and EOS")
    writer.add_bos_token_id(bos)
    writer.add_add_bos_token(bool(before))
    writer.add_add_eos_token(bool(after))
    for name, add in (("unk_token", writer.add_unk_token_id), ("pad_token", writer.add_pad_token_id)):
        if name in added.named:
            add(added.named[name])

    templates = read_chat_templates(folder, settings)
    require_known_tokens(templates, added.named)
    # llama.cpp reads only these two templates.
    used = [{"name": name, "template": templates[name]} for name in ("default", "tool_use") if name in templates]
    writer.add_chat_template(used)


def _add_rules(writer: gguf.GGUFWriter, tokenizer: Tokenizer) -> None:
    writer.add_tokenizer_model("llama" if tokenizer.scores else "gpt2")
    writer.add_tokenizer_pre(tokenizer.pre)
    writer.add_add_space_prefix(tokenizer.prefix is Prefix.EVERY)
    writer.add_bool("tokenizer.ggml.clean_spaces", False)
    if tokenizer.prefix is Prefix.FIRST:
        writer.add_string("tokenizer.ggml.metaspace.prepend_scheme", "first")
    if tokenizer.merges:
        writer.add_token_merges([" ".join(pair) for pair in tokenizer.merges])


def _texts(tokenizer: Tokenizer, added: AddedTokens, size: int) -> list[str]:
    known = dict(enumerate(tokenizer.tokens)) | {i: token.text for i, token in added.by_id.items()}
    if len(known) > size:
        raise ModelError(f"its token {known[size]!r} has the id {size}, but its embedding has only {size} rows")
    # A model's embedding may have more rows than its tokenizer has tokens.
    texts = [known.get(i, f"[PAD{i}]") for i in range(size)]
    refuse_any({"two of its tokens have the same text": len(set(texts)) < size})
    for text in texts:
        if not text or "\0" in text or text in FOREIGN_TEXTS:
            raise ModelError(f"llama.cpp would not read its token {text!r} as transformers does")
    return texts


def _types(texts: list[str], tokenizer: Tokenizer, added: AddedTokens, ends: list[int]) -> list[gguf.TokenType]:
    types = []
    for i, text in enumerate(texts):
        if i in added.by_id:
            kind = gguf.TokenType.CONTROL if added.by_id[i].is_special else gguf.TokenType.USER_DEFINED
        elif i >= len(tokenizer.tokens):
            kind = gguf.TokenType.UNUSED
        else:
            kind = gguf.TokenType.BYTE if text in BYTE_TOKENS and not tokenizer.is_byte_level else gguf.TokenType.NORMAL
        is_meant_so = kind == gguf.TokenType.CONTROL or (kind == gguf.TokenType.USER_DEFINED and i in ends)
        if (text in END_TEXTS or text in FILL_TEXTS) and not is_meant_so:
            raise ModelError(f"llama.cpp would take its ordinary token {text!r} for a special one")
        types.append(kind)
    return types


def _end_tokens(folder: Path, config: Json, added: AddedTokens) -> list[int]:
    """Returns the tokenizer's EOS, and after it the other tokens at which transformers ends a generation."""
    given = read_json(folder / "generation_config.json").get("eos_token_id")
    given = config.get("eos_token_id") if given is None else given
    listed = given if isinstance(given, list) else [given]
    ends = [i for i in dict.fromkeys([added.named.get("eos_token"), *listed]) if i is not None]
    if not ends:
        raise ValueError("it has neither an eos_token in tokenizer_config.json nor an eos_token_id in config.json")
    if not all(isinstance(i, int) and 0 <= i < config["vocab_size"] for i in ends):
        raise ValueError(f"its eos_token_id, {given}, is outside its vocabulary")
    return ends


def _add_end_tokens(writer: gguf.GGUFWriter, ends: list[int], texts: list[str]) -> None:
    writer.add_eos_token_id(ends[0])
    others = [i for i in ends[1:] if texts[i] not in END_TEXTS]
    if len(others) > 2:
        raise ModelError(f"it has {len(others)} end tokens besides EOS, and a GGUF file has room for 2")
    for add, token in zip((writer.add_eot_token_id, writer.add_eom_token_id), others, strict=False):
        add(token)


def _tokens_around_text(
    config: Json, settings: Json, pipeline: Json, added: AddedTokens
) -> tuple[list[int], list[int]]:
    """Returns the tokens that the tokenizer puts before a text, and those that it puts after."""
    if not pipeline:
        # Only transformers 4 and older saved no tokenizer.json, and their LlamaTokenizer adds BOS by default.
        bos, eos = ([added.named[name]] if name in added.named else [] for name in ("bos_token", "eos_token"))
        return bos if settings.get("add_bos_token", True) else [], eos if settings.get("add_eos_token") else []

    before: list[int] = []
    after: list[int] = []
    for step in flatten(pipeline.get("post_processor")):
        if step["type"] == "ByteLevel":
            continue
        texts = [i for i, piece in enumerate(step.get("single", [])) if "Sequence" in piece]
        if step["type"] != "TemplateProcessing" or len(texts) != 1:
            raise ModelError(f"this converter does not know its tokenizer's post-processor, {step['type']}")
        before = _ids(step, step["single"][: texts[0]]) + before
        after = after + _ids(step, step["single"][texts[0] + 1 :])
    # For this class, transformers 4 follows tokenizer_config.json, and transformers 5 follows tokenizer.json.
    if class_of(config, settings) == "LlamaTokenizer":
        for key, tokens in (("add_bos_token", before), ("add_eos_token", after)):
            if settings.get(key) not in (None, bool(tokens)):
                raise ModelError(f"its tokenizer_config.json has {key} {settings[key]}, unlike its tokenizer.json")
    return before, after


def _ids(template: Json, pieces: list[Json]) -> list[int]:
    return [i for piece in pieces for i in template["special_tokens"][piece["SpecialToken"]["id"]]["ids"]]
