"""Judges the answers, and counts what the traffic has made happen."""

import struct
import threading
from collections import Counter

from .traffic import SECRET


class Tally:
    def __init__(self):
        self.counts = Counter()
        self.wrong = []
        self.setting = ""  # The report of a wrong answer names the settings of its run.
        self._lock = threading.Lock()

    def add(self, **counts):
        with self._lock:
            self.counts.update(counts)

    def judge(self, request, answer, cached):
        """The server leaves a stop string's tokens out of the probabilities, unless it streams."""
        right = request.right
        faults = {
            "tokens": answer.tokens != right.tokens,
            "text": answer.text != right.text,
            "probabilities": answer.logprobs != right.logprobs[: len(answer.logprobs)],
            "number of probabilities": len(answer.logprobs) < len(right.tokens) - len("".join(request.question.stop)),
            "reuse": request.must_miss and cached > 0,
        }
        self._record(request, [name for name, is_wrong in faults.items() if is_wrong], cached)
        self.add(answers=1, cached_tokens=cached)

    def judge_start(self, request, tokens):
        """Judges the part of a stream that came before its client left."""
        right = request.right.tokens[: request.leaves_after + 1]
        self._record(request, ["first tokens"] if tokens != right else [], None)
        self.add(disconnects=1)

    def _record(self, request, faults, cached):
        if faults:
            self.wrong.append(
                f"wrong {', '.join(faults)} with {cached} cached, under {self.setting}: {request.question}"
            )


def assert_no_secret_in(store):
    secret = struct.pack(f"{len(SECRET)}i", *SECRET)
    assert {secret in path.read_bytes() for path in store.iterdir()} == {False}
