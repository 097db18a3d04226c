"""The stages that import ggml_paged. `python -m cuda_check.measure STAGE FILE` writes a stage's report section."""

import argparse
import dataclasses
import os
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path

from ggml_paged import Error
from ggml_paged._bench.decode import DecodeRow, time_decode
from ggml_paged._bench.random_models import GEMMA_3_270M, LLAMA_3_8B, QWEN_3_0_6B_CUT, RandomModel
from ggml_paged._engine.verify import REUSE_RUNS, verify

from .attention import attention, kernel_times
from .cpu import cpu
from .on_demand import on_demand
from .report import table
from .server import drafts, server

TINY = RandomModel("llama", layers=2, width=256, hidden=256, heads=2, kv_heads=1, head_size=128, vocabulary=512)

DECODE_ROWS = {
    "batch": DecodeRow(128, 64, (1, 4, 16, 64, 256)),
    "long": DecodeRow(16384, 64, (1,)),
    "shared": DecodeRow(2048, 64, (32,), ("-pps",)),
    "offload": DecodeRow(2048, 32, (1,), ("-nkvo",)),
}


def _f16_shape(emulator: bool) -> RandomModel:
    return TINY if emulator else dataclasses.replace(LLAMA_3_8B, layers=4)


def _f16_model(folder: Path, emulator: bool) -> Path:
    """Returns a model in f16, since quantised weights would amplify rounding errors enough to hide a bug."""
    return _f16_shape(emulator).write(folder, "F16")


def _window_shape(emulator: bool) -> RandomModel:
    """Five layers of the six have a window that the prompts outgrow."""
    shape = dataclasses.replace(GEMMA_3_270M, layers=6, window=64)
    return dataclasses.replace(shape, width=256, hidden=256, head_size=64, vocabulary=512) if emulator else shape


def _served_model(folder: Path, emulator: bool) -> Path:
    """Returns a model that has a tokenizer, which llama-server needs."""
    return (dataclasses.replace(TINY, architecture="qwen3") if emulator else QWEN_3_0_6B_CUT).write(folder, "F16")


def equivalence(shape: RandomModel, folder: Path, emulator: bool) -> str:
    model = shape.write(folder, "F16")
    lines, failures = [], []
    for offload, gpu_layers in {"all layers": -1, "half of them": shape.layers // 2 + 1}.items():
        report = verify(model, 4 if emulator else 16, 20 if emulator else 32, gpu_layers=gpu_layers)
        for run in report.runs:
            problems = run.failures + ([] if "cuda-" in run.description else ["no layer ran a CUDA kernel"])
            failures += [f"{offload}, {run.name}: {problem}" for problem in problems]
            differences = f"{run.largest_difference:.3g}", f"{report.tolerance:.3g}"
            texts = f"{report.sequences - len(run.diverged)} of {report.sequences}" * (run.name not in REUSE_RUNS)
            lines.append([offload, run.name, run.preemptions, *differences, texts, run.description])
    text = table(["On the GPU", "Run", "Preemptions", "Largest difference", "Allowed", "Same text", "Log"], lines)
    if failures:
        raise Error("\n".join([text, *failures]))
    return text


def decode(name: str, folder: Path, emulator: bool) -> str:
    row = DECODE_ROWS[name]
    if emulator:
        row = dataclasses.replace(row, prompt=80, new=2, sequences=tuple({min(count, 3) for count in row.sequences}))
    model = (TINY if emulator else LLAMA_3_8B).write(folder)
    results = time_decode(name, row, model, 1 if emulator else 3, finalists=True)
    if ("stock attention on the GPU" if name == "offload" else "cuda-") not in results[0]["description"]:
        raise Error(f"no layer ran a CUDA kernel as it should: {results[0]['description']}")
    cells = ["{sequences}", "{phase}", "{best_mode}", "{stock:.0f}", "{paged:.0f}"]
    cells.append("{ratio:.2f} ({lowest_ratio:.2f} to {highest_ratio:.2f})")
    header = ["Sequences", "Phase", "Best stock mode", "Stock tokens/s", "Paged tokens/s", "Times stock"]
    lowest = min(result["ratio"] for result in results)
    return "\n\n".join(
        [
            f"`llama-batched-bench {' '.join(row.arguments())}`: {results[0]['description']}",
            table(header, [[cell.format(**result) for cell in cells] for result in results]),
            f"The lowest ratio is {lowest:.2f}, so the target of 1 is {'met' if lowest >= 1 else 'short'}.",
        ]
    )


STAGES: dict[str, Callable[[Path, bool], str]] = {
    "attention": lambda _, emulator: attention(emulator),
    "cpu": lambda _, emulator: cpu(emulator),
    "drafts": lambda folder, emulator: drafts(_served_model(folder, emulator), emulator),
    "equivalence": lambda folder, emulator: equivalence(_f16_shape(emulator), folder, emulator),
    "on-demand": lambda folder, emulator: on_demand(_f16_model(folder, emulator), emulator),
    "server": lambda folder, emulator: server(_served_model(folder, emulator), emulator),
    "timing": lambda _, emulator: kernel_times(emulator),
    "window": lambda folder, emulator: equivalence(_window_shape(emulator), folder, emulator),
    **{name: partial(decode, name) for name in DECODE_ROWS},
}

# These stages check our kernel's answers, so they run it even if it would lose its trial.
NEED_OUR_KERNEL = ("drafts", "equivalence", "on-demand", "server", "window")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=STAGES)
    parser.add_argument("file", type=Path)
    parser.add_argument("--emulator", action="store_true")
    args = parser.parse_args()
    if args.stage in NEED_OUR_KERNEL:
        os.environ["GGML_PAGED_KERNEL"] = "cuda-tensor"
    try:
        # The kernels change between checks while the version stays, so each stage has its own records of trials.
        with tempfile.TemporaryDirectory() as os.environ["GGML_PAGED_CACHE"]:
            text = STAGES[args.stage](args.file.parent, args.emulator)
    except Error as error:
        sys.exit(str(error))
    print(text)
    args.file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
