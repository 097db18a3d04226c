"""The stages that import ggml_paged. `python -m cuda_check.measure STAGE FILE` writes a stage's report section."""

import argparse
import dataclasses
import sys
from pathlib import Path

from ggml_paged import Error
from ggml_paged._bench.decode import DecodeRow, time_decode
from ggml_paged._bench.random_models import LLAMA_3_8B, RandomModel
from ggml_paged._engine.verify import REUSE_RUNS, verify

from .attention import attention
from .on_demand import on_demand
from .report import table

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


def equivalence(folder: Path, emulator: bool) -> str:
    shape, model = _f16_shape(emulator), _f16_model(folder, emulator)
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
    results = time_decode(name, row, model, 1 if emulator else 3)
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


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("stage", choices=["attention", "equivalence", "on-demand", *DECODE_ROWS])
    parser.add_argument("file", type=Path)
    parser.add_argument("--emulator", action="store_true")
    args = parser.parse_args()
    try:
        if args.stage == "attention":
            text = attention(args.emulator)
        elif args.stage == "equivalence":
            text = equivalence(args.file.parent, args.emulator)
        elif args.stage == "on-demand":
            text = on_demand(_f16_model(args.file.parent, args.emulator), args.emulator)
        else:
            text = decode(args.stage, args.file.parent, args.emulator)
    except Error as error:
        sys.exit(str(error))
    print(text)
    args.file.write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
