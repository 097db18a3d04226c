"""Check a patched tree's llama-server. This is `ggml-paged verify --server`, with nothing to build or install first."""

import argparse
import sys
from pathlib import Path

import clone


def main() -> int:
    clone.use_unbuilt_package()
    from ggml_paged._errors import Error
    from ggml_paged._verify_server import verify_server

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("server", metavar="LLAMA_SERVER", type=Path)
    parser.add_argument("-m", "--model", type=Path, required=True, help="a GGUF file")
    parser.add_argument("--sequences", type=int, default=32, metavar="N", help="default: 32")
    parser.add_argument("-n", "--max-tokens", type=int, default=64, metavar="TOKENS", help="new tokens (default: 64)")
    parser.add_argument("-t", "--threads", type=int, help="CPU threads (default: one per core)")
    parser.add_argument("-ngl", "--gpu-layers", type=int, metavar="N", help="default: all, if there is a GPU")
    parser.add_argument("--exact", action="store_true", help="use exact mode, and require the same bits in every run")
    args = parser.parse_args()
    try:
        report = verify_server(
            args.server, args.model, args.sequences, args.max_tokens, args.threads, args.gpu_layers, args.exact
        )
    except (Error, OSError) as error:
        print(f"ggml-paged: {error}", file=sys.stderr)
        return 2
    print(report)
    return 0 if report.passed else 1


if __name__ == "__main__":
    sys.exit(main())
