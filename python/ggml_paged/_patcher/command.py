"""The patch command, which `ggml-paged patch` and tools/patch.py both run."""

import argparse
import sys
from pathlib import Path

from .changes import as_patch, write
from .hooks import FOLDER
from .syntax import check_syntax
from .tree import left_out, to_patch, to_revert


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("tree", metavar="LLAMA_CPP_DIR", type=Path)
    mode = parser.add_mutually_exclusive_group()
    mode.add_argument(
        "--check", action="store_true", help="change nothing, and fail unless the patch applies and is seen to compile"
    )
    mode.add_argument("--revert", action="store_true", help="remove the patch, and restore every file byte for byte")
    mode.add_argument("--diff", action="store_true", help="change nothing, but print the changes for `git apply`")
    parser.add_argument(
        "--no-server", dest="server", action="store_false", help="patch the libraries alone, and not llama-server"
    )


def run(args: argparse.Namespace, project: Path) -> None:
    """Runs the command with the sources in `project`. Raises PatchError if the tree cannot be changed as asked."""
    changes = to_revert(args.tree) if args.revert else to_patch(args.tree, project, args.server)
    if args.diff:
        sys.stdout.buffer.writelines(as_patch(args.tree, changes))
        return
    ours = sum(name.startswith(f"{FOLDER}/") for name in changes)
    files = f"{len(changes) - ours} of llama.cpp's files, and {ours} in {FOLDER}/"
    if args.check:
        syntax = check_syntax(args.tree, project, args.server)
        print(f"The patch applies. It would change {files}." if changes else "The tree is patched and up to date.")
        print(syntax)
    elif changes:
        write(args.tree, changes)
        print(f"{'Reverted' if args.revert else 'Patched'}: changed {files}. Build the tree as usual.")
    else:
        print("The tree is not patched." if args.revert else "The tree is patched and up to date.")
    if not args.revert:
        for sentence in left_out(args.tree, args.server):
            print(sentence)
