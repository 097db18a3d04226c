"""The prompts that `demo` and `verify` run, and the rules that `verify` applies to both the engine and a server."""

import re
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


def has_no_kernel(description: str) -> bool:
    """True if the log line says that every layer is on a GPU where we have no kernel, or none that beats stock's.

    The pool still places, shares and swaps the cells there, and that is what `verify` then checks.
    """
    reasons = re.findall(r"; stock attention in layers? [\d,-]+ \((.{,50})", description)
    expected = ("no kernel for this device", "the kernel cuda-tensor cannot take these heads")
    return "paged attention in 0 of" in description and bool(reasons) and all(r.startswith(expected) for r in reasons)
