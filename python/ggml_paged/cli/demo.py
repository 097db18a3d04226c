"""Run chat prompts paged and non-paged, and compare answers, speed and memory."""

import argparse
import textwrap
import time
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray
from rich.console import Console
from rich.text import Text

from .. import Completion, Engine, EngineInfo, EngineStats, resolve_model
from .._engine.stock import STOCK_MODES, kv_tokens_for
from .._models.resolve import DEFAULT_MODEL
from .._progress import progress
from .._samples import questions
from . import options
from .terminal import console, printable, table

SAMPLE_ANSWERS = 3
PICTURE_WIDTH = 64
COLOURS = ("red", "green", "yellow", "blue", "magenta", "cyan")
MIB = 1 << 20


@dataclass(frozen=True)
class _Run:
    name: str
    completions: list[Completion]
    seconds: float
    info: EngineInfo
    stats: EngineStats
    fullest: tuple[NDArray[np.int32], NDArray[np.int32]]  # This is Engine.blocks() when most blocks were in use.

    @property
    def speed(self) -> float:
        return self.stats.generated_tokens / self.seconds

    def agreeing(self, other: "_Run") -> int:
        return sum(a.tokens == b.tokens for a, b in zip(self.completions, other.completions, strict=True))


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_model(parser, DEFAULT_MODEL)
    options.add_tokens(parser, 128)
    options.add_threads(parser)
    parser.set_defaults(run=run)


def _as_chat(engine: Engine, question: str) -> list[int]:
    if engine.info.chat_template is None:
        return engine.tokenize(question)
    return engine.chat_prompt([{"role": "user", "content": question}])


def run(args: argparse.Namespace) -> int:
    out = console()
    asked = questions()
    out.print(
        f"{len(asked)} chat prompts at once on {printable(args.model)}, greedy, up to {args.max_tokens} new tokens."
    )
    model = resolve_model(args.model)
    with Engine(model, kv_tokens=1, max_sequences=1, threads=args.threads) as engine:
        prompts = [_as_chat(engine, question) for question in asked]
    kv_tokens = kv_tokens_for(len(prompts), max(map(len, prompts)) + args.max_tokens)

    paged = _time("paged", Engine(model, kv_tokens, len(prompts), threads=args.threads), prompts, args.max_tokens)
    out.print(f"{paged.info.description}\n")
    _show_answers(out, asked, paged)
    _show_pool(out, paged)
    stock = []
    for mode in STOCK_MODES:
        engine = mode.engine(model, kv_tokens, len(prompts), threads=args.threads)
        stock.append(_time(f"stock {mode}", engine, prompts, args.max_tokens))
    _show_comparison(out, paged, stock)
    return 0


def _time(name: str, engine: Engine, prompts: list[list[int]], max_tokens: int) -> _Run:
    with engine, progress(f"Running {name}", max_tokens) as show:
        fullest, most_blocks = engine.blocks(), 0

        def on_step() -> None:
            nonlocal fullest, most_blocks
            stats = engine.stats()
            show(min(stats.steps, max_tokens))
            if engine.info.paged_layers > 0 and stats.used_blocks > most_blocks:
                fullest, most_blocks = engine.blocks(), stats.used_blocks

        start = time.perf_counter()
        completions = engine.generate(prompts, max_tokens, on_step=on_step)
        return _Run(name, completions, time.perf_counter() - start, engine.info, engine.stats(), fullest)


def _show_answers(out: Console, asked: list[str], paged: _Run) -> None:
    for completion in paged.completions[:SAMPLE_ANSWERS]:
        out.print(f"> {asked[completion.index]}", style="bold")
        out.print(textwrap.indent(printable(completion.text.strip()), "  ") + "\n")


def _show_pool(out: Console, paged: _Run) -> None:
    sequences, tokens = paged.fullest
    used, size = np.count_nonzero(tokens), paged.stats.block_size
    if used == 0:
        return
    glyphs = ".:#" if out.options.ascii_only else "·▄█"
    out.print(f"The pool at its fullest: {used} of {len(tokens)} blocks, {tokens.sum() / (used * size):.0%} filled")
    out.print(
        f"({glyphs[2]} full, {glyphs[1]} a sequence's open block, {glyphs[0]} free; colours tell sequences apart)"
    )
    picture = Text()
    for block, (sequence, held) in enumerate(zip(sequences, tokens, strict=True)):
        picture.append("\n  " if block % PICTURE_WIDTH == 0 else "")
        glyph = glyphs[int(held > 0) + int(held == size)]
        picture.append(glyph, style=COLOURS[sequence % len(COLOURS)] if held else "dim")
    out.print(picture)


def _show_comparison(out: Console, paged: _Run, stock: list[_Run]) -> None:
    figures = table("", "Tokens/s", "Same answers", "KV allocated", "KV at peak")
    for run in (paged, *stock):
        peak = run.info.kv_bytes * run.stats.peak_used_blocks / run.stats.total_blocks
        figures.add_row(
            run.name,
            f"{run.speed:.0f}",
            f"{run.agreeing(stock[0])} of {len(run.completions)}",
            f"{run.info.kv_bytes / MIB:.0f} MiB",
            f"{peak / MIB:.0f} MiB",
        )
    out.print(figures)
    best = max(stock, key=lambda run: run.speed)
    out.print(
        f"Paged ran at {paged.speed / best.speed:.2f} times the speed of the best mode, {best.name}.", style="bold"
    )
    out.print(
        f"It computed what the prompts share once, which saved {paged.stats.hit_rate:.0%} of their tokens.\n"
        "That is one run each, on short chats. The gain grows with the context.\n"
        f"Answers are compared with those of {stock[0].name}. They can diverge where\n"
        "two tokens nearly tie; `ggml-paged verify` checks every such place."
    )
