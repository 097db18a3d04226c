"""The prompts that `demo` and `verify` run, and what `verify` asks alike of the engine and of a server."""

from pathlib import Path

from ._errors import InvalidArgumentError

TOLERANCE_FLOOR = 1e-4

# The lengths lie around the edges of blocks and of the kernel's tiles.
PROMPT_LENGTHS = (1, 129, 16, 47, 5, 64, 17, 190, 31, 15, 80, 33, 9, 63, 100, 23)


def questions() -> list[str]:
    return Path(__file__).with_name("questions.txt").read_text(encoding="utf-8").splitlines()


def passages(count: int) -> list[str]:
    """Returns long stretches of real text, each of which starts with another question."""
    lines = questions()
    return ["\n".join(lines[i % len(lines) :] + lines) for i in range(count)]


def require_room_to_preempt(sequences: int, new_tokens: int) -> None:
    if sequences < 2 or new_tokens < 17:
        raise InvalidArgumentError("to force a preemption, verify needs at least 2 sequences and 17 new tokens")
