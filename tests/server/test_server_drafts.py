"""The server's default drafts: when they run, what they are learnt from, and that they leave the answers alone."""

import functools

import pytest

from ggml_paged._server import ServerError, local_server
from serving import assert_stocks, complete, eventually, paged_server, prompts
from support import TAKES_ALL_MATMULS
from tiny_models import write_tiny_model

drafting_server = functools.partial(paged_server, default_drafts=True)

(PROMPT,) = prompts(30)

# No token of this text comes twice, so its drafts can come only from somewhere else.
TEXT = "".join(map(chr, range(35, 91)))


def only(text):
    """A grammar that forces no draft, since it offers a NUL for each character. No token is allowed to be that."""
    return " ".join(f"[\\x{ord(character):02x}\\x00]" for character in text)


FORCED = {"grammar": f"root ::= {only(TEXT)}", "ignore_eos": False, "logit_bias": []}

KINDS = [
    "llama",
    "gemma3",
    pytest.param("qwen35", marks=pytest.mark.skipif(not TAKES_ALL_MATMULS, reason="needs our matmul")),
]


def drafted(server, **options):
    answer = complete(server, [1, 2, 3], len(TEXT), **FORCED, **options)
    assert answer["content"] == TEXT
    return answer["timings"].get("draft_n", 0)


def test_an_answer_gives_drafts_only_to_its_own_salt_until_its_slot_is_erased(tiny_model, tmp_path):
    with drafting_server(tiny_model(), "-c", 512, "-np", 1, "--slot-save-path", tmp_path) as server:
        owners = [{"cache_prompt": False}, {"cache_salt": "a", "cache_prompt": False}, {"cache_salt": "a"}, {}]
        assert [drafted(server, **owner) for owner in [*owners, {"cache_salt": "b"}, *owners[:2]]] == [0] * 7
        counts = [drafted(server), drafted(server, cache_salt="a")]
        assert min(counts) > 30
        metrics = server.metrics()
        assert metrics["spec_decode_num_draft_tokens_total"] == metrics["spec_decode_num_accepted_tokens_total"]
        assert metrics["spec_decode_num_draft_tokens_total"] == sum(counts)
        server.ask("/slots/0?action=erase", {})
        assert drafted(server, cache_salt="a") == 0 < drafted(server)


@pytest.mark.parametrize("flags", [["--kv-paged", "--spec-type", "none"], []], ids=["none", "stock"])
def test_spec_type_none_turns_drafts_off_and_stock_has_none(tiny_model, flags):
    with local_server("-m", tiny_model(), "-c", 512, *flags) as server:
        assert [drafted(server, prediction={"type": "content", "content": TEXT}) for _ in range(2)] == [0, 0]


def test_the_log_says_why_a_model_has_no_drafts(tiny_model):
    with drafting_server(tiny_model("lfm2"), "-c", 512) as server:
        assert [drafted(server), drafted(server)] == [0, 0]
        assert "ggml-paged: no drafts: our fused ops do not compute all of this model's recurrent state" in server.log()


