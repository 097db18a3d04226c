"""A converted tokenizer gives what transformers gives, or the checkpoint is refused."""

import random
import re

import pytest
import sentencepiece
import transformers
from checkpoints import (
    BOS,
    BYTE_LEVEL,
    EOS,
    FREE,
    MERGES,
    SPACES,
    TOKENS,
    added,
    around,
    byte_level,
    in_turn,
    llama3_words,
    metaspace,
    sentencepiece_alone,
    trained,
    write_checkpoint,
)

import ggml_paged
from ggml_paged import Engine, resolve_model
from ggml_paged._models import vocabulary
from ggml_paged._models.gguf_header import read_header
from ggml_paged._models.resolve import DEFAULT_MODEL
from ggml_paged._samples import questions
from support import BUILD

LLAMA = {"tokenizer_class": "LlamaTokenizer"}
MISTRAL = {"model_type": "mistral", "sliding_window": None}
PIECES = [
    *[" ", " ", "  ", "\n", "\n\n", "\t", "\r\n", "\xa0", "▁", ".", "?!", "'t", "'LL", "<", ">", "<0x0A>"],
    *["the", "hey", "he", "in", "a", "What", "12", "1234", "½", "é", "e\u0301", "€", "日本語", "🙂"],
]


def texts(added_tokens, count=150):
    """Random texts put spaces, lines, digits and added tokens beside each other, and at the start and the end."""
    draw = random.Random(0)
    pieces = PIECES + 2 * sorted(added_tokens)
    return [*questions()[:4], *("".join(draw.choices(pieces, k=draw.randint(1, 7))) for _ in range(count))]


def assert_tokenizes_as(model, theirs):
    samples = texts(theirs.get_added_vocab())
    with Engine(model, 64, threads=1) as engine:
        assert {text: engine.tokenize(text) for text in samples} == {text: theirs.encode(text) for text in samples}
        # The engine decodes continuations, so the text gets a start, from which transformers drops any space.
        start = theirs.convert_tokens_to_ids(["a"])
        for tokens in (start + theirs.encode(text) for text in samples):
            assert engine.detokenize(tokens) == theirs.decode(tokens, skip_special_tokens=True)


def listing(*tokens):
    """Returns the setting in which tokenizer_config.json lists added tokens."""
    return {"added_tokens_decoder": {t["id"]: {k: v for k, v in t.items() if k != "id"} for t in tokens}}


