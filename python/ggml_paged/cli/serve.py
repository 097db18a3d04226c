"""Start llama-server with the paged path, on loopback. It takes all of llama-server's flags."""

import argparse
import os
import signal
from collections.abc import Sequence
from pathlib import Path

from .. import Engine, Error, resolve_model
from .._server import LOOPBACK, server_command
from . import options
from .replicas import require_router, serve_replicas
from .terminal import say

SLOTS = 32
MIN_POOL_TOKENS = 2048
MAX_POOL_TOKENS = 1 << 18
_OURS = ("-h", "--help", "-m", "--model", "--replicas", "--host", "--port")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = f"The defaults are --metrics, -np {SLOTS}, and a -c that fits in half of the available memory."
    options.add_model(parser)
    parser.add_argument("--replicas", type=options.positive, metavar="N", help="run N servers behind sglang-router")
    parser.add_argument("--host", default=LOOPBACK, help=f"default: {LOOPBACK}")
    parser.add_argument("--port", type=int, default=os.environ.get("LLAMA_ARG_PORT", "8080"), help="default: 8080")
    parser.set_defaults(run=_run)


def split(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """Splits the arguments into ours and llama-server's. argparse cannot do so, as it would read -md as -m d."""
    ours: list[str] = []
    theirs: list[str] = []
    for i, word in enumerate(words):
        is_ours = word.partition("=")[0] in _OURS or (i > 0 and words[i - 1] in _OURS[2:])
        (ours if is_ours else theirs).append(word)
    return ours, theirs


def _given(flags: Sequence[str], variable: str, *names: str) -> str | None:
    """Returns the value that llama-server will use: that of the last flag in `names`, or else of its variable."""
    values = [value for flag, value in zip(flags, [*flags[1:], ""], strict=False) if flag.replace("_", "-") in names]
    return values[-1] if values else os.environ.get(f"LLAMA_ARG_{variable}")


def _pool_tokens(model: Path, flags: Sequence[str], slots: int) -> int | None:
    """Returns the pool size that `Engine` would choose, or None for a model that only llama-server may run."""
    layers = _given(flags, "N_GPU_LAYERS", "-ngl", "--gpu-layers", "--n-gpu-layers") or ""
    try:
        with Engine(model, max_sequences=slots, gpu_layers=int(layers) if layers.isdecimal() else None) as engine:
            stats = engine.stats()
    except Error:
        return None
    has_draft = _given(flags, "SPEC_DRAFT_MODEL", "-md", "--model-draft", "--spec-draft-model") is not None
    return stats.total_blocks * stats.block_size // (2 if has_draft else 1)


def _share_of(tokens: int, replicas: int) -> int:
    share = min(tokens // replicas, MAX_POOL_TOKENS) // 256 * 256
    if share >= (least := min(tokens, MIN_POOL_TOKENS)):
        return share
    say(
        f"{replicas} replicas would get {tokens // replicas:,} tokens of KV each, so each takes {least:,}: -c sets that"
    )
    return least


def with_defaults(model: Path, flags: Sequence[str], replicas: int) -> list[str]:
    defaults: list[object] = ["-m", model, "--kv-paged", "--metrics"]
    slots = _given(flags, "N_PARALLEL", "-np", "--parallel")
    if slots is None:  # A batch needs a token for each slot.
        batch = _given(flags, "BATCH", "-b", "--batch-size") or ""
        slots = str(max(1, min(SLOTS, int(batch))) if batch.isdecimal() else SLOTS)
        defaults += ["-np", slots]
    if _given(flags, "CTX_SIZE", "-c", "--ctx-size", "--kv-unified-per-slot") is None:
        tokens = _pool_tokens(model, flags, int(slots) if slots.isdecimal() else SLOTS)
        defaults += ["-c", _share_of(tokens, replicas)] if tokens else []
    if replicas > 1 and _given(flags, "THREADS", "-t", "--threads") is None:
        defaults += ["-t", max(1, len(os.sched_getaffinity(0)) // replicas)]
    return [*map(str, defaults), *flags]


def _run(args: argparse.Namespace) -> int:
    if args.replicas:
        require_router()
    flags = with_defaults(resolve_model(args.model), args.passed_on, args.replicas or 1)
    if not args.replicas:
        command = server_command([*flags, "--host", args.host, "--port", args.port])
        os.execv(command[0], command)
    for ending in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(ending, signal.default_int_handler)
    variable = os.environ.get("LLAMA_ARG_KV_REQUIRE_SALT")
    requires_salt = "--kv-require-salt" in flags or variable in ("1", "on", "true", "enabled")
    serve_replicas(args.replicas, flags, args.host, args.port, requires_salt)
    return 0