@pytest.mark.parametrize("content", [TEXT, [{"type": "text", "text": TEXT[:9]}, {"type": "text", "text": TEXT[9:]}]])
def test_a_chats_prediction_gives_drafts(tiny_model, content):
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": len(TEXT), "grammar": FORCED["grammar"]}
    with drafting_server(tiny_model(), "-c", 512, "--chat-template", "chatml") as server:
        answer = server.ask("/v1/chat/completions", chat | {"prediction": {"type": "content", "content": content}})
    assert (answer["choices"][0]["message"]["content"], answer["timings"]["draft_n_accepted"] > 40) == (TEXT, True)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_first_answer_has_the_drafts_that_its_schema_forces(tiny_model, architecture):
    schema = {"properties": {TEXT[:25]: {"type": "boolean"}, "né" + TEXT[25:]: {"enum": [1, 2]}}}
    schema |= {"required": list(schema["properties"]), "additionalProperties": False}
    chat = {"messages": [{"role": "user", "content": "hi"}], "max_tokens": 200, "seed": 1}
    chat |= {"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}
    flags = [tiny_model(architecture), "--kv-exact", "-c", 512, "--chat-template", "chatml"]
    with paged_server(*flags) as plain, drafting_server(*flags) as drafting:
        expected, answer = (server.ask("/v1/chat/completions", chat) for server in (plain, drafting))
    assert (answer["choices"], answer["timings"]["draft_n_accepted"] > 45) == (expected["choices"], True)


def test_a_context_shift_under_a_grammar_leaves_the_answer_whole(tiny_model):
    grammar = {"grammar": f'root ::= "{TEXT}" root'}
    with drafting_server(tiny_model(), "-c", 256, "--context-shift") as server:
        answer = complete(server, PROMPT, 10 * len(TEXT), **FORCED | grammar)
    assert (answer["content"], answer["truncated"], answer["timings"]["draft_n"] > 400) == (10 * TEXT, True, True)


def test_a_bad_prediction_is_refused(tiny_model):
    with drafting_server(tiny_model(), "-c", 512) as server:
        for prediction in ("text", {"content": 5}, {"content": [{"text": 5}]}, {"content": "a" * (2**20 + 1)}):
            with pytest.raises(ServerError, match=r"prediction (must be|has 1048577 bytes)"):
                complete(server, PROMPT, prediction=prediction)
        assert drafted(server, prediction={"content": ""}) == 0


@pytest.mark.parametrize("architecture", KINDS)
def test_drafts_change_no_bit_of_an_answer_or_of_the_next_turn(tiny_model, architecture):
    def turns(server, **options):
        first = complete(server, PROMPT, 80, n_probs=2, temperature=1.5, seed=3, **options)
        second = complete(server, [*PROMPT, *first["tokens"], 5], 3, n_probs=2)
        return first, (
            first["completion_probabilities"],
            second["completion_probabilities"],
            second["timings"]["cache_n"],
        )

    flags = [tiny_model(architecture), "--kv-exact", "-c", 512, "-np", 2]
    with paged_server(*flags) as plain, drafting_server(*flags) as drafting:
        first, expected = turns(plain)
        guess = "".join(letter if i % 17 else "?" for i, letter in enumerate(first["content"], 1))
        first, found = turns(drafting, prediction={"content": guess})
        metrics = drafting.metrics()
    assert (found, metrics["recomputed_tokens_total"]) == (expected, 0)
    assert 40 < first["timings"]["draft_n_accepted"] < first["timings"]["draft_n"]
    assert metrics["n_decode_total"] < 50


def test_probabilities_after_sampling_cost_a_request_its_drafts(tiny_model):
    options = {"n_probs": 1, "post_sampling_probs": True, "prediction": {"content": TEXT}}
    with drafting_server(tiny_model(), "-c", 512) as server:
        answer = complete(server, [1, 2, 3], len(TEXT), **FORCED, **options)
    assert [len(token["top_probs"]) for token in answer["completion_probabilities"]] == [1] * len(TEXT)


@pytest.mark.parametrize("architecture", KINDS)
def test_a_stop_string_inside_a_draft_ends_the_answer_and_leaves_the_slot_right(tiny_model, architecture):
    flags = [tiny_model(architecture), "--kv-exact", "-c", 512, "-np", 1]
    with drafting_server(*flags) as server:
        answer = complete(server, PROMPT, len(TEXT), **FORCED, stop=["4"], prediction={"content": TEXT})
        assert (answer["content"], answer["timings"]["draft_n"] > 0) == (TEXT.partition("4")[0], True)
        turn = [*PROMPT, *answer["tokens"], 5]
        reused, fresh = (complete(server, turn, 3, n_probs=2, cache_prompt=caches) for caches in (True, False))
    assert reused["completion_probabilities"] == fresh["completion_probabilities"]


@pytest.mark.parametrize("flags", [[], ["--spec-type", "ngram-simple", "--spec-ngram-simple-size-n", 2]], ids=str)
def test_drafts_do_not_end_an_answer_before_the_context_is_full(tiny_model, flags):
    with drafting_server(tiny_model(), "-c", 256, *flags) as server:
        for length in (150, 151, 160):
            answer = complete(server, [97] * length, -1, **FORCED | {"grammar": 'root ::= "bcdefg" root'})
            assert (answer["tokens_predicted"], answer["timings"]["draft_n"] > 50) == (256 - length, True)


@pytest.mark.parametrize("kind", ["draft-simple", "draft-mtp"])
def test_a_models_drafts_stop_where_they_are_rejected_and_are_whole_where_they_are_accepted(tmp_path, kind):
    """llama-server's synthetic acceptance takes the place of the check of the drafts."""
    model = write_tiny_model(tmp_path / "model.gguf", "qwen35", mtp=True, ascii_only=True)
    flags = [model, "-c", 512, "--kv-target-tbt", 0, "--verbose", "--spec-type", kind]
    flags += ["-md", write_tiny_model(tmp_path / "draft.gguf", "llama", ascii_only=True)] * (kind == "draft-simple")

    def drafted_by(start, rates):
        with start(*flags, "--spec-synth-rates", rates) as server:
            count = complete(server, PROMPT, 201)["timings"]["draft_n"]
            eventually(lambda: "stop processing" in server.log())
            return count, server.log().count("draft candidate   0,")

    assert min(drafted_by(paged_server, "0,0,0")) > 250
    checked, computed = drafted_by(drafting_server, "0,0,0")
    assert 0 < checked == computed < 20
    assert drafted_by(drafting_server, "1,1,1")[0] > 140


def test_a_crowd_with_drafts_that_overfills_the_pool_gets_stocks_tokens(other_kind):
    asked = prompts(30, 50, 17, 41, 60, 25)
    with drafting_server(other_kind, "-c", 256, "-np", 6) as server:
        answers = complete(server, asked, 150)
        assert server.metrics()["preemptions_total"] > 0
    assert_stocks(other_kind, asked, answers, 150)
