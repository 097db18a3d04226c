"""Tests the cache and the scheduler under random calls, against a naive model of what every cell holds."""

import tempfile

import pytest
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

import ggml_paged
from runtime import Runtime, run_alone
from storage import Storage

pytestmark = pytest.mark.filterwarnings("ignore::ggml_paged.SwapWarning")

SETTINGS = settings(
    max_examples=150,
    stateful_step_count=60,
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
CELLS = 48

# The lists have few distinct tokens, in long stretches, so that prefixes are often shared.
token_lists = st.lists(st.tuples(st.integers(0, 1), st.integers(1, 9)), min_size=1, max_size=3).map(
    lambda stretches: [token for token, count in stretches for _ in range(count)]
)
caches = {
    "block_size": st.sampled_from([1, 4, 8]),
    "window": st.sampled_from([None, None, None, 1, 6]),
    "tier": st.sampled_from([None, "host", "disk"]),
    "collides": st.booleans(),
}


class WithCache(RuleBasedStateMachine):
    def cache_options(self, block_size, window, tier, collides):
        self.folder, self.window = tempfile.TemporaryDirectory(), window
        swap = {
            "host": {"host_bytes": 7000},
            "disk": {"host_bytes": 1500, "store": self.folder.name, "store_bytes": 5000},
        }
        return (
            CELLS // block_size,
            block_size,
            window,
            swap.get(tier),
            (lambda seed, data: len(data)) if collides else None,
        )


class Scheduling(WithCache):
    @initialize(batch_tokens=st.sampled_from([3, 16]), sequences=st.integers(1, 5), **caches)
    def start(self, batch_tokens, sequences, **cache):
        options = {"batch_tokens": batch_tokens, "max_sequences": sequences, "ageing_steps": 3}
        self.runtime = Runtime(*self.cache_options(**cache), **options)
        self.requests, self.kept = {}, []

    def unfinished(self):
        return sorted(self.requests.keys() - self.runtime.results.keys())

    @rule(
        prompt=token_lists,
        new=st.integers(1, 21),
        priority=st.integers(0, 2),
        fork=st.booleans(),
        keep=st.booleans(),
        share=st.booleans(),
    )
    def submit(self, prompt, new, fork, **options):
        parent = max(self.requests) if fork and self.requests else None
        if parent is not None:
            asked, answered = self.requests[parent]
            prompt = ((asked + answered)[: 3 * len(prompt) % 25] + prompt)[:27]
        request = self.runtime.submit(prompt, new, parent=parent, **options)
        self.requests[request] = (prompt, run_alone(prompt, new, self.window))
        self.kept += [request] * options["keep"]

    @rule(count=st.integers(1, 4))
    def step(self, count):
        for _ in range(count):
            assert bool(self.unfinished()) == bool(self.runtime.step())

    @precondition(unfinished)
    @rule(data=st.data(), start=st.integers(1, 6), count=st.integers(1, 8))
    def draft(self, data, start, count):
        request = data.draw(st.sampled_from(self.unfinished()))
        self.runtime.scheduler.set_draft(request, self.requests[request][1][start : start + count])

    @precondition(unfinished)
    @rule(data=st.data())
    def abort(self, data):
        request = data.draw(st.sampled_from(self.unfinished()))
        self.runtime.scheduler.abort(request)
        del self.requests[request]

    @precondition(unfinished)
    @rule()
    def fail_half_way_through_a_step(self):
        chunk = self.runtime.scheduler.next_step()[0]
        self.runtime.storage.append(chunk.sequence, [-9] * len(chunk.tokens))
        self.runtime.scheduler.cancel_step()

    @rule(failing=st.booleans())
    def break_or_mend_swapping(self, failing):
        self.runtime.storage.failing = failing

    @invariant()
    def the_references_add_up(self):
        self.runtime.cache.check()

    def teardown(self):
        if not hasattr(self, "runtime"):
            return
        for _ in range(3000):
            if not self.runtime.step():
                break
        assert {i: result.tokens for i, result in self.runtime.results.items()} == {
            i: r[1] for i, r in self.requests.items()
        }
        self.runtime.scheduler.close()
        self.runtime.cache.append(0, CELLS)
        self.folder.cleanup()


class Caching(WithCache):
    sequences = st.integers(0, 3)

    @initialize(**caches)
    def start(self, **cache):
        self.storage = Storage.with_cache(*self.cache_options(**cache))
        self.cache, self.held, self.swaps = self.storage.cache, {}, cache["tier"] is not None

    def write(self, sequence, tokens):
        """Appends the tokens. A cell's content depends on all the tokens before it, as KV does."""
        before = self.held.get(sequence, [])
        try:
            self.storage.append(sequence, self.contents(before + tokens)[len(before) :])
        except ggml_paged.PoolFullError:
            stats = self.cache.stats()  # The tokens need at most their own blocks, and one for a copy.
            assert stats.total_blocks - stats.used_blocks <= -(-len(tokens) // stats.block_size)
            return
        self.held[sequence] = before + tokens

    @staticmethod
    def contents(tokens):
        return [hash(tuple(tokens[: i + 1])) for i in range(len(tokens))]

    @rule(sequence=sequences, tokens=token_lists, publish=st.booleans())
    def append(self, sequence, tokens, publish):
        if sequence not in self.held:
            matched = self.cache.match(tokens)
            attached = self.cache.attach(sequence, tokens[:matched])
            assert attached == self.cache.length(sequence) <= matched
            assert attached == matched or self.swaps  # The pool may have no free block to swap into.
            if length := self.cache.length(sequence):
                self.held[sequence], tokens = tokens[:length], tokens[length:]
        self.write(sequence, tokens)
        if publish and sequence in self.held:
            self.cache.publish(sequence, self.held[sequence])

    @rule(parent=sequences, child=sequences)
    def fork(self, parent, child):
        if parent in self.held and child not in self.held:
            self.cache.fork(parent, child)
            self.held[child] = self.held[parent]

    @rule(sequence=sequences, length=st.integers(0, 20))
    def truncate(self, sequence, length):
        if length <= len(self.held.get(sequence, ())) and sequence in self.held:
            try:
                self.cache.truncate(sequence, length)
            except ggml_paged.InvalidArgumentError:
                assert self.window
                return
            self.held = {s: t[:length] if s == sequence else t for s, t in self.held.items() if s != sequence or length}

    @invariant()
    def each_sequence_reads_its_own_tokens(self):
        self.cache.check()
        first = -max(1, self.window - 1) if self.window else 0
        for sequence, tokens in self.held.items():
            assert self.storage.read(sequence)[first:] == self.contents(tokens)[first:]

    def teardown(self):
        if hasattr(self, "cache"):
            for sequence in self.held:
                self.cache.free(sequence)
            self.cache.append(0, CELLS)
            self.folder.cleanup()


TestScheduling, TestCaching = Scheduling.TestCase, Caching.TestCase
TestScheduling.settings = TestCaching.settings = SETTINGS
