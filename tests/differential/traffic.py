"""What the clients ask. It follows from the seed and the oracle's answers alone."""

from dataclasses import dataclass

from .kinds import LETTERS

LONGEST_PROMPT = 200
MOST_NEW_TOKENS = 40

# No other prompt holds these tokens, so a file that does was written for a private request.
SECRET = (251, 252, 253, 254)


@dataclass(frozen=True)
class Question:
    """Holds everything that may change an answer."""

    prompt: tuple
    tokens: int
    stop: tuple = ()
    seed: int | None = None  # Without a seed the answer is greedy.
    adapter: tuple | None = None  # (index, scale)
    shift: tuple | None = None  # (n_keep, n_discard), if the answer may shift its context


@dataclass(frozen=True)
class Answer:
    tokens: list
    text: str
    logprobs: list  # These are the likeliest tokens' at each position.


@dataclass(frozen=True)
class Request:
    question: Question
    right: Answer
    n: int
    salt: str | None
    private: bool
    must_miss: bool  # The request is private, or no earlier one had its salt.
    priority: int
    streams: bool
    leaves_after: int | None  # The client disconnects after this many tokens.


class Traffic:
    def __init__(self, chance, kind, oracle):
        self._chance, self._kind, self._oracle = chance, kind, oracle
        self._longest = (kind.context - 2 if kind.context else LONGEST_PROMPT) - len(SECRET)
        self._recent = []
        self._count = 0

    def _tokens(self, most, least=1):
        return tuple(self._chance.choices(range(128), k=self._chance.randint(least, most)))

    def _prompt_after(self, earlier):
        chance, prompt = self._chance, earlier.question.prompt
        text = prompt + tuple(earlier.right.tokens)
        near_the_end = max(1, chance.choice([len(prompt), len(text)]) - chance.randint(0, 7))
        cut = chance.choice([near_the_end, chance.randint(1, len(text))])
        follow_up, repeat, branch = text + self._tokens(20, 0), prompt, text[:cut] + self._tokens(20)
        return chance.choices([follow_up, repeat, text[:cut], branch], [4, 1, 2, 3])[0]

    def request(self, private=False):
        chance = self._chance
        self._count += 1
        prompt = self._tokens(chance.choice([30, min(150, self._longest)]))
        salt = chance.choice([None, None, None, "a", "b"])
        adapter = chance.choice([None, *((i, scale) for i in range(len(self._kind.adapters)) for scale in (0.5, 1.0))])
        if self._recent and chance.random() < 0.85:
            earlier = chance.choice(self._recent[-chance.choice([4, 12, 40]) :])
            if len(longer := self._prompt_after(earlier)) <= self._longest:
                prompt = longer
            if chance.random() < 0.85:
                salt, adapter = earlier.salt, earlier.question.adapter
        has_new_salt = chance.random() < 0.05
        private = private or chance.random() < 0.1
        is_secret = private and chance.random() < 0.5
        tokens = chance.randint(1, chance.choice([8, MOST_NEW_TOKENS]))
        may_shift = bool(self._kind.context) and len(prompt) + tokens >= self._longest
        n = 1 if may_shift else chance.choices([1, 2, 3], [10, 1, 1])[0]  # The server refuses to shift several answers.
        streams = n == 1 and chance.random() < 0.3
        is_sampled = n == 1 and chance.random() < 0.2
        question = Question(
            SECRET + prompt if is_secret else prompt,
            tokens,
            ("".join(chance.choices(LETTERS, k=chance.randint(1, 3))),) if chance.random() < 0.35 else (),
            self._count if is_sampled else None,
            adapter,
            (chance.choice([0, 4, 20, 60]), chance.choice([0, 7, 30, 70])) if may_shift else None,
        )
        request = Request(
            question,
            self._oracle(question),
            n,
            f"new {self._count}" if has_new_salt else salt,
            private,
            private or has_new_salt,
            chance.choice([0, 0, 0, 1]),
            streams,
            chance.randint(0, question.tokens) if streams and chance.random() < 0.35 else None,
        )
        if not is_secret and not has_new_salt:
            self._recent = [*self._recent[-40:], request]
        return request
