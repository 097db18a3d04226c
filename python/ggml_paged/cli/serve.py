"""Start llama-server with the paged path, on loopback. Its address shows the cache at work."""

import argparse
import os
import re
from collections.abc import Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any, NoReturn

from .. import Error, InvalidArgumentError, ModelError, TooLargeError, resolve_model
from .._bindings.native import call, ffi
from .._engine.driver import calls_tools, measure_pool
from .._models.gguf_header import read_header
from .._models.inventory import remember_last_model
from .._models.resolve import projector_of
from .._server import LOOPBACK, server_command
from . import options
from .proxy import find_haproxy
from .replicas import serve_replicas
from .terminal import say

SLOTS = 32
MAX_POOL_TOKENS = 1 << 18
_OURS = ("-h", "--help", "-m", "--model", "--models-dir", "--replicas", "--host", "--port")

_SERVERS_FLAGS = f"""\
llama-server's flags that matter most:
  -c N                  tokens in the KV pool, which all requests share
                        (default: what fits in half of the memory that the weights leave)
  -np N                 requests that run at once (default: {SLOTS})
  -t N                  CPU threads (default: one per core)
  -ngl N                layers on the GPU, in a build that has one (default: as many as fit)
  -ctk TYPE, -ctv TYPE  the KV's type: f16 (the default), or q8_0 for half the memory
  --api-key KEY         refuse requests without this key
  --alias NAME          the model's id (default: MODEL, as you wrote it)
  --kv-store FOLDER     keep the prefix cache on disk between runs
  --kv-swap N           MiB of host memory for KV that leaves the pool
  --kv-exact            the same answer whoever else is being served
  --kv-require-salt     share prefixes only among requests with the same cache_salt
  --spec-type none      turn the drafts of speculative decoding off

serve also adds --kv-paged, --metrics and --cors-origins localhost. To see all the flags, run
  "$(ggml-paged path bin)/llama-server" --help"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog, parser.formatter_class = _SERVERS_FLAGS, argparse.RawDescriptionHelpFormatter
    models = parser.add_mutually_exclusive_group(required=True)
    models.add_argument("-m", "--model", help=options.MODEL_HELP)
    models.add_argument(
        "--models-dir", type=Path, metavar="FOLDER", help="serve each GGUF file in FOLDER, as requests name them"
    )
    parser.add_argument("--replicas", type=options.positive, metavar="N", help="run N servers behind HAProxy")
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


def _values(flags: Sequence[str], *names: str) -> list[str]:
    return [value for flag, value in zip(flags, [*flags[1:], ""], strict=False) if flag.replace("_", "-") in names]


def _given(flags: Sequence[str], variable: str, *names: str) -> str | None:
    """Returns the value that llama-server will use: that of the last flag in `names`, or else of its variable."""
    values = _values(flags, *names)
    return values[-1] if values else os.environ.get(f"LLAMA_ARG_{variable}")


def _draft(flags: Sequence[str]) -> str | None:
    return _given(flags, "SPEC_DRAFT_MODEL", "-md", "--model-draft", "--spec-draft-model")


def _other_weight_bytes(flags: Sequence[str]) -> int:
    """Returns the size of the files that a server loads beside its model: a draft, a projector and adapters."""
    adapters = [name for names in _values(flags, "--lora") for name in names.split(",")]
    adapters += [name.rpartition(":")[0] for names in _values(flags, "--lora-scaled") for name in names.split(",")]
    paths = [Path(name) for name in (_draft(flags), _given(flags, "MMPROJ", "-mm", "--mmproj"), *adapters) if name]
    return sum(path.stat().st_size for path in paths if path.is_file())


def _share_the_host(flags: Sequence[str], replicas: int) -> None:
    """Sets the variables from which this process and each server choose their default threads and sizes.

    The memory is measured once, before any replica has taken some, so that all replicas get the same sizes.
    """
    memory = ffi.new("int64_t *")
    call("host_memory", memory)
    os.environ["GGML_PAGED_MEMORY"] = str(max(1, (memory[0] - replicas * _other_weight_bytes(flags)) >> 20))
    if replicas > 1:
        os.environ["GGML_PAGED_REPLICAS"] = str(replicas)


def _pool_tokens(model: Path, flags: Sequence[str], slots: int, replicas: int) -> int | None:
    """Returns the pool size that `Engine` would choose, or None for a model that `Engine` cannot run."""
    layers = _given(flags, "N_GPU_LAYERS", "-ngl", "--gpu-layers", "--n-gpu-layers") or ""
    types = {_given(flags, f"CACHE_TYPE_{x.upper()}", f"-ct{x}", f"--cache-type-{x}") for x in "kv"}
    kv_type, gpu_layers = "f32" if "f32" in types else "f16", int(layers) if layers.isdecimal() else None
    try:
        tokens, fits = measure_pool(model, max_sequences=slots, kv_type=kv_type, gpu_layers=gpu_layers)
    except Error:
        return None
    if replicas > 1 and not fits:
        raise TooLargeError(
            f"{replicas} replicas do not fit in {int(os.environ['GGML_PAGED_MEMORY']):,} MiB of host memory or on "
            f"the GPU, each with its weights, {slots} slots and 4,096 tokens of KV: start fewer, or lower -np or -c"
        )
    if not fits:
        say(f"memory is short: the weights, {slots} slots and {tokens:,} tokens of KV may not fit. Lower -np or -c")
    return min(tokens if _draft(flags) is None else tokens // 2, MAX_POOL_TOKENS)


def _slots(flags: Sequence[str]) -> str:
    batch = _given(flags, "BATCH", "-b", "--batch-size") or ""
    default = max(1, min(SLOTS, int(batch))) if batch.isdecimal() else SLOTS  # A batch needs a token for each slot.
    return _given(flags, "N_PARALLEL", "-np", "--parallel") or str(default)


def _defaults_for_any_model(flags: Sequence[str]) -> list[object]:
    defaults: list[object] = ["--kv-paged", "--metrics"]
    if _given(flags, "CORS_ORIGINS", "--cors-origins") is None:
        defaults += ["--cors-origins", "localhost"]
    if _given(flags, "N_PARALLEL", "-np", "--parallel") is None:
        defaults += ["-np", _slots(flags)]
    return defaults


def _metadata(model: Path) -> dict[str, Any]:
    return header.metadata if (header := read_header(model)) else {}


def _trained_context(model: Path, flags: Sequence[str]) -> int | None:
    """Returns the context that the model was trained for, or None if a flag or a variable may change that."""
    settings = (word.replace("_", "-").lower() for word in (*flags, *os.environ))
    if any(re.match(r"(--|llama-arg-)(override-kv|rope-|yarn-)", word) for word in settings):
        return None
    metadata = _metadata(model)
    return metadata.get(f"{metadata.get('general.architecture')}.context_length")


def with_defaults(model: Path, flags: Sequence[str], replicas: int) -> list[str]:
    defaults = ["-m", model, *_defaults_for_any_model(flags)]
    if _given(flags, "CTX_SIZE", "-c", "--ctx-size", "--kv-unified-per-slot") is None:
        slots = _slots(flags)
        if tokens := _pool_tokens(model, flags, int(slots) if slots.isdecimal() else SLOTS, replicas):
            defaults += ["-c", tokens]
            # The server holds each slot to the trained context anyway, but warns of it unless it is told to.
            trained = _trained_context(model, flags)
            if trained and trained < tokens and _given(flags, "KV_UNIFIED_PER_SLOT") is None:
                defaults += ["--kv-unified-per-slot", trained]
    return [*map(str, defaults), *flags]


def _with_alias(name: str, flags: Sequence[str]) -> list[str]:
    """Makes `name` the model's id, unless a flag gives one. llama-server would take a comma to part two ids."""
    return [*flags] if _given(flags, "ALIAS", "-a", "--alias") else ["--alias", name.replace(",", "_"), *flags]


