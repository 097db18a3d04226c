"""Snapshots of recurrent state, on a made-up hybrid model."""

import random

import numpy as np
import pytest

import ggml_paged
from ggml_paged import Cache, Scheduler, Snapshots
from runtime import Runtime
from storage import Storage

PROMPT = list(range(100))
SNAPSHOT_BYTES = 8 * 17


def next_token(state, tokens):
    return hash((state, *tokens)) % 1000


def advance(state, tokens):
    for token in tokens:
        state = (31 * state + token + 1) % 2**61
    return state


def run_alone(prompt, max_tokens):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(advance(0, tokens), tokens))
    return tokens[len(prompt) :]


class Hybrid(Runtime):
    """The next token depends on the KV, and on a state that only a snapshot can bring back."""

    def __init__(self, blocks, snapshots=1000, swap=None, hash_function=None, **options):
        self.states, self.failing = {}, False
        copies = Snapshots(SNAPSHOT_BYTES, self._read, self._write, snapshots * SNAPSHOT_BYTES)
        self.storage = Storage.with_cache(blocks, swap=swap, hash_function=hash_function, snapshots=copies)
        self.cache, self.results = self.storage.cache, {}
        self.scheduler = Scheduler(self.cache, **options)
        self.submit = self.scheduler.submit

    def _read(self, sequence):
        assert not self.failing
        return np.array([self.states[sequence], *self.storage.blocks[self.cache.table(sequence)[-1]]]).tobytes()

    def _write(self, sequence, content):
        assert not self.failing
        state, *block = np.frombuffer(content, np.int64).tolist()
        self.states[sequence], tail = state, self.cache.length(sequence) % 16
        self.storage.blocks[self.cache.table(sequence)[-1], :tail] = block[:tail]

    def compute(self, chunk):
        super().compute(chunk)
        self.states[chunk.sequence] = advance(self.states[chunk.sequence] if chunk.position else 0, chunk.tokens)

    def _sample(self, chunk):
        return [next_token(self.states[chunk.sequence], self.storage.read(chunk.sequence))]

    def reused(self, prompt, max_tokens=3, **options):
        request = self.submit(prompt, max_tokens, **options)
        assert self.finish()[request] == run_alone(prompt, max_tokens)
        return self.results[request].cached_tokens


def test_a_prompt_resumes_near_its_end_and_a_follow_up_at_the_end_of_the_answer():
    runtime = Hybrid(32)
    assert [runtime.reused(PROMPT) for _ in range(2)] == [0, 96]
    assert runtime.reused([*PROMPT, *run_alone(PROMPT, 3), 1]) == 102


def test_the_second_visitor_of_a_branch_pays_and_the_third_does_not():
    runtime = Hybrid(64)
    assert [runtime.reused([*PROMPT, *[own] * 30]) for own in range(3)] == [0, 0, 96]


def test_requests_that_arrive_together_compute_their_stem_once():
    runtime = Hybrid(32)
    prompts = [[*PROMPT, *[own] * 10] for own in range(8)]
    requests = [runtime.submit(prompt, 3) for prompt in prompts]
    assert runtime.finish() == {
        request: run_alone(prompt, 3) for request, prompt in zip(requests, prompts, strict=True)
    }
    stats = runtime.scheduler.stats()
    assert (stats.prefill_tokens, stats.peak_running) == (96 + 8 * 14, 8)


def test_a_chunk_that_ends_at_a_snapshot_leaves_room_for_the_rest_of_its_prompt():
    runtime = Hybrid(50, batch_tokens=2048)
    for first in (0, 1000):
        runtime.submit(list(range(first, first + 600)), 1)
    runtime.finish()
    assert runtime.scheduler.stats().preemptions == 0


