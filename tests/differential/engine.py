"""The traffic against the engine, from several threads. It is opened again with other settings from time to time."""

import contextlib
import functools
import itertools
from concurrent.futures import ThreadPoolExecutor

from ggml_paged import Engine

from .tally import Tally, assert_no_secret_in
from .traffic import Answer, Traffic


def _options(question, files):
    options = {"max_tokens": question.tokens, "stop": question.stop, "ignore_eos": True, "logprobs": 2}
    if question.seed is not None:
        options |= {"temperature": 1.5, "seed": question.seed}
    if question.adapter is not None:
        options |= {"lora": files.adapters[question.adapter[0]], "lora_scale": question.adapter[1]}
    return options


def _answer_in(tokens):
    return Answer([t.token for t in tokens], "".join(t.text for t in tokens), [list(t.top.items()) for t in tokens])


def _ask_alone(oracle, files, question):
    return _answer_in(
        oracle.generate([question.prompt], share=False, draft_tokens=0, **_options(question, files))[0].logprobs
    )


def _ask(engine, files, tally, request):
    options = _options(request.question, files) | {"cache_salt": request.salt, "share": not request.private}
    options |= {"priority": request.priority}
    if request.leaves_after is not None:
        with contextlib.closing(engine.stream(request.question.prompt, **options)) as stream:
            tally.judge_start(request, [token.token for token in itertools.islice(stream, request.leaves_after + 1)])
    elif request.streams:
        tally.judge(request, _answer_in(list(engine.stream(request.question.prompt, **options))), 0)
    else:
        completions = engine.generate([request.question.prompt], n=request.n, **options)
        assert len(completions) == request.n
        for completion in completions:  # Later answers count what they share with the first as cached.
            tally.judge(request, _answer_in(completion.logprobs), completions[0].cached_tokens)


def _play(engine, files, tally, requests, threads=8):
    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(functools.partial(_ask, engine, files, tally), requests))
    engine.check()
    stats = engine.stats()
    assert (stats.running, stats.waiting, stats.used_blocks) == (0, 0, 0)
    return stats


def run_engine(files, chance, answers, requests_a_run):
    kind, tally, store = files.kind, Tally(), files.folder / "store"
    open_engine = functools.partial(Engine, files.model, exact=True, kv_type=kind.kv_type, threads=1)
    with open_engine(256, 1) as oracle:
        traffic = Traffic(chance, kind, functools.partial(_ask_alone, oracle, files))
        for run in itertools.count():
            if tally.counts["answers"] >= answers and run >= 2:
                break
            setting = {"batch_tokens": chance.choice([19, 64, 512]), "kv_tokens": 256}
            if run >= 2:
                setting |= {"block_size": chance.choice([4, 16, 16, 32]), "kv_tokens": chance.choice([256, 512])}
            setting["snapshot_bytes"] = chance.choice([None, 1 << 16])
            setting |= {"store": store, "swap_bytes": chance.choice([0, 1 << 16, 1 << 22]), "swap_always": True}
            tally.setting = f"run {run}, {setting}"
            with open_engine(max_sequences=6, **setting) as engine:
                before = engine.stats().store_bytes
                left = _play(engine, files, tally, [traffic.request(True) for _ in range(requests_a_run // 6)])
                assert (left.cached_blocks, left.host_bytes, left.snapshots, left.store_bytes) == (0, 0, 0, before)
                _play(engine, files, tally, [traffic.request() for _ in range(requests_a_run)])
                # A hybrid has drafts only while one request runs.
                stats = _play(engine, files, tally, [traffic.request() for _ in range(requests_a_run // 4)], 1)
            tally.add(preemptions=stats.preemptions, op_runs=stats.op_runs)
            tally.add(drafted=stats.drafted_tokens, accepted=stats.accepted_tokens)
            assert_no_secret_in(store)
    return tally