WITH_BOS = around([(BOS, "<|bos|>")])
RIGHT = {
    "gpt-2": byte_level(),
    "gpt-2 class": byte_level(settings={"tokenizer_class": "GPT2Tokenizer", "unk_token": "<|eos|>"}),
    "each digit": byte_level(pre_tokenizer=in_turn({"type": "Digits", "individual_digits": True}, BYTE_LEVEL)),
    "llama 3": byte_level(
        pre_tokenizer=llama3_words(),
        model={"ignore_merges": True},
        post_processor={"type": "Sequence", "processors": [BYTE_LEVEL, WITH_BOS]},
    ),
    "llama 3 without BOS": byte_level(pre_tokenizer=llama3_words(), model={"ignore_merges": True}),
    "llama 3 without ignore_merges": byte_level(pre_tokenizer=llama3_words(), post_processor=WITH_BOS),
    "BOS and EOS": byte_level(post_processor=around([(BOS, "<|bos|>")], [(EOS, "<|eos|>")])),
    "BOS that has no name": byte_level(post_processor=WITH_BOS, settings={"bos_token": None}),
    "idle add_bos_token": byte_level(settings={"add_bos_token": True, "add_eos_token": True}),
    "idle add_bos_token false": byte_level(post_processor=WITH_BOS, settings={"add_bos_token": False}),
    "byte level in a llama class": byte_level(settings=LLAMA),
    "repeated merge": byte_level(model={"merges": [" ".join(pair) for pair in [*MERGES, ["h", "e"]]]}),
    "added words": byte_level(added(FREE, "<think>", False), added(FREE + 1, "What", False, normalized=True)),
    "nested added words": byte_level(added(FREE, "he<x>", False), added(FREE + 1, "<x>", False)),
    "added in the settings": byte_level(settings=listing(added(FREE, "<|a|>"), added(FREE + 1, "日本", False))),
    "added in the old file": byte_level() | {"added_tokens.json": {"<x>": FREE}},
    "word made special": byte_level(settings={"pad_token": "in", "additional_special_tokens": ["hey"]}),
    "word made special in the old file": byte_level() | {"special_tokens_map.json": {"sep_token": "in"}},
    "named but not special": byte_level(added(FREE, "<x>", False), settings={"additional_special_tokens": ["<x>"]}),
    "prefix first": metaspace("first", added(400, "[INST]"), added(401, "<x>", False, normalized=True)),
    "prefix first after a normalizer": metaspace("first", normalizer=SPACES),
    "prefix never": metaspace("never"),
    "prefix by a normalizer": metaspace(None, added(400, "<x>", False)),
    "llama 2": metaspace(None, settings=LLAMA | {"legacy": False, "add_bos_token": True}),
    "llama 2 without a prefix": metaspace(None, settings=LLAMA | {"add_prefix_space": False}),
    "llama 2 without BOS": metaspace(None, settings=LLAMA, post_processor=None),
    "tokenizer.json alone": metaspace("first", settings=LLAMA) | {"tokenizer.model": None},
    "sentencepiece": sentencepiece_alone(),
    "sentencepiece with EOS alone": sentencepiece_alone({"add_bos_token": False, "add_eos_token": True}),
    "sentencepiece without a prefix": sentencepiece_alone(add_dummy_prefix=False),
    "sentencepiece told to have none": sentencepiece_alone(LLAMA | {"add_prefix_space": False}),
    "sentencepiece with an old file": sentencepiece_alone() | {"added_tokens.json": {"<x>": 400}},
}


