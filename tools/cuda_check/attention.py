"""Times the op against the GPU's read bandwidth, and then against ggml-cuda's flash attention and other baselines."""

import dataclasses

from ggml_paged import Error
from ggml_paged._bench import Figures, run_program
from ggml_paged._bench.attention import ATTENTION_ROWS, time_attention
from ggml_paged._bench.attention_row import AttentionRow

from . import baselines
from .report import table

ROWS = ATTENTION_ROWS | {
    "short": AttentionRow(1, 256, 1, 32, 8, 128),
    "drafts": AttentionRow(4, 4096, 6, 32, 8, 128),
    "gigabyte": AttentionRow(64, 4096, 1, 32, 8, 128),
    "shared": AttentionRow(256, 16400, 1, 32, 8, 128, shared=16384),
    "unshared": AttentionRow(256, 16384, 1, 32, 8, 128),
}
QUANTISED_ROWS = ("batch", "long", "prefill")
CASES = [(name, "f16") for name in ROWS] + [(name, kind) for kind in ("q8_0", "q4_0") for name in QUANTISED_ROWS]

# A timed round goes through this much KV, which is ten times the largest L2 cache.
ROUND_BYTES = 512 << 20
MODEL_LAYERS = 32


def _shrunk(row: AttentionRow) -> AttentionRow:
    sizes = {"sequences": min(row.sequences, 4), "queries": min(row.queries, 20), "shared": min(row.shared, 112)}
    return dataclasses.replace(row, **sizes, context=128, heads=row.heads // row.kv_heads, kv_heads=1)


def _timing(row: AttentionRow, kv_type: str) -> dict[str, int]:
    tokens = row.shared + row.sequences * (row.context - row.shared)
    kv_bytes = int(2 * tokens * row.kv_heads * row.dim * {"f16": 2, "q8_0": 34 / 32, "q4_0": 18 / 32}[kv_type])
    layers = min(MODEL_LAYERS, -(-ROUND_BYTES // kv_bytes))
    return {"rounds": 9, "layers": layers, "repeats": -(-MODEL_LAYERS // layers)}


def _case(name: str, kv_type: str, emulator: bool) -> tuple[AttentionRow, dict[str, int]]:
    if emulator:
        return _shrunk(ROWS[name]), {"rounds": 1, "layers": 2, "repeats": 1}
    return ROWS[name], _timing(ROWS[name], kv_type)


def _read_rate(emulator: bool) -> tuple[float, str]:
    (gpu,), _ = run_program("ggml-paged-bench-gpu", [1 << 16 if emulator else 2 << 30], 1)
    rate = gpu["gb_per_second"]
    return rate, f"{gpu['name']}, {gpu['multiprocessors']} SMs. A kernel that only reads: {rate:.0f} GB/s."


def kernel_times(emulator: bool) -> str:
    """Times the op alone, which needs no ggml-cuda. It leaves out the one row that a small GPU cannot hold."""
    rate, note = _read_rate(emulator)
    lines = []
    for name, kv_type in (case for case in CASES if case[0] != "unshared"):
        row, timing = _case(name, kv_type, emulator)
        settings = dataclasses.asdict(row) | {"type": kv_type, "layers": timing["layers"], "repeats": timing["repeats"]}
        (figures,), _ = run_program("ggml-paged-bench-gpu-attention", [f"{k}={v}" for k, v in settings.items()], 1)
        seconds = figures["seconds"]
        speeds = f"{figures['kv_bytes'] / seconds / 1e9 / rate:.0%}", f"{row.flops / seconds / 1e12:.1f}"
        lines.append([name, kv_type, figures["kernel"], f"{1e6 * seconds:.1f}", *speeds])
    return f"{note}\n\n{table(['Row', 'KV', 'Kernel', 'µs', 'Of the read rate', 'TFLOP/s'], lines)}"


def _measure(name: str, kv_type: str, emulator: bool, notes: list[str]) -> Figures | None:
    row, timing = _case(name, kv_type, emulator)
    try:
        figures = time_attention(name, row, kv_type, **timing, device="CUDA0")
    except Error as error:
        if "out of memory" not in str(error):
            raise
        notes.append(f"The {name} row does not fit this GPU.")
        return None
    for baseline in baselines.installed() if kv_type == "f16" and not row.shared else []:
        try:
            figures[baseline] = baselines.milliseconds(baseline, row, "cpu" if emulator else "cuda", **timing)
        except Exception as error:  # A baseline's failure must not lose the op's own figures.
            notes.append(f"{baseline} failed in the {name} row: {' '.join(repr(error).split())[:300]}")
    print(figures)
    return figures


def _line(figures: Figures, read_rate: float) -> list[str]:
    return [
        *(figures[key] for key in ("row", "kv_type", "kernel")),
        *(
            f"{1e3 * figures[key]:.1f}" if key in figures else ""
            for key in ("paged_ms", "stock_ms", *baselines.BASELINES)
        ),
        f"{figures['gb_per_second'] / read_rate:.0%}",
        f"{figures['gflops'] / 1e3:.1f}",
        "{ratio:.2f} ({lowest_ratio:.2f} to {highest_ratio:.2f})".format(**figures),
    ]


def _targets(results: list[Figures], read_rate: float) -> str:
    f16 = {figures["row"]: figures for figures in results if figures["kv_type"] == "f16"}
    targets = [("The slowest row, in times ggml-cuda", 1.0, min(figures["ratio"] for figures in results))]
    if "gigabyte" in f16:
        targets.append(
            ("Decode over 1 GB, as a share of the read rate", 0.85, f16["gigabyte"]["gb_per_second"] / read_rate)
        )
    if {"shared", "unshared"} <= f16.keys():
        targets.append(
            ("A shared prefix, in times unshared", 10.0, f16["unshared"]["paged_ms"] / f16["shared"]["paged_ms"])
        )
    lines = [(what, wanted, f"{got:.2f}", "met" if got >= wanted else "short") for what, wanted, got in targets]
    return table(["Target", "At least", "Measured", ""], lines)


def attention(emulator: bool) -> str:
    rate, note = _read_rate(emulator)
    notes = [note]
    notes += [f"{name} is not installed." for name in baselines.BASELINES if name not in baselines.installed()]
    results = [figures for name, kv_type in CASES if (figures := _measure(name, kv_type, emulator, notes))]
    header = ["Row", "KV", "Kernel", "Ours, µs", "ggml-cuda", "PyTorch", "FlashInfer", "Of the read rate", "TFLOP/s"]
    lines = table([*header, "Times ggml-cuda"], [_line(figures, rate) for figures in results])
    return "\n\n".join([" ".join(notes), lines, _targets(results, rate)])
