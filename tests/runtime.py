"""A runtime that drives the scheduler with a made-up model."""

from ggml_paged import Scheduler
from storage import Storage

MAX_STEPS = 100_000


def next_token(tokens):
    """Returns the made-up model's next token, which depends on every token that the model reads."""
    return hash(tuple(tokens)) % 1000


def run_alone(prompt, max_tokens, window=None):
    tokens = list(prompt)
    for _ in range(max_tokens):
        tokens.append(next_token(tokens[-(window or 0) :]))
    return tokens[len(prompt) :]


class Runtime:
    def __init__(self, blocks, block_size=16, window=None, swap=None, hash_function=None, **options):
        self.storage = Storage.with_cache(blocks, block_size, window, swap, hash_function)
        self.cache, self.window = self.storage.cache, window
        self.scheduler = Scheduler(self.cache, **options)
        self.submit = self.scheduler.submit
        self.results = {}
        self.sampled = set()  # These requests got a token in the latest step.

    def step(self):
        chunks = self.scheduler.next_step()
        for chunk in chunks:
            self.compute(chunk)
        self.sampled = {chunk.request for chunk in chunks if chunk.samples}
        if chunks:
            sampled = [token for chunk in chunks if chunk.samples for token in self._sample(chunk)]
            self.results |= {result.request: result for result in self.scheduler.commit(sampled)}
        return [(chunk.request, len(chunk.tokens)) for chunk in chunks]

    def compute(self, chunk):
        self.storage.append(chunk.sequence, chunk.tokens)

    def _sample(self, chunk):
        read = self.storage.read(chunk.sequence)
        return [next_token(read[:end][-(self.window or 0) :]) for end in range(len(read) - chunk.drafts, len(read) + 1)]

    def finish(self):
        assert any(not self.step() for _ in range(MAX_STEPS)), f"requests are unfinished after {MAX_STEPS:,} steps"
        self.cache.check()
        assert self.cache.stats().used_blocks == 0
        return {request: result.tokens for request, result in self.results.items()}
