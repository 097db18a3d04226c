"""The ggml-paged command. Each subcommand is a module, whose docstring is its text in --help."""

import argparse
import os
import sys
import warnings
from collections.abc import Sequence

from .. import Error, __version__
from .._paths import FOLDERS, native_path
from . import bench, demo, generate, models, patch, serve, verify
from .options import EXIT_ERROR
from .terminal import printable, say

EXIT_INTERRUPTED = 130


def _path(args: argparse.Namespace) -> int:
    print(native_path(args.kind))
    return 0


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="ggml-paged", description="Paged attention for ggml and llama.cpp.")
    parser.add_argument("--version", action="version", version=__version__)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in (demo, generate, serve, models, verify, bench, patch):
        name = module.__name__.rpartition(".")[2]
        module.configure(commands.add_parser(name, help=module.__doc__, description=module.__doc__))
    path = commands.add_parser("path", help="Print where the programs, headers, libraries or CMake package are.")
    path.add_argument("kind", choices=FOLDERS)
    path.set_defaults(run=_path)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    words = sys.argv[1:] if argv is None else list(argv)
    ours, passed_on = serve.split(words[1:]) if words[:1] == ["serve"] else (words[1:], [])
    args = _parser().parse_args(words[:1] + ours, argparse.Namespace(passed_on=passed_on))
    warnings.formatwarning = lambda message, *_, **__: f"ggml-paged: {printable(str(message))}\n"
    try:
        return int(args.run(args))
    except BrokenPipeError:
        # Otherwise Python reports the broken pipe again when it flushes standard output at exit.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return EXIT_ERROR
    except (Error, OSError) as error:
        say(printable(str(error)))
        return EXIT_ERROR
    except KeyboardInterrupt:
        return EXIT_INTERRUPTED
