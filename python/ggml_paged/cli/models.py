"""List the models that are kept on disk, or remove some."""

import argparse
import json

from .._errors import NotFoundError
from .._models.inventory import kept_models
from . import options
from .terminal import console, printable, table


def configure(parser: argparse.ArgumentParser) -> None:
    options.add_json(parser)
    parser.set_defaults(run=_list)
    actions = parser.add_subparsers(metavar="ACTION")
    actions.add_parser("list", help="the default")
    remove = actions.add_parser("remove", aliases=["rm"], help="remove converted models")
    remove.add_argument("names", nargs="+", metavar="NAME", help="as it is listed; without :TYPE, every type")
    remove.add_argument(
        "--downloads",
        action="store_true",
        help="also remove the repository from Hugging Face's cache, which other programs share",
    )
    remove.set_defaults(run=_remove)


def _list(args: argparse.Namespace) -> int:
    kept = kept_models()
    if args.json:
        print(json.dumps([vars(model) for model in kept], default=str))
        return 0
    listing = table("Model", "Kept as", "MiB")
    for model in kept:
        listing.add_row(
            printable(model.name), "download" if model.is_download else "conversion", f"{model.size / 2**20:,.0f}"
        )
    console().print(listing if kept else "No model has been converted or downloaded.")
    return 0


def _remove(args: argparse.Namespace) -> int:
    """Nothing is removed unless every name is found."""
    kept = kept_models()
    removable = [model for model in kept if args.downloads or not model.is_download]
    for name in (name for name in args.names if not any(model.is_of(name) for model in removable)):
        if any(model.is_of(name) for model in kept):
            raise NotFoundError(f"{name} is only in Hugging Face's cache, which other programs share: add --downloads")
        raise NotFoundError(f"no model named {name} is kept: `ggml-paged models` lists them")
    for model in (model for model in removable if any(map(model.is_of, args.names))):
        model.remove()
        print(printable(f"Removed {model.name}: {model.size / 2**20:,.0f} MiB"))
    return 0