def _with_projector(model: Path, flags: Sequence[str]) -> list[str]:
    has_chosen = (
        _given(flags, "MMPROJ", "-mm", "--mmproj") is not None
        or _given(flags, "MMPROJ_URL", "-mmu", "--mmproj-url") is not None
        or _given(flags, "NO_MMPROJ_AUTO", "--no-mmproj", "--no-mmproj-auto") is not None
    )
    projector = None if has_chosen else projector_of(model)
    return [*flags] if projector is None else ["--mmproj", str(projector), *flags]


def _chat_template(model: Path, flags: Sequence[str]) -> str | None:
    """Returns the Jinja template that the server will use for tools, or None if a flag names a built-in one."""
    if file := _given(flags, "CHAT_TEMPLATE_FILE", "--chat-template-file"):
        return Path(file).read_text(encoding="utf-8", errors="replace")
    if given := _given(flags, "CHAT_TEMPLATE", "--chat-template"):
        return given if "{" in given else None
    metadata = _metadata(model)
    return metadata.get("tokenizer.chat_template.tool_use") or metadata.get("tokenizer.chat_template")


def _say_if_tools_cannot_be_called(model: Path, flags: Sequence[str]) -> None:
    with suppress(Error, OSError):  # The server itself reports a template that is missing or damaged.
        if (template := _chat_template(model, flags)) and not calls_tools(template):
            say(
                "this model's chat template cannot call tools, so a request's `tools` will not reach the model. "
                "For an agent, choose another model, or give --chat-template-file"
            )


def _become_the_server(flags: Sequence[object], args: argparse.Namespace) -> NoReturn:
    command = server_command([*flags, "--host", args.host, "--port", args.port])
    os.execv(command[0], command)


def _serve_folder(folder: Path, args: argparse.Namespace) -> NoReturn:
    """Runs llama-server's router, which sizes each model's pool as it loads that model."""
    if args.replicas:
        raise InvalidArgumentError("--replicas runs copies of one model, so it cannot go with --models-dir")
    if not folder.is_dir():
        raise ModelError(f"--models-dir {folder} is not a folder")
    if not any(chain(folder.glob("*.gguf"), folder.glob("*/*.gguf"))):
        raise ModelError(f"--models-dir {folder} has no GGUF file, in it or in its subfolders")
    _become_the_server(["--models-dir", folder, *_defaults_for_any_model(args.passed_on), *args.passed_on], args)


def _run(args: argparse.Namespace) -> int:
    server_command([])  # A missing server is reported before any model is downloaded.
    if args.models_dir is not None:
        _serve_folder(args.models_dir.expanduser(), args)
    if args.replicas:
        find_haproxy()
    model = resolve_model(args.model)
    remember_last_model(model)
    given = _with_alias(args.model, _with_projector(model, args.passed_on))
    _share_the_host(given, args.replicas or 1)
    flags = with_defaults(model, given, args.replicas or 1)
    _say_if_tools_cannot_be_called(model, given)
    if not args.replicas:
        _become_the_server(flags, args)
    variable = os.environ.get("LLAMA_ARG_KV_REQUIRE_SALT")
    requires_salt = bool(_values(flags, "--kv-require-salt")) or variable in ("1", "on", "true", "enabled")
    serve_replicas(args.replicas, flags, args.host, args.port, requires_salt)
    return 0
