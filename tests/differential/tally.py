"""Judges the answers, and counts what the traffic has made happen."""

import math
import struct
import threading
from collections import Counter

from .traffic import SECRET

ROUNDING = 0.05  # Outside exact mode, a log-probability may be this far from stock's.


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
        self._record(request.question, [name for name, is_wrong in faults.items() if is_wrong], cached)
        self.add(answers=1, cached_tokens=cached)

    def judge_nearly(self, question, answer, right, is_leak=False):
        """Judges an answer that rounds otherwise than `right`. The two may part only where the likeliest tokens tie."""
        faults = ["reuse"] if is_leak else []
        for ours, theirs in zip(answer.logprobs, right.logprobs, strict=True):
            (token, logprob), (right_token, best) = ours[0], theirs[0]
            if max(abs(logprob - best), best - dict(theirs).get(token, -math.inf)) > ROUNDING:
                faults.append("probabilities")
            if faults or token != right_token:
                break
        self._record(question, faults, None)
        self.add(answers=1)

    def judge_fields(self, question, answer, other):
        """Judges two responses that must be the same in every field."""
        self._record(question, [name for name in answer | other if answer.get(name) != other.get(name)], None)
        self.add(answers=1)

    def judge_start(self, request, tokens):
        """Judges the part of a stream that came before its client left."""
        right = request.right.tokens[: request.leaves_after + 1]
        self._record(request.question, ["first tokens"] if tokens != right else [], None)
        self.add(disconnects=1)

    def _record(self, question, faults, cached):
        if faults:
            self.wrong.append(f"wrong {', '.join(faults)} with {cached} cached, under {self.setting}: {question}")


def assert_no_secret_in(store):
    secret = struct.pack(f"{len(SECRET)}i", *SECRET)
    assert {secret in path.read_bytes() for path in store.iterdir()} == {False}