@pytest.mark.parametrize("kind", RIGHT)
@pytest.mark.usefixtures("cache")
def test_a_converted_tokenizer_gives_the_tokens_and_texts_of_transformers(tmp_path, kind):
    folder = write_checkpoint(tmp_path / "model", RIGHT[kind])
    assert_tokenizes_as(folder, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("scheme", ["first", None])
@pytest.mark.usefixtures("cache")
def test_a_mistrals_tokenizer_follows_its_file_and_not_its_class(tmp_path, scheme):
    folder = write_checkpoint(tmp_path / "model", metaspace(scheme, settings=LLAMA | {"legacy": True}), **MISTRAL)
    assert_tokenizes_as(folder, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.usefixtures("cache")
def test_a_folders_name_does_not_change_its_tokens(tmp_path):
    folder = write_checkpoint(tmp_path / "like-Phi-3")
    assert_tokenizes_as(folder, transformers.AutoTokenizer.from_pretrained(folder))


@pytest.mark.usefixtures("cache")
def test_a_tokenizer_model_with_no_settings_gives_the_tokens_of_sentencepiece(tmp_path):
    original = sentencepiece.SentencePieceProcessor(model_proto=trained())
    with Engine(write_checkpoint(tmp_path / "model", {"tokenizer.model": trained()}), 64, threads=1) as engine:
        assert [engine.tokenize(text) for text in texts([])] == original.encode(texts([]), add_bos=True)


@pytest.mark.real_model
def test_smollm_tokenizes_as_its_tokenizer_json_says(smollm):
    """AutoTokenizer of transformers 5 would drop the step of that file that splits digits."""
    assert_tokenizes_as(smollm, transformers.PreTrainedTokenizerFast.from_pretrained(DEFAULT_MODEL))


def without(token):
    return {"vocab": {text: i for i, text in enumerate(text if text != token else "zz" for text in TOKENS)}}


WRONG = [
    (byte_level(normalizer={"type": "NFC"}), "steps .NFC"),
    (byte_level(pre_tokenizer=BYTE_LEVEL | {"add_prefix_space": True}), "'add_prefix_space': True"),
    (byte_level(settings={"add_prefix_space": True}), "add_prefix_space"),
    (byte_level(pre_tokenizer=llama3_words(behavior="Removed")), "steps .Split"),
    (byte_level(pre_tokenizer=llama3_words(), settings={"tokenizer_class": "GPT2TokenizerFast"}), "split words"),
    (byte_level(model={"ignore_merges": True}), "ignore_merges"),
    (byte_level(model={"dropout": 0.1}), "dropout"),
    (byte_level(model={"end_of_word_suffix": "</w>"}), "end_of_word_suffix"),
    (byte_level(model=without("q")), "no token for some bytes"),
    (byte_level(decoder={"type": "WordPiece"}), "decodes with WordPiece"),
    (byte_level(post_processor=around([(EOS, "<|eos|>")])), "not BOS and EOS"),
    (byte_level(post_processor=around([(BOS, "<|bos|>")] * 2)), "not BOS and EOS"),
    (byte_level(post_processor={"type": "RobertaProcessing"}), "RobertaProcessing"),
    (byte_level(settings={"tokenizer_class": "CodeLlamaTokenizer"}), "is a CodeLlamaTokenizer"),
    (byte_level(settings={"auto_map": {"AutoTokenizer": ["own.Tokenizer", None]}}), "auto_map"),
    (byte_level(settings={"split_special_tokens": True}), "split_special_tokens"),
    (byte_level(settings=LLAMA | {"add_bos_token": True}), "add_bos_token True, unlike"),
    (byte_level(settings={"eos_token": None}), "neither an eos_token"),
    *((byte_level(added(FREE, "<x>", **{flag: True})), flag) for flag in ("lstrip", "rstrip", "single_word")),
    (byte_level(settings=listing(added(FREE, "<x>", rstrip=True))), "rstrip"),
    (byte_level(settings=listing(added(EOS, "<|im_end|>"))), f"disagree on the added token {EOS}"),
    (byte_level(added(FREE + 1, "<x>")), f"listed as {FREE + 1}, but would be {FREE}"),
    (byte_level(added(FREE, "hey")), "'hey' is listed as"),
    (byte_level(settings={"pad_token": "<pad>"}), "'<pad>' is not in its vocabulary"),
    (byte_level(*(added(i, f"<{i}>") for i in range(FREE, 421))), "only 420 rows"),
    (byte_level(added(FREE, "xy"), added(FREE + 1, "yzz")), "'xy' and 'yzz' can overlap"),
    (byte_level(added(FREE, "x<|eos|>", False, normalized=True)), "can overlap"),
    (byte_level(added(FREE, "Ġx", False)), "stand for others"),
    (byte_level(added(FREE, "</s>", False)), "ordinary token '</s>'"),
    (byte_level(added(FREE, "<|start|>")), "would not read its token"),
    (byte_level(settings={"chat_template": "{{ pad_token }}", "pad_token": "<|eos|>"}), "uses pad_token"),
    (byte_level(settings={"chat_template": "{{ bos_token }}", "bos_token": None}), "uses bos_token"),
    (byte_level(settings={"chat_template": [{"name": "rag", "template": "A"}]}), "none of its chat templates"),
    (byte_level() | {"generation_config.json": {"eos_token_id": [3, 4, 5]}}, "3 end tokens"),
    (byte_level() | {"generation_config.json": {"eos_token_id": 420}}, "outside its vocabulary"),
    (metaspace("always"), "spaces after special tokens"),
    (metaspace(None, settings=LLAMA | {"legacy": True}), "spaces after special tokens"),
    (metaspace("never", settings=LLAMA), "disagree on the space"),
    (metaspace("first", settings={"add_prefix_space": False}), "disagree on the space"),
    (metaspace("first", pre_tokenizer={"type": "Metaspace", "replacement": "▁", "split": True}), "'split': True"),
    (metaspace("first", added(400, "▁x▁", False)), "stand for others"),
    (metaspace(None, added(400, "<x>", False, normalized=True)), "is normalized"),
    (metaspace(None) | {"tokenizer.model": trained(vocab_size=399)}, "differ in their tokens"),
    (metaspace(None) | {"tokenizer.model": None}, "no tokenizer.model"),
    (sentencepiece_alone(LLAMA), "needs the tokenizer.json"),
    (sentencepiece_alone(model_type="unigram", hard_vocab_limit=False), "not BPE"),
    (sentencepiece_alone(byte_fallback=False, vocab_size=200), "fall back to bytes"),
    (sentencepiece_alone(normalization_rule_name="nfkc"), "normalises text"),
    (sentencepiece_alone(remove_extra_whitespaces=True), "removes or moves spaces"),
    (sentencepiece_alone(user_defined_symbols="<x>"), "user-defined"),
    ({"tokenizer.model": b"IQ== 0\nIg== 1\n"}, "no SentencePiece model"),
]


@pytest.mark.parametrize(("files", "cause"), WRONG, ids=[cause for _, cause in WRONG])
@pytest.mark.usefixtures("cache")
def test_a_tokenizer_that_llama_cpp_would_get_wrong_is_refused(tmp_path, files, cause):
    with pytest.raises(ggml_paged.ModelError, match=f"{cause}.*(pip install|download them again)"):
        resolve_model(write_checkpoint(tmp_path / "model", files))


NAMED = [{"name": "tool_use", "template": "TOOLS"}, {"name": "default", "template": "OLD"}]


@pytest.mark.parametrize(
    "files",
    [
        byte_level(settings={"chat_template": "OLD {{ bos_token }}"}),
        byte_level(settings={"chat_template": NAMED}),
        byte_level(settings={"chat_template": {"default": "OLD", "tool_use": "TOOLS", "rag": "RAG"}}),
        byte_level(settings={"chat_template": NAMED}) | {"chat_template.jinja": b"NEW\r\n"},
        byte_level() | {"chat_template.jinja": b"NEW", "additional_chat_templates/tool_use.jinja": b"NEW TOOLS"},
    ],
)
@pytest.mark.usefixtures("cache")
def test_the_chat_templates_are_those_of_transformers(tmp_path, files):
    folder = write_checkpoint(tmp_path / "model", files)
    theirs = transformers.AutoTokenizer.from_pretrained(folder)
    metadata = read_header(resolve_model(folder)).metadata
    ours = metadata["tokenizer.chat_template"]
    assert ours == theirs.get_chat_template()
    assert metadata.get("tokenizer.chat_template.tool_use", ours) == theirs.get_chat_template(tools=[{}])


@pytest.mark.usefixtures("cache")
def test_a_folder_is_converted_again_when_a_named_template_changes(tmp_path):
    files = {"chat_template.jinja": b"A", "additional_chat_templates/tool_use.jinja": b"B"}
    first = resolve_model(folder := write_checkpoint(tmp_path / "model", byte_level() | files))
    (folder / "additional_chat_templates/tool_use.jinja").write_text("CC")
    assert resolve_model(folder) != first


@pytest.mark.parametrize(
    ("files", "config", "ends"),
    [
        ({}, {"eos_token_id": [5, 6]}, [5, 6]),
        ({"generation_config.json": {"eos_token_id": [7, FREE, EOS, 8]}}, {"eos_token_id": 5}, [7, 8]),
    ],
)
@pytest.mark.usefixtures("cache")
def test_a_generation_ends_at_each_end_token_and_at_no_other(tmp_path, files, config, ends):
    folder = write_checkpoint(tmp_path / "model", byte_level(added(FREE, "<|eot_id|>")) | files, **config)
    with Engine(folder, 64, threads=1) as engine:
        answers = {i: engine.generate([[3]], 2, logit_bias={i: 100})[0] for i in [*range(4, 12), BOS, EOS, FREE]}
    assert [i for i, answer in answers.items() if answer.finish_reason == "stop"] == [*ends, EOS, FREE]


def test_every_token_that_llama_cpp_knows_by_its_text_is_listed():
    source = (BUILD / "llama.cpp/src/llama-vocab.cpp").read_text("utf-8")
    theirs = set(re.findall(r'(?:\|\||\() ?t\.first == "(.+?)"', source))
    for_one_family = {"<|user|>", "<|observation|>"}
    assert theirs - for_one_family == vocabulary.END_TEXTS | vocabulary.FILL_TEXTS | vocabulary.FOREIGN_TEXTS
