"""Runs the same requests with the pool's memory mapped on demand and taken at the start, and compares the two."""

import random
import statistics
import time
from pathlib import Path

from ggml_paged import Engine, Error

from .report import table

ROUNDS = 3
SIDES = {"at the start": False, "on demand": True}


def on_demand(model: Path, emulator: bool) -> str:
    """Each round starts with no page mapped. Where the blocks lie changes no bit, so the tokens must be the same."""
    sequences, length, new = (2, 150, 3) if emulator else (32, 2048, 64)
    chance = random.Random(0)
    prompts = [chance.choices(range(512), k=length) for _ in range(sequences)]
    seconds: dict[str, list[float]] = {side: [] for side in SIDES}
    answers = set()
    for _ in range(1 if emulator else ROUNDS):
        for side, is_on in SIDES.items():
            with Engine(model, 4096 if emulator else 262144, sequences, on_demand=is_on) as engine:
                if ("GPU memory on demand" in engine.info.description) != is_on:
                    raise Error(f"the memory did not come {side}: {engine.info.description}")
                engine.generate([prompts[0][::-1]], new, ignore_eos=True)  # This loads the kernels.
                engine.trim(evict=True)
                start = time.perf_counter()
                completions = engine.generate(prompts, new, ignore_eos=True)
                seconds[side].append(time.perf_counter() - start)
                answers.add(tuple(tuple(completion.tokens) for completion in completions))
    if len(answers) > 1:
        raise Error("the tokens differ when the memory comes on demand")
    rows = [(side, f"{statistics.median(s):.2f}", f"{min(s):.2f} to {max(s):.2f}") for side, s in seconds.items()]
    heading = f"{sequences} prompts of {length} tokens, with {new} new tokens each. The tokens are the same."
    return f"{heading}\n\n{table(['Memory', 'Seconds', 'Range'], rows)}"