@pytest.mark.parametrize(("snapshots", "recomputes"), [(1000, False), (0, True)])
def test_a_preempted_request_resumes_from_its_snapshot(snapshots, recomputes):
    runtime = Hybrid(8, snapshots, swap={"host_bytes": 1 << 20})
    requests = [runtime.submit(PROMPT[i : i + 40], 60) for i in range(2)]
    assert runtime.finish() == {request: run_alone(PROMPT[i : i + 40], 60) for i, request in enumerate(requests)}
    stats = runtime.scheduler.stats()
    assert (stats.preemptions > 0, stats.prefill_tokens > 80) == (True, recomputes)


def test_a_cancelled_step_leaves_no_snapshot_of_its_state():
    runtime = Hybrid(16)
    request = runtime.submit(PROMPT, 9)
    for _ in range(4):
        runtime.step()
    runtime.states[runtime.scheduler.next_step()[0].sequence] = -1
    runtime.scheduler.cancel_step()
    assert runtime.finish() == {request: run_alone(PROMPT, 9)}


def test_a_fork_takes_its_parents_state():
    runtime = Hybrid(16, snapshots=0)
    parent = runtime.submit(PROMPT, 1, keep=True)
    while runtime.step():
        pass
    child = runtime.submit([*PROMPT, 5], 3, parent=parent)
    while runtime.step():
        pass
    assert (runtime.results[child].cached_tokens, runtime.results[child].tokens) == (100, run_alone([*PROMPT, 5], 3))


def test_snapshots_keep_to_their_budget_and_old_ones_go_first():
    runtime = Hybrid(64, snapshots=6)
    runtime.reused(PROMPT)
    for own in range(20):
        assert runtime.reused([500 + own] * 20) == 0
        assert runtime.reused(PROMPT) == 96
        assert runtime.cache.stats().snapshot_bytes <= 6 * SNAPSHOT_BYTES
    assert (runtime.reused([519] * 20), runtime.reused([500] * 20)) == (16, 0)


def grow(runtime, chat, turns, length=20):
    for _ in range(turns):
        chat = [*chat, *[len(chat)] * length]
        runtime.reused(chat)
        chat += run_alone(chat, 3)
    return chat


def test_a_chats_newest_snapshot_outlives_the_superseded_ones_of_a_busier_chat():
    runtime = Hybrid(128, snapshots=8)
    waiting = grow(runtime, PROMPT, 1)
    grow(runtime, [500], 15)
    assert runtime.reused([*waiting, 1]) >= len(waiting) - 7


def test_snapshots_thin_out_evenly_along_a_chat():
    runtime = Hybrid(128, snapshots=10)
    chat = grow(runtime, [500], 60)
    lost = [end - runtime.cache.match(chat[: end + 1]) for end in range(0, len(chat), 7)]
    assert max(lost) <= len(chat) / 4


def test_a_full_store_keeps_snapshots_by_the_same_rule(tmp_path):
    """Half of the store holds 12 snapshots, and the busy chat takes 30."""
    bytes_each = 1 << 16
    copies = Snapshots(bytes_each, lambda _: bytes(bytes_each), lambda *_: None, 2 * bytes_each)
    cache = Storage.with_cache(128, swap={"store": tmp_path, "store_bytes": 24 * bytes_each}, snapshots=copies).cache
    cache.append(0, len(PROMPT))
    cache.take_snapshot(0, PROMPT)
    for turn in range(1, 31):
        cache.append(1, 20)
        cache.take_snapshot(1, [500] * 20 * turn)
    assert (cache.match([*PROMPT, 1]), cache.match([500] * 601)) == (100, 600)
    assert 10 <= len(list(tmp_path.glob("*.snapshot"))) <= 12


def test_the_budget_counts_the_index_that_snapshots_keep_alive():
    """A snapshot of one byte keeps 1,000 nodes, which take a third of a MiB. A shared start counts once."""

    def held(prompts):
        cache = Cache(1024, snapshots=Snapshots(1, lambda _: b"s", lambda *_: None, 1 << 20))
        for prompt in prompts:
            cache.append(0, len(prompt))
            cache.take_snapshot(0, prompt)
            cache.free(0)
        assert cache.stats().snapshot_bytes <= 1 << 20
        return cache.stats().snapshots

    assert 5 <= held([own] * 16000 for own in range(30)) <= 8
    assert held([0] * 15990 + [own] * 10 for own in range(30)) == 30


