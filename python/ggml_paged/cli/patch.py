"""Add ggml-paged to a llama.cpp source tree, or bring it up to date there."""

import argparse
import sys
from pathlib import Path

from .. import InvalidArgumentError
from .._patcher.changes import as_patch, write
from .._patcher.hooks import FOLDER
from .._patcher.places import PatchError
from .._patcher.tree import to_patch, to_revert
from .._paths import sources_path


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tree", metavar="LLAMA_CPP_DIR", type=Path)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument("--check", action="store_true", help="change nothing, but fail if the patch would not apply")
    mode.add_argument("--revert", action="store_true", help="remove the patch, and restore every file byte for byte")
    mode.add_argument("--diff", action="store_true", help="change nothing, but print the changes for `git apply`")
    parser.set_defaults(run=_run)


def _run(args: argparse.Namespace) -> int:
    try:
        changes = to_revert(args.tree) if args.revert else to_patch(args.tree, sources_path())
        if args.diff:
            sys.stdout.buffer.writelines(as_patch(args.tree, changes))
            return 0
        if not args.check:
            write(args.tree, changes)
    except PatchError as error:
        raise InvalidArgumentError(str(error)) from None
    ours = sum(name.startswith(f"{FOLDER}/") for name in changes)
    files = f"{len(changes) - ours} of llama.cpp's files, and {ours} in {FOLDER}/"
    if not changes:
        print("The tree is not patched." if args.revert else "The tree is patched and up to date.")
    elif args.check:
        print(f"The patch applies. It would change {files}.")
    else:
        print(f"{'Reverted' if args.revert else 'Patched'}: changed {files}. Build the tree as usual.")
    return 0
