"""lm-evaluation-harness on the engine, and on the server through its `local-completions` model."""

import signal
import threading

import pytest
from lm_eval.api.instance import Instance
from lm_eval.api.model import CachingLM
from lm_eval.api.registry import get_model

from ggml_paged import Engine
from ggml_paged._engine import driver
from ggml_paged.evaluation import PagedLM
from serving import eventually, paged_server
from tiny_models import END_OF_TEXT, write_tiny_model


def instances(kind, *arguments):
    return [Instance(kind, {}, args, index) for index, args in enumerate(arguments)]


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return write_tiny_model(tmp_path_factory.mktemp("model") / "model.gguf", "llama", ascii_only=True)


@pytest.fixture(scope="module")
def engine(model):
    with Engine(model, 512, exact=True, threads=1) as opened:
        yield opened


def test_a_long_context_loses_its_start(model, engine):
    lm = get_model("ggml-paged").create_from_arg_string(f"pretrained={model},max_length=8,exact=True,kv_tokens=256")
    results = lm.loglikelihood(instances("loglikelihood", ("abcdefghij ", "kl"), ("", "ab")))
    scores = engine.score([("efghij", " kl"), ([END_OF_TEXT], "ab")])
    assert results == [(score.logprob, score.is_greedy) for score in scores]


def test_a_rolling_log_likelihood_scores_each_token_once(engine):
    results = PagedLM(engine, max_length=4).loglikelihood_rolling(instances("rolling", ("abcdefghij",), ("",), ("ab",)))
    windows = [([END_OF_TEXT], "abcd"), ("d", "efgh"), ("fgh", "ij"), ([END_OF_TEXT], "ab")]
    *first, last = (score.logprob for score in engine.score(windows))
    assert results == pytest.approx([sum(first), 0, last])


def test_generation_has_each_requests_own_limits(engine):
    whole = engine.generate("abc", 12)[0].text
    asked = [("abc", {"until": [whole[5:8]], "max_gen_toks": 12}), ("abc", {"until": [], "max_gen_toks": 3})]
    texts = PagedLM(engine).generate_until(instances("generate_until", *asked))
    assert texts == [whole.partition(whole[5:8])[0], engine.generate("abc", 3)[0].text]


TEXTS = [f"{number:03} " * 12 for number in range(60)]


@pytest.mark.parametrize(
    ("kind", "arguments"),
    [
        ("loglikelihood", [(text, ending) for text in TEXTS for ending in ("a", "bc")]),
        ("loglikelihood_rolling", [(text,) for text in TEXTS]),
        ("generate_until", [(text, {"until": ["\n"], "max_gen_toks": 2}) for text in TEXTS]),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_ctrl_c_keeps_the_finished_results_in_the_cache(engine, tmp_path, monkeypatch, kind, arguments):
    lm, requests = PagedLM(engine, max_length=32), instances(kind, *arguments)
    right = getattr(lm, kind)(requests)
    cached, start = CachingLM(lm, str(tmp_path / "cache.db")), engine.stats().generated_tokens
    advance, has_interrupted = engine._driver._advance, threading.Event()

    def advance_halfway():
        """The engine stands still after a part of the work, and Ctrl-C comes once the cache holds a result."""
        if engine.stats().generated_tokens < start + len(TEXTS):
            return advance()
        if not has_interrupted.is_set():
            has_interrupted.set()
            eventually(lambda: len(cached.dbdict))
            signal.pthread_kill(threading.main_thread().ident, signal.SIGINT)
        return []

    with monkeypatch.context() as patch:
        patch.setattr(driver, "SLICE_SECONDS", 0)
        patch.setattr(engine._driver, "_advance", advance_halfway)
        with pytest.raises(KeyboardInterrupt):
            getattr(cached, kind)(requests)
    saved = len(cached.dbdict)
    assert 0 < saved < len(requests)
    assert getattr(cached, kind)(requests) == right
    assert len(cached.dbdict) == len(requests)  # The results were saved under the keys that the harness looks up.


def test_local_completions_agrees_through_the_server(model, engine):
    greedy = engine.generate([[1, 2, 3]], 4, ignore_eos=True)[0].tokens
    pairs = [([1, 2, 3], greedy), (list(range(90)), [7, 8]), (list(range(90)), [9])]
    with paged_server(model, "--kv-exact", "-c", 512, "-np", 2) as server:
        url = f"{server.url}/v1/completions"
        lm = get_model("local-completions")(base_url=url, model="any", tokenizer_backend=None, batch_size=3)
        lm.tokenizer, lm.tokenized_requests = "unused, since the requests are token ids", True
        results = lm._loglikelihood_tokens([(None, *pair) for pair in pairs])
    scores = engine.score(pairs)
    assert [logprob for logprob, _ in results] == pytest.approx([score.logprob for score in scores])
    assert [is_greedy for _, is_greedy in results] == [score.is_greedy for score in scores] == [True, False, False]
