"""Add ggml-paged to a llama.cpp source tree, or bring it up to date there."""

import argparse

from .. import InvalidArgumentError
from .._patcher import command
from .._patcher.places import PatchError
from .._paths import sources_path


def configure(parser: argparse.ArgumentParser) -> None:
    command.add_arguments(parser)
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    try:
        command.run(args, sources_path())
    except PatchError as error:
        raise InvalidArgumentError(str(error)) from None
    return 0
