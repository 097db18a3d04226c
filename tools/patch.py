"""Add ggml-paged to a llama.cpp source tree. This is `ggml-paged patch`, with nothing to build or install first."""

import argparse
import sys

import clone


def main() -> None:
    clone.use_unbuilt_package()
    from ggml_paged._patcher import command
    from ggml_paged._patcher.places import PatchError

    parser = argparse.ArgumentParser(description=__doc__)
    command.add_arguments(parser)
    try:
        command.run(parser.parse_args(), clone.ROOT)
    except (PatchError, OSError) as error:
        print(f"ggml-paged: {error}", file=sys.stderr)
        sys.exit(2)


if __name__ == "__main__":
    main()
