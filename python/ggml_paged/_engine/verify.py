"""Checks that the paged path is equivalent to stock. docs/equivalence.md says what "equivalent" means."""

import hashlib
import random
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from .._errors import InvalidArgumentError
from .._progress import progress
from .._samples import PROMPT_LENGTHS, TOLERANCE_FLOOR, has_no_kernel, passages, require_room_to_preempt
from .engine import Engine, OnLogits
from .stock import StockMode, kv_tokens_for

# Exact mode splits the keys every 512 tokens (split-K), so its first prompt is long enough to be split.
EXACT_PROMPT_LENGTHS = (530, *PROMPT_LENGTHS)

# In exact mode these runs come first, teacher-forced. Every later run must match the first run bit for bit.
EXACT_RUNS: dict[str, dict[str, Any]] = {
    "alone": {"max_sequences": 1},
    "steps of 7, blocks of 4, 1 thread": {"batch_tokens": 7, "max_sequences": 3, "block_size": 4, "threads": 1},
    "steps of 61, blocks of 64, 3 threads": {"batch_tokens": 61, "max_sequences": 5, "block_size": 64, "threads": 3},
}

# These runs reuse KV. They take the first few prompts, teacher-forced.
REUSE_RUNS = ("prefix hits", "host swap", "disk swap", "forks")
REUSE_SEQUENCES = 4

# Without flash attention stock sums in f32 throughout, so it is the closest of its modes to the truth.
REFERENCE_MODE = StockMode(unified=True, flash=False)
OTHER_MODES = (StockMode(unified=True, flash=True), StockMode(unified=False, flash=True))


@dataclass(frozen=True)
class TokenDifference:
    """A place where the two paths chose different tokens.

    `position` is that of the logits behind the choice. `margin` is how far stock's logit for its own token lay above
    its logit for ours.
    """

    sequence: int
    position: int
    stock_token: int
    paged_token: int
    margin: float


@dataclass
class PagedRun:
    """The outcome of one run of the paged path.

    unequal_positions: in exact mode, how many positions have logits that differ in any bit from the run "alone".
    diverged: each sequence's first differing token, when it generates freely.
    flipped: every position whose top token differs, when it is teacher-forced.
    """

    name: str
    kv_tokens: int
    description: str = ""
    preemptions: int = 0
    op_runs: int = 0
    cached_tokens: int = 0
    swapped_in_bytes: int = 0
    positions: int = 0
    largest_difference: float = 0.0
    unequal_positions: int | None = None
    diverged: list[TokenDifference] = field(default_factory=list)
    flipped: list[TokenDifference] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Report:
    model: str
    sequences: int
    new_tokens: int
    stock_difference: float
    tolerance: float
    runs: list[PagedRun]
    passed: bool
    exact: bool


class _Reference:
    """Stock's greedy tokens and its logits at every position. The logits can take gigabytes, so they go to a file."""

    def __init__(self, prompts: list[list[int]], new_tokens: int, vocabulary_size: int, file: IO[bytes]) -> None:
        self.prompts = prompts
        self.new_tokens = new_tokens
        self.tokens: list[list[int]] = []
        # In exact mode, this has a digest of the first paged run's logits, by sequence and position.
        self.digests: dict[tuple[int, int], bytes] | None = None
        self._first_rows = np.cumsum([0] + [len(prompt) + new_tokens - 1 for prompt in prompts])
        self._row_bytes = 4 * vocabulary_size
        self._file = file

    @property
    def positions(self) -> int:
        return int(self._first_rows[-1])

    def record(self, sequence: int, position: int, logits: NDArray[np.float32]) -> None:
        self._seek(sequence, position)
        self._file.write(logits.tobytes())

    def logits(self, sequence: int, position: int) -> NDArray[np.float32]:
        self._seek(sequence, position)
        return np.frombuffer(self._file.read(self._row_bytes), dtype=np.float32)

    def difference(self, sequence: int, position: int, token: int) -> TokenDifference:
        logits = self.logits(sequence, position)
        return TokenDifference(sequence, position, int(logits.argmax()), token, float(logits.max() - logits[token]))

    def _seek(self, sequence: int, position: int) -> None:
        self._file.seek((int(self._first_rows[sequence]) + position) * self._row_bytes)


