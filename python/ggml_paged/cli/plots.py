"""Draws charts of the benchmarks' figures. matplotlib is imported only when a chart is asked for."""

import argparse
import importlib.util
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .._bench import Figures

if TYPE_CHECKING:
    from matplotlib.axes import Axes
    from matplotlib.figure import Figure

SUFFIXES = (".svg", ".png", ".pdf")
PAGED, STOCK, RIVAL = "#0b6fb8", "#9aa0a6", "#e08a1e"


def target(text: str) -> Path:
    """Parses the argument of --plot, so that a chart that cannot be written is refused before the timing starts."""
    path = Path(text)
    if path.suffix not in SUFFIXES:
        raise argparse.ArgumentTypeError(f"{text!r} must end in one of {', '.join(SUFFIXES)}")
    if not path.parent.is_dir() or path.is_dir():
        raise argparse.ArgumentTypeError(f"{text!r} must be a file in a folder that exists")
    if importlib.util.find_spec("matplotlib") is None:
        raise argparse.ArgumentTypeError("a chart needs matplotlib: pip install matplotlib")
    return path


def _figure(width: float, height: float) -> "Figure":
    from matplotlib.figure import Figure

    return Figure(figsize=(width, height), layout="constrained")


def _save(figure: "Figure", path: Path) -> None:
    from matplotlib import rc_context

    with rc_context({"svg.fonttype": "none"}):
        figure.savefig(path, dpi=150)


def _name_rows(axes: "Axes", names: Sequence[str]) -> None:
    axes.set_yticks(range(len(names)), names)
    axes.set_ylim(len(names) - 0.5, -0.5)
    axes.spines[["top", "right"]].set_visible(False)


def attention(results: list[Figures], path: Path) -> None:
    kv_types = list(dict.fromkeys(result["kv_type"] for result in results))
    figure = _figure(1.5 + 2.8 * len(kv_types), 1.5 + 0.5 * len(results) / len(kv_types))
    for kv_type, axes in zip(kv_types, figure.subplots(1, len(kv_types), sharey=True, squeeze=False)[0], strict=True):
        rows = [result for result in results if result["kv_type"] == kv_type]
        sides = [
            ("ggml-paged", PAGED, "share"),
            ("stock ggml: the faster of flash and unfused", STOCK, "stock_share"),
            ("PyTorch", RIVAL, "torch_share"),
        ]
        for i, (label, colour, key) in enumerate(side for side in sides if side[2] in rows[0]):
            places = [place + 0.28 * (i - 1) for place in range(len(rows))]
            bars = axes.barh(places, [100 * row[key] for row in rows], 0.26, color=colour)
            if kv_type == kv_types[0]:
                bars.set_label(label)
            if key == "share":
                axes.bar_label(
                    bars, [f"{row['ratio']:.1f}\N{MULTIPLICATION SIGN} stock" for row in rows], padding=3, fontsize=8
                )
        _name_rows(axes, [row["row"] for row in rows])
        axes.set(title=f"{kv_type} KV", xlabel="% of the roofline", xlim=(0, 125), xticks=range(0, 101, 25))
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    _save(figure, path)


def decode(results: list[Figures], path: Path) -> None:
    figure = _figure(7, 1.2 + 0.2 * len(results))
    for phase, axes in zip(("prefill", "decode"), figure.subplots(1, 2, sharey=True), strict=True):
        rows = [result for result in results if result["phase"] == phase]
        below = [row["ratio"] - row["lowest_ratio"] for row in rows]
        above = [row["highest_ratio"] - row["ratio"] for row in rows]
        axes.barh(range(len(rows)), [row["ratio"] for row in rows], 0.6, xerr=[below, above], color=PAGED)
        axes.axvline(1, color=STOCK)
        _name_rows(
            axes, [", ".join(str(row[key]) for key in ("row", "weights", "sequences") if key in row) for row in rows]
        )
        axes.set(title=phase, xlabel="times stock's best mode")
    _save(figure, path)


def serve(results: list[Figures], path: Path) -> None:
    figure = _figure(7, 3.6)
    axes = figure.subplots()
    styles = iter(("-", "--", "-.", ":"))
    for side in dict.fromkeys(result["side"] for result in results):
        rows = [result for result in results if result["side"] == side]
        clients, speeds = [row["clients"] for row in rows], [row.get("tokens_per_second", 0) for row in rows]
        is_stock = side.startswith("-np")
        colour = STOCK if is_stock else PAGED if side == "paged" else RIVAL
        label = f"stock {side}" if is_stock else side
        axes.plot(clients, speeds, next(styles) if is_stock else "-", color=colour, marker=".", label=label)
    lost = [row for row in results if row["completed"] < row["requests"]]
    speeds = [row.get("tokens_per_second", 0) for row in lost]
    axes.plot([row["clients"] for row in lost], speeds, "x", color="#c5221f", clip_on=False, label="requests failed")
    axes.set_xscale("log", base=2)
    axes.set_xticks(clients, map(str, clients))
    axes.set(xlabel="clients, at equal KV memory", ylabel="tokens a second, of completed requests", ylim=0)
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside right center", frameon=False, fontsize=8)
    _save(figure, path)


def arrivals(results: list[Figures], path: Path) -> None:
    panels = {
        "first_token_s_99": ("time to first token, p99, s", "log"),
        "token_ms_99": ("time between tokens, p99, ms", "log"),
        "within_limits": ("share of requests within the limits", "linear"),
    }
    figure = _figure(9.5, 3.6)
    for (key, (title, scale)), axes in zip(panels.items(), figure.subplots(1, len(panels)), strict=True):
        styles = iter(("-", "--", ":"))
        for result in results:
            side, trials = result["side"], [trial for trial in result["trials"] if key in trial]
            is_stock = side.startswith("stock")
            colour = STOCK if is_stock else PAGED if side == "paged" else RIVAL
            points = [trial["rate"] for trial in trials], [trial[key] for trial in trials]
            label = side if key == "within_limits" else None
            axes.plot(*points, next(styles) if is_stock else "-", color=colour, marker=".", label=label)
        axes.set_xscale("log", base=2)
        axes.xaxis.set_major_formatter("{x:g}")
        axes.set(xlabel="requests a second", ylabel=title, yscale=scale)
        axes.yaxis.set_major_formatter("{x:g}")
        axes.tick_params(which="minor", labelleft=False, labelbottom=False)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(results), frameon=False)
    _save(figure, path)
