"""Times the CPU kernels on all of the machine's cores, of which a GPU's host usually has many."""

import os

from ggml_paged._bench.attention import time_cpu_row
from ggml_paged._bench.matmul import time_matmul

from .report import table


def cpu(emulator: bool) -> str:
    rounds, tokens = (1, [1]) if emulator else (5, [1, 4, 16, 256])
    matmuls = [("square", "q4_K")] if emulator else [(r, t) for r in ("large", "experts") for t in ("q4_K", "iq2_xs")]
    rows = [
        (f"matmul, {name}, {weights}, {result['tokens']} tokens", result)
        for name, weights in matmuls
        for result in time_matmul(name, weights, tokens, rounds)
    ]
    for name in ["small"] if emulator else ["batch", "long", "prefill"]:
        rows += [(f"attention, {name}", result) for result in time_cpu_row(name, ["f16"], rounds)]
    cells = ("{kernel}", "{share:.0%}", "{ratio:.2f} ({lowest_ratio:.2f} to {highest_ratio:.2f})")
    lines = [[name, *(cell.format_map(result) for cell in cells)] for name, result in rows]
    return f"{len(os.sched_getaffinity(0))} CPUs.\n\n{table(['Row', 'Kernel', 'Roofline', 'Times stock'], lines)}"