@pytest.mark.parametrize("difference", [{"scope": "another"}, {"inputs": {90: b"an image"}}, {"share": False}])
def test_a_snapshot_is_not_used_for_another_scope_or_input(difference):
    runtime = Hybrid(32)
    runtime.reused(PROMPT[:99])
    assert (runtime.reused(PROMPT[:99], **difference), runtime.reused(PROMPT[:99])) == (0, 95)


def test_a_private_request_leaves_no_snapshot(tmp_path):
    runtime = Hybrid(8, swap={"host_bytes": 1 << 20, "store": tmp_path})
    for i in range(2):
        runtime.submit(PROMPT[i : i + 40], 60, share=False)
    for _ in range(50):
        runtime.step()
    runtime.cache.save()
    assert runtime.cache.stats().snapshots == 1
    runtime.finish()
    assert (runtime.cache.stats().snapshots, list(tmp_path.iterdir())) == (0, [])


@pytest.mark.parametrize("snapshots", [1, 1000])
def test_snapshots_outlive_the_process_in_the_store(tmp_path, snapshots):
    for reused in (0, 96):
        runtime = Hybrid(16, snapshots, swap={"store": tmp_path})
        assert runtime.reused(PROMPT) == reused
        runtime.cache.save()


def test_a_damaged_or_failed_snapshot_ends_in_a_warning_and_a_recompute(tmp_path):
    runtime = Hybrid(16, swap={"store": tmp_path})
    runtime.reused(PROMPT)
    runtime.cache.save()
    runtime.failing = True
    with pytest.warns(ggml_paged.SwapWarning, match="a snapshot could not be restored"):
        assert runtime.reused(PROMPT) == 0
    for path in tmp_path.glob("*.snapshot"):
        path.write_bytes(path.read_bytes()[:-1])
    with pytest.warns(ggml_paged.SwapWarning, match="snapshot: it is cut short"):
        assert Hybrid(16, swap={"store": tmp_path}).reused(PROMPT) == 0


def test_a_cache_without_a_scheduler_takes_and_restores_snapshots():
    written = []
    cache = Cache(8, snapshots=Snapshots(1, lambda _: b"s", lambda *given: written.append(given)))
    cache.append(0, 37)
    with pytest.raises(ValueError, match="36 are given and sequence 0 has 37"):
        cache.take_snapshot(0, PROMPT[:36])
    cache.take_snapshot(0, PROMPT[:37])
    assert (cache.match(PROMPT), cache.match(PROMPT[:37]), cache.match(PROMPT, others=[Cache(8)])) == (37, 0, 0)
    assert (cache.attach(1, PROMPT), cache.length(1), written) == (37, 37, [(1, b"s")])
    assert cache.table(1)[:2] == cache.table(0)[:2]


@pytest.mark.parametrize("hash_function", [None, lambda seed, data: 7], ids=["built-in hash", "constant hash"])
@pytest.mark.parametrize("seed", range(8))
def test_random_traffic_gives_every_request_its_own_tokens(tmp_path, seed, hash_function):
    chance = random.Random(seed)
    swap = {"host_bytes": chance.choice([0, 2000, 1 << 20]), "store": tmp_path}
    budget, batch_tokens = chance.choice([1, 3, 1000]), chance.choice([7, 64])
    runtime = Hybrid(12, budget, swap, hash_function, batch_tokens=batch_tokens, max_sequences=4)
    texts, expected = [[]], {}
    for _ in range(60):
        stem = chance.choice(texts)
        prompt = (stem[: chance.choice([len(stem), chance.randint(0, 90)])] + chance.choices([0, 1], k=20))[:110]
        answer = run_alone(prompt, chance.randint(1, 30))
        expected[runtime.submit(prompt, len(answer), share=chance.random() < 0.9)] = answer
        texts.append(prompt + answer)
        for _ in range(chance.randint(0, 20)):
            runtime.step()
    assert runtime.finish() == expected
