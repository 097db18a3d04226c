"""Makes seeded traces of the requests that coding agents send."""

import math
import random
import string
from collections.abc import Iterator
from dataclasses import dataclass

Message = dict[str, str]

# As the templates of thinking models do, this one keeps reasoning only after the user's last message.
TEMPLATE = (
    "{% set last = namespace(user=0) %}"
    "{% for m in messages %}{% if m.role == 'user' %}{% set last.user = loop.index0 %}{% endif %}{% endfor %}"
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' }}"
    "{% if m.role == 'assistant' and loop.index0 > last.user %}"
    "{{ '<think>\\n' + (m.reasoning_content or '') + '\\n</think>\\n\\n' }}{% endif %}"
    "{{ m.content + '<|im_end|>\\n' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n<think>\\n' }}{% endif %}"
)

# Lengths are in characters, each of which is a token of our random models. A chat that has grown past the first length
# is replaced by a summary, so that none reaches the second.
SUMMARY_LENGTH = 16000
MAX_LENGTH = 20480


@dataclass(frozen=True)
class Call:
    """A request, and the answer that the model is made to give."""

    messages: list[Message]
    reasoning: str
    reply: str

    @property
    def answer(self) -> str:
        return f"{self.reasoning}\n</think>\n\n{self.reply}"


class _Trace(random.Random):
    def text(self, shortest: int, longest: int) -> str:
        """Short texts are commoner than long ones: the logarithm of the length is spread evenly."""
        length = round(math.exp(self.uniform(math.log(shortest), math.log(longest))))
        return "".join(["a", *self.choices(string.ascii_lowercase + " ", k=length - 2), "."])

    def message(self, role: str, shortest: int, longest: int) -> Message:
        return {"role": role, "content": self.text(shortest, longest)}

    def answer(self, chat: list[Message]) -> Iterator[Call]:
        call = Call(list(chat), self.text(20, 120), self.text(10, 40))
        yield call
        chat.append({"role": "assistant", "content": call.reply, "reasoning_content": call.reasoning})

    def sub_agent(self, system: str) -> Iterator[Call]:
        chat = [{"role": "system", "content": system[: len(system) // 2] + self.text(300, 600)}]
        chat.append(self.message("user", 100, 400))
        for _ in range(self.randint(3, 15)):
            if _length(chat) < SUMMARY_LENGTH:
                yield from self.answer(chat)
                chat.append(self.message("tool", 100, 2000))

    def agent(self, system: str) -> Iterator[Call]:
        chat = [{"role": "system", "content": system}]
        while True:
            turns = [i for i, message in enumerate(chat) if message["role"] == "user"]
            if turns and self.random() < 0.2:  # The user edits an earlier message.
                del chat[self.choice(turns) :]
            chat.append(self.message("user", 30, 600))
            for _ in range(self.randint(3, 30)):
                yield from self.answer(chat)
                if self.random() < 0.03:
                    yield from self.sub_agent(system)
                chat.append(self.message("tool", 100, 2000))
                if self.random() < 0.03:
                    _blank_old_results(chat)
                if _length(chat) > SUMMARY_LENGTH:
                    chat[1:] = [self.message("user", 500, 1500)]
            yield from self.answer(chat)


def _length(chat: list[Message]) -> int:
    """Returns an upper estimate of the chat's length under the template."""
    return sum(len(text) + 15 for message in chat for text in message.values())


def _blank_old_results(chat: list[Message]) -> None:
    for i in [i for i, message in enumerate(chat) if message["role"] == "tool"][:-3]:
        chat[i] = {"role": "tool", "content": "[cleared]"}


def agent_trace(seed: int, calls: int) -> list[Call]:
    """Returns the calls of one to four agents that share a system prompt, and that take turns at random."""
    trace = _Trace(seed)
    system = trace.text(1500, 3000)
    agents = [trace.agent(system) for _ in range(trace.randint(1, 4))]
    return [next(trace.choice(agents)) for _ in range(calls)]
