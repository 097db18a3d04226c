"""Times the op beside ggml's flash and unfused attention, the roofline and PyTorch."""

import dataclasses
import json
import statistics
import subprocess
import tempfile
from collections.abc import Sequence
from contextlib import ExitStack, suppress

from .._errors import Error
from .._paths import program_command
from . import Figures, no_figures_error, ratios
from .attention_row import AttentionRow
from .pytorch import TorchTimer

ATTENTION_ROWS = {
    "batch": AttentionRow(32, 2048, 1, 32, 8, 128),
    "long": AttentionRow(1, 32768, 1, 32, 8, 128),
    "wide-group": AttentionRow(32, 2048, 1, 32, 4, 128),
    "no-group": AttentionRow(16, 2048, 1, 32, 32, 64),
    "small": AttentionRow(64, 2048, 1, 9, 3, 64),
    "prefill": AttentionRow(1, 4096, 512, 32, 8, 128),
}

KV_TYPES = ("f16", "q8_0", "q4_0")

# Each of these rows is compared with the first, by its time per token.
_ALONE = AttentionRow(1, 3008, 1, 32, 8, 128)
SCALING_ROWS = {
    "3,008 tokens": _ALONE,
    "3,008 tokens beside 100,000 idle ones": dataclasses.replace(_ALONE, idle=100_000),
    "10,000 tokens": dataclasses.replace(_ALONE, context=10_000),
    "30,000 tokens": dataclasses.replace(_ALONE, context=30_000),
}

# With quantised keys stock quantises q too, which moves its result by about 1%. A wrong result differs by about 100%.
MAX_DIFFERENCE = 0.1


class _Timer:
    """A running process of cpp/bench/attention.cpp, which times a round on request. It ends when `stack` closes."""

    def __init__(self, stack: ExitStack, name: str, row: AttentionRow, kv_type: str, **settings: object) -> None:
        self.name, self.row, self.kv_type = name, row, kv_type
        settings |= {**dataclasses.asdict(row), "type": kv_type}
        arguments = [f"{key}={value}" for key, value in settings.items()]
        self._command = program_command("ggml-paged-bench-attention", arguments)
        self._log = stack.enter_context(tempfile.TemporaryFile())  # noqa: SIM115
        pipe = subprocess.PIPE
        self._process = stack.enter_context(
            subprocess.Popen(self._command, bufsize=0, stdin=pipe, stdout=pipe, stderr=self._log)
        )
        self.rounds: list[Figures] = []
        self.summary = self._read()
        difference = max(self.summary["difference"], self.summary.get("unfused_difference", 0))
        if not difference < MAX_DIFFERENCE:
            raise Error(f"in the {name} row the results differ by {difference:.0%}, so the times mean nothing")

    def time_round(self) -> None:
        assert self._process.stdin is not None
        with suppress(BrokenPipeError):  # If the program has died, `_read` reports why.
            self._process.stdin.write(b"\n")
        self.rounds.append(self._read())

    def each(self, key: str) -> list[float]:
        return [times[key] for times in self.rounds]

    def stock_modes(self) -> dict[str, list[float]]:
        """Returns the times of `-fa on` and, where llama.cpp allows it, of `-fa off`."""
        unfused = {"unfused": self.each("unfused")} if "unfused" in self.rounds[0] else {}
        return {"flash": self.each("stock")} | unfused

    def best_stock(self) -> tuple[str, list[float]]:
        return min(self.stock_modes().items(), key=lambda mode: statistics.median(mode[1]))

    def _read(self) -> Figures:
        assert self._process.stdout is not None
        for line in self._process.stdout:
            if line.startswith(b"{"):
                return dict(json.loads(line))
        self._log.seek(0)
        raise no_figures_error(self._command, self._log.read().decode(errors="replace"))


def _time_rounds(timers: Sequence[_Timer | TorchTimer], rounds: int) -> None:
    for _ in range(rounds):
        for timer in timers:
            timer.time_round()