class _Comparison:
    """An `on_logits` callback that compares each position's logits with the reference's."""

    def __init__(self, reference: _Reference) -> None:
        self._reference = reference
        self.seen: set[tuple[int, int]] = set()
        self.largest = 0.0
        self.unequal: set[tuple[int, int]] = set()
        self.flipped: dict[tuple[int, int], TokenDifference] = {}

    def __call__(self, sequence: int, position: int, logits: NDArray[np.float32]) -> None:
        expected = self._reference.logits(sequence, position)
        # A model may rule a token out with -inf, on both sides. A NaN counts as the largest difference there is.
        gaps = np.abs(np.subtract(logits, expected, out=np.zeros_like(logits), where=logits != expected))
        self.largest = max(self.largest, float(np.nan_to_num(gaps.max(), nan=float(np.finfo(np.float32).max))))
        self.seen.add((sequence, position))
        if (digests := self._reference.digests) is not None:
            digest = hashlib.sha256(logits.tobytes()).digest()
            if digests.setdefault((sequence, position), digest) != digest:
                self.unequal.add((sequence, position))
        if (token := int(logits.argmax())) != expected.argmax():
            self.flipped[sequence, position] = self._reference.difference(sequence, position, token)


def verify(
    model: Path,
    sequences: int = 32,
    new_tokens: int = 64,
    threads: int | None = None,
    gpu_layers: int | None = None,
    exact: bool = False,
) -> Report:
    """Runs stock in several modes to set the tolerance, and then compares each paged run with the reference."""
    require_room_to_preempt(sequences, new_tokens)
    lengths = EXACT_PROMPT_LENGTHS if exact else PROMPT_LENGTHS
    ample_tokens = kv_tokens_for(sequences, max(lengths) + new_tokens)
    hardware: dict[str, Any] = {"threads": threads, "gpu_layers": gpu_layers}

    def paged(kv_tokens: int, **settings: Any) -> Engine:
        settings = {"max_sequences": sequences, **hardware, **settings}
        return Engine(model, kv_tokens, exact=exact, **settings)

    with paged(ample_tokens) as engine:  # If exact mode refuses the model, this fails before stock's long runs.
        description = engine.info.description
    reorders_sums = (
        exact or has_no_kernel(description) or any(part in description for part in (" matmul for ", "cuda-"))
    )
    with tempfile.TemporaryFile() as file:
        with REFERENCE_MODE.engine(model, ample_tokens, sequences, **hardware) as engine:
            reference = _Reference(
                _prompts(engine, sequences, lengths, new_tokens), new_tokens, engine.info.vocabulary_size, file
            )
            reference.tokens = _generate(engine, reference, f"Stock, {REFERENCE_MODE}", reference.record)

        among_stock = _Comparison(reference)
        for mode in OTHER_MODES:
            with mode.engine(model, ample_tokens, sequences, **hardware) as engine:
                _generate(engine, reference, f"Stock, {mode}", among_stock, forced=True)
        if reorders_sums:
            # Our matmuls add in another order than stock's, so some keys and values round to a different f16. The
            # modes above all use one matmul and cannot show that, so a run with f32 KV measures the effect of rounding.
            # It takes smaller batches, to include how much a GPU's matmuls vary with the size of the batch.
            at_once = 1 if exact else max(1, sequences // 4)
            kv_tokens = kv_tokens_for(at_once, max(lengths) + new_tokens)
            with REFERENCE_MODE.engine(model, kv_tokens, at_once, kv_type="f32", **hardware) as engine:
                _generate(engine, reference, f"Stock, {REFERENCE_MODE}, f32 KV", among_stock, forced=True)
        tolerance = max(2 * among_stock.largest, TOLERANCE_FLOOR)

        longest = max(map(len, reference.prompts)) + new_tokens
        reference.digests = {} if exact else None
        runs = [PagedRun(name, ample_tokens) for name in EXACT_RUNS if exact]
        runs += [PagedRun("room", ample_tokens), PagedRun("pressure", max(longest, reference.positions // 4))]
        for run in runs:
            with paged(run.kv_tokens, **EXACT_RUNS.get(run.name, {})) as engine:
                if run.name not in EXACT_RUNS:
                    _run_freely(run, engine, reference)
                _measure(run, engine, reference)
                shares_prefixes = engine.info.shares_prefixes
            run.failures = _failures(run, reference.positions, tolerance)

        for name in REUSE_RUNS if shares_prefixes else ():
            run = PagedRun(name, longest + 16 if "swap" in name else ample_tokens)
            with tempfile.TemporaryDirectory() as folder:
                tier = {"swap_bytes": 1 << 32} if name == "host swap" else {"store": folder} if "swap" in name else {}
                with paged(run.kv_tokens, max_sequences=2 * REUSE_SEQUENCES, swap_always=True, **tier) as engine:
                    _measure_reuse(run, engine, reference)
            run.failures = _failures(run, min(sequences, REUSE_SEQUENCES) * new_tokens, tolerance)
            runs.append(run)
    passed = not any(run.failures for run in runs)
    return Report(str(model), sequences, new_tokens, among_stock.largest, tolerance, runs, passed, exact)


def _prompts(engine: Engine, count: int, wanted: tuple[int, ...], new_tokens: int) -> list[list[int]]:
    """Returns stretches of real text if the model has a tokenizer, and random tokens otherwise."""
    longest = engine.info.max_length - new_tokens
    if longest < 1:
        raise InvalidArgumentError(f"the model takes {engine.info.max_length} tokens in all: ask for fewer new ones")
    lengths = [min(wanted[i % len(wanted)], longest) for i in range(count)]
    if not engine.info.has_tokenizer:
        draw = random.Random(0)
        return [[draw.randrange(engine.info.vocabulary_size) for _ in range(length)] for length in lengths]
    return [engine.tokenize(text)[:length] for text, length in zip(passages(count), lengths, strict=True)]


def _generate(
    engine: Engine,
    reference: _Reference,
    label: str,
    on_logits: OnLogits | None = None,
    forced: bool = False,
    drafts: bool = True,
) -> list[list[int]]:
    earlier = engine.stats().generated_tokens
    with progress(label, len(reference.prompts) * reference.new_tokens) as show:
        completions = engine.generate(
            reference.prompts,
            reference.new_tokens,
            ignore_eos=True,
            on_step=lambda: show(engine.stats().generated_tokens - earlier),
            on_logits=on_logits,
            forced_tokens=reference.tokens if forced else None,
            draft_tokens=None if drafts else 0,
        )
    return [completion.tokens for completion in completions]


def _run_freely(run: PagedRun, engine: Engine, reference: _Reference) -> None:
    drafts = run.name != "pressure"  # With drafts, one answer could end before the others have filled the pool.
    for sequence, tokens in enumerate(_generate(engine, reference, f"Paged, {run.name}, free-running", drafts=drafts)):
        differing = np.flatnonzero(np.not_equal(tokens, reference.tokens[sequence]))
        if differing.size > 0:
            first = int(differing[0])
            position = len(reference.prompts[sequence]) + first - 1
            run.diverged.append(reference.difference(sequence, position, tokens[first]))
    run.preemptions = engine.stats().preemptions


def _measure(run: PagedRun, engine: Engine, reference: _Reference) -> None:
    comparison = _Comparison(reference)
    _generate(engine, reference, f"Paged, {run.name}, teacher-forced", comparison, forced=True)
    _record(run, engine, comparison, reference)


def _measure_reuse(run: PagedRun, engine: Engine, reference: _Reference) -> None:
    prompts, forced = reference.prompts[:REUSE_SEQUENCES], reference.tokens[:REUSE_SEQUENCES]
    comparison = _Comparison(reference)
    with progress(f"Paged, {run.name}", 1):
        if run.name != "forks":
            engine.generate(prompts, 1)
            engine.trim(evict="swap" in run.name)
        n = 2 if run.name == "forks" else 1
        engine.generate(
            prompts, reference.new_tokens, 0, True, n, on_logits=comparison, forced_tokens=forced, share=True
        )
    stats = engine.stats()
    run.preemptions = stats.preemptions
    run.cached_tokens = stats.cached_tokens
    run.swapped_in_bytes = stats.swapped_in_bytes
    _record(run, engine, comparison, reference)


def _record(run: PagedRun, engine: Engine, comparison: _Comparison, reference: _Reference) -> None:
    engine.check()
    run.description = engine.info.description
    run.op_runs = engine.stats().op_runs
    run.positions = len(comparison.seen)
    run.largest_difference = comparison.largest
    run.unequal_positions = None if reference.digests is None else len(comparison.unequal)
    run.flipped = [comparison.flipped[key] for key in sorted(comparison.flipped)]


def _failures(run: PagedRun, positions: int, tolerance: float) -> list[str]:
    unexplained = sum(not difference.margin <= tolerance for difference in run.diverged + run.flipped)
    checks = {
        "the paged op never ran": run.op_runs > 0 or has_no_kernel(run.description),
        f"only {run.positions} of {positions} positions were compared": run.positions >= positions,
        "no token was reused": run.name not in REUSE_RUNS or run.cached_tokens > 0,
        "nothing was swapped in": "swap" not in run.name or run.swapped_in_bytes > 0,
        "nothing was preempted": run.name != "pressure" or run.preemptions > 0,
        f"a logit differs by {run.largest_difference:.3g}": run.largest_difference <= tolerance,
        f"{unexplained} tokens differ where stock's choice was clear": unexplained == 0,
        f"{run.unequal_positions} positions lack the bits of the sequence alone": not run.unequal_positions,
    }
    return [failure for failure, holds in checks.items() if not holds]
