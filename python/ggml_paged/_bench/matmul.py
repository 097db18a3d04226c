"""Times our CPU matmul beside ggml's and the roofline."""

import statistics
import subprocess
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import astuple, dataclass

from .._errors import Error
from .._paths import program_command
from . import Figures, ratios, run_program


@dataclass(frozen=True)
class MatmulRow:
    rows: int
    dim: int
    experts: int = 0
    experts_per_token: int = 0


MATMUL_ROWS = {
    "square": MatmulRow(2048, 2048),
    "up": MatmulRow(8192, 2048),
    "down": MatmulRow(2048, 8192),
    "large": MatmulRow(14336, 4096),
    "output": MatmulRow(49152, 2048),
    "experts": MatmulRow(768, 2048, 32, 4),
}
TOKEN_COUNTS = (1, 2, 4, 8, 16, 32, 64, 256)

# ggml's own kernels round a few activations differently from each other. A wrong result differs by about 100%.
MAX_DIFFERENCE = 0.01


def weight_types(wanted: Sequence[str] | None) -> Sequence[str]:
    """Returns the `wanted` types, or else all that the kernels' table of weight formats has for this CPU."""
    listed = subprocess.check_output(program_command("ggml-paged-bench-matmul", ["types"]), text=True)
    known = list(dict.fromkeys(listed.split()))
    if not known:
        raise Error("our matmul needs an x86 processor with AVX2, so on this one there is nothing to compare")
    if unknown := [name for name in wanted or () if name not in known]:
        raise Error(f"our matmul has no kernel for {', '.join(unknown)}: choose from {', '.join(known)}")
    return wanted or known


def _figures(line: Figures) -> Figures:
    stock, paged = ([times[side] for times in line["rounds"]] for side in ("stock", "paged"))
    seconds = statistics.median(paged)
    peak = line["operations_per_second"]
    return {key: line[key] for key in ("tokens", "kernel", "buffer", "difference")} | {
        "stock_gops": line["operations"] / statistics.median(stock) / 1e9,
        "paged_gops": line["operations"] / seconds / 1e9,
        "read_gb_per_second": line["bytes_per_second"] / 1e9,
        "peak_gops": peak / 1e9,
        "share": max(line["bytes"] / line["bytes_per_second"], line["operations"] / peak) / seconds,
        **ratios(stock, paged),
    }


def time_matmul(name: str, weights: str, token_counts: Sequence[int], rounds: int, threads: int = 0) -> list[Figures]:
    """Returns a result for each number of tokens. Its `kernel` is "ggml" where we leave the matmul to ggml."""
    arguments = [weights, *astuple(MATMUL_ROWS[name]), threads, rounds, *token_counts]
    lines, _ = run_program("ggml-paged-bench-matmul", arguments, len(token_counts))
    if (difference := max(line["difference"] for line in lines)) > MAX_DIFFERENCE:
        raise Error(f"in the {name} row the results in {weights} differ by {difference:.0%}, so the times mean nothing")
    return [{"row": name, "type": weights, **_figures(line)} for line in lines]


def means_by_type(results: Sequence[Figures]) -> dict[str, dict[int, float]]:
    """Returns the geometric mean of the rows' ratios, for each type and number of tokens."""
    each: dict[str, dict[int, list[float]]] = defaultdict(lambda: defaultdict(list))
    for result in results:
        each[result["type"]][result["tokens"]].append(result["ratio"])
    return {
        weights: {tokens: statistics.geometric_mean(values) for tokens, values in by_tokens.items()}
        for weights, by_tokens in each.items()
    }