def _against_stock(timer: _Timer) -> Figures:
    paged = statistics.median(timer.each("paged"))
    best, stock = timer.best_stock()
    return {
        "row": timer.name,
        "kv_type": timer.kv_type,
        "kernel": timer.summary["kernel"],
        "paged_ms": 1e3 * paged,
        "stock_ms": 1e3 * statistics.median(stock),
        "best_stock": best,
        **{f"{mode}_ms": 1e3 * statistics.median(times) for mode, times in timer.stock_modes().items()},
        "gb_per_second": timer.summary["kv_bytes"] / paged / 1e9,
        "gflops": timer.row.flops / paged / 1e9,
        **ratios(stock, timer.each("paged")),
    }


def _against_the_roofline(timer: _Timer, torch: TorchTimer | None) -> Figures:
    """Compares the op with the roofline and PyTorch. The roofline takes the highest read bandwidth measured."""
    by_streams = zip(*(times["bytes_per_second"] for times in timer.rounds), strict=True)
    reads, peaks = max(by_streams, key=statistics.median), timer.each("flops_per_second")
    least = [
        max(timer.summary["kv_bytes"] / read, timer.row.flops / peak) for read, peak in zip(reads, peaks, strict=True)
    ]
    figures = {
        "read_gb_per_second": statistics.median(reads) / 1e9,
        "peak_gflops": statistics.median(peaks) / 1e9,
        "roofline_ms": 1e3 * statistics.median(least),
        "share": ratios(least, timer.each("paged"))["ratio"],
        "stock_share": ratios(least, timer.best_stock()[1])["ratio"],
        "shuffling_cost": ratios(timer.each("paged"), timer.each("in_order"))["ratio"] - 1,
        "error": timer.summary["error"],
        "stock_error": timer.summary["stock_error"],
    }
    if torch:
        figures["torch_type"], seconds = torch.best()
        figures |= {"torch_ms": 1e3 * statistics.median(seconds), "torch_share": ratios(least, seconds)["ratio"]}
    return figures


def time_attention(name: str, row: AttentionRow, kv_type: str, rounds: int, **settings: object) -> Figures:
    """Times one row beside stock only, on any device. `settings` are arguments of cpp/bench/attention.cpp."""
    with ExitStack() as stack:
        timer = _Timer(stack, name, row, kv_type, **settings)
        _time_rounds([timer], rounds)
    return _against_stock(timer)


def time_cpu_row(name: str, kv_types: Sequence[str], rounds: int, threads: int = 0) -> list[Figures]:
    """Times one row in each KV type, interleaved. PyTorch is timed too, if it is installed and f16 is a type."""
    row = ATTENTION_ROWS[name]
    with ExitStack() as stack:
        timers = {kind: _Timer(stack, name, row, kind, threads=threads) for kind in dict.fromkeys(kv_types)}
        f16 = timers.get("f16")
        torch = TorchTimer(row, f16.summary["threads"]) if f16 and TorchTimer.installed() else None
        _time_rounds([timer for timer in (*timers.values(), torch) if timer], rounds)

    results = {
        kind: _against_stock(timer) | _against_the_roofline(timer, torch if timer is f16 else None)
        for kind, timer in timers.items()
    }
    if f16:
        for kind, timer in timers.items():
            results[kind]["times_f16"] = ratios(f16.each("paged"), timer.each("paged"))["ratio"]
    return list(results.values())


def time_scaling(rounds: int, threads: int = 0) -> list[Figures]:
    with ExitStack() as stack:
        timers = [_Timer(stack, name, row, "f16", threads=threads) for name, row in SCALING_ROWS.items()]
        _time_rounds(timers, rounds)
    per_token = [[seconds / timer.row.context for seconds in timer.each("paged")] for timer in timers]
    return [
        {"row": timer.name, "paged_ms": 1e3 * statistics.median(timer.each("paged")), **ratios(times, per_token[0])}
        for timer, times in zip(timers, per_token, strict=True)
    ]
