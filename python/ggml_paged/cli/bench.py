"""Time the paged path beside stock llama.cpp. Every comparison is made within one run."""

import argparse
import json
import shlex
import shutil
import statistics
import tempfile
from contextlib import suppress
from pathlib import Path

from .. import resolve_model
from .._bench import SMALL_MODEL, Figures
from .._bench.agents import AGENT_ROWS, time_agents
from .._bench.arrivals import time_arrivals
from .._bench.attention import ATTENTION_ROWS, KV_TYPES, time_cpu_row, time_scaling
from .._bench.decode import DECODE_ROWS, LARGE_DECODE_ROWS, time_decode
from .._bench.matmul import MATMUL_ROWS, TOKEN_COUNTS, means_by_type, time_matmul, weight_types
from .._bench.one_user import ONE_USER_MODEL, ONE_USER_ROWS, time_one_user
from .._bench.scale import time_scale
from .._bench.schedule import SCHEDULE_ROWS, time_schedule
from .._bench.serve import LARGE_SERVE_ROWS, SERVE_ROWS, SWEEP_ROWS, time_serve
from .._bench.soak import soak
from .._errors import Error, InvalidArgumentError
from .._progress import progress
from . import bench_summary, options, plots
from .terminal import console, table


def configure(parser: argparse.ArgumentParser) -> None:
    bench_summary.configure(parser)
    parser.set_defaults(run=_run, run_kind=None)
    kinds = parser.add_subparsers(metavar="KIND")
    attention = kinds.add_parser(
        "attention", help="the attention op beside ggml_flash_attn_ext, the roofline and PyTorch"
    )
    attention.add_argument(
        "--kv-type", nargs="+", default=KV_TYPES, metavar="TYPE", help=f"default: {' '.join(KV_TYPES)}"
    )
    attention_views = attention.add_mutually_exclusive_group()
    attention_views.add_argument(
        "--scaling",
        action="store_true",
        help="instead of the rows, time one sequence as it grows, and beside an idle sequence",
    )
    attention.set_defaults(run_kind=_attention)
    matmul = kinds.add_parser("matmul", help="our CPU matmul beside ggml's and the roofline")
    matmul.add_argument("--types", nargs="+", metavar="TYPE", help="such as q4_K (default: all that our matmul reads)")
    matmul.add_argument(
        "--tokens",
        nargs="+",
        type=options.positive,
        default=TOKEN_COUNTS,
        metavar="N",
        help=f"default: {' '.join(map(str, TOKEN_COUNTS))}",
    )
    matmul.set_defaults(run_kind=_matmul)
    decode = kinds.add_parser("decode", help="prefill and decode in llama-batched-bench, beside stock's best mode")
    _add_rival(decode, "llama-batched-bench")
    decode.add_argument("--exact", action="store_true", help="also time exact mode")
    decode_views = decode.add_mutually_exclusive_group()
    decode_views.add_argument(
        "--no-stock", action="store_true", help="leave out stock's modes, which take most of the time"
    )
    decode.set_defaults(run_kind=_decode)
    schedule = kinds.add_parser("schedule", help="scheduling and planning as a share of the engine's steps")
    options.add_model(schedule, SMALL_MODEL)
    schedule.set_defaults(run_kind=_schedule)
    scale = kinds.add_parser("scale", help="the cache and the scheduler, with ten times the requests and the pool")
    _add_rounds(scale, 5)
    scale.set_defaults(run_kind=_scale)
    serve = kinds.add_parser(
        "serve",
        help="llama-server's throughput, TTFT and time between tokens, beside stock and OpenVINO GenAI (if installed)",
    )
    serve_views = serve.add_mutually_exclusive_group()
    serve_views.add_argument(
        "--soak", type=options.positive, metavar="N", help="instead of the rows, send N short requests to a small pool"
    )
    serve.add_argument("--no-stock", action="store_true", help="leave stock out of the one-user rows")
    _add_rival(serve, "llama-server in the one-user rows")
    serve.set_defaults(run_kind=_serve)
    for kind in (decode, serve):
        kind.add_argument("-m", "--model", help="a GGUF file or a Hugging Face name (default: each row's own)")
        kind.add_argument(
            "--finalists",
            action="store_true",
            help="after the first round, go on with only the fastest of the other sides",
        )
    for kind, rows, large_rows, rounds in (
        (attention, ATTENTION_ROWS, (), 7),
        (matmul, MATMUL_ROWS, (), 5),
        (decode, DECODE_ROWS, LARGE_DECODE_ROWS, 3),
        (schedule, SCHEDULE_ROWS, (), 5),
        (
            serve,
            [*SERVE_ROWS, "sweep"],
            [*LARGE_SERVE_ROWS, "arrivals", "coding-agent", *AGENT_ROWS, "one-user", *ONE_USER_ROWS],
            1,
        ),
    ):
        default = f"all but the slow ones: {', '.join(large_rows)}" if large_rows else "all"
        kind.add_argument(
            "--rows", nargs="+", choices=[*rows, *large_rows], default=list(rows), help=f"default: {default}"
        )
        options.add_threads(kind)
        _add_rounds(kind, rounds)
    for plotted in (attention_views, decode_views, serve_views):
        plotted.add_argument("--plot", type=plots.target, metavar="FILE", help="also draw a chart: .svg, .png or .pdf")


def _run(args: argparse.Namespace) -> int:
    if args.run_kind is None:
        return bench_summary.run(args)
    if bench_summary.has_options(args):
        raise InvalidArgumentError("a KIND's options go after it, as in `ggml-paged bench decode -m MODEL`")
    return int(args.run_kind(args))


def _rival(text: str) -> str:
    if shutil.which("".join(shlex.split(text)[:1])) is None:
        raise argparse.ArgumentTypeError(f"{text!r} does not begin with a program that can be run")
    return text


def _add_rival(kind: argparse.ArgumentParser, program: str) -> None:
    kind.add_argument(
        "--rival",
        action="append",
        default=[],
        type=_rival,
        metavar="PROGRAM",
        help=f"also time another build's {program}; quote it with any flags, and repeat it for each mode",
    )


def _add_rounds(kind: argparse.ArgumentParser, rounds: int) -> None:
    kind.add_argument("--rounds", type=options.positive, default=rounds, metavar="N", help=f"default: {rounds}")
    options.add_json(kind)


def _cell(template: str, result: Figures) -> str:
    with suppress(KeyError):
        return template.format(**result)
    return ""


def _report(results: list[Figures], columns: dict[str, str], as_json: bool, ratio: str = "Times stock") -> int:
    if as_json:
        print(json.dumps(results))
        return 0
    columns |= {ratio: "{ratio:.2f}", "Range": "{lowest_ratio:.2f} to {highest_ratio:.2f}"}
    columns = {name: cell for name, cell in columns.items() if any(_cell(cell, result) for result in results)}
    figures = table(*columns)
    for result in results:
        figures.add_row(*(_cell(cell, result) for cell in columns.values()))
    console().print(figures)
    return 0


def _attention(args: argparse.Namespace) -> int:
    if args.scaling:
        columns = {"Sequence": "{row}", "Paged ms": "{paged_ms:.2f}"}
        return _report(
            time_scaling(args.rounds, args.threads or 0), columns, args.json, "Time per token, over the first row's"
        )
    results = []
    with progress("Timing", len(args.rows)) as show:
        for done, name in enumerate(args.rows, 1):
            results += time_cpu_row(name, args.kv_type, args.rounds, args.threads or 0)
            show(done)
    columns = {
        "Row": "{row}",
        "KV": "{kv_type}",
        "Flash ms": "{flash_ms:.1f}",
        "Unfused": "{unfused_ms:.1f}",
        "PyTorch": "{torch_ms:.1f}",
        "Paged": "{paged_ms:.1f}",
        "Roofline": "{share:.0%}",
        "Shuffling": "{shuffling_cost:+.0%}",
        "Error": "{error:.0e}",
        "Stock's": "{stock_error:.0e}",
    }
    _report(results, columns, args.json)
    if not args.json:
        read, peak = (statistics.median(row[key] for row in results) for key in ("read_gb_per_second", "peak_gflops"))
        mean = statistics.geometric_mean(row["ratio"] for row in results)
        console().print(
            f"Geometric mean: {mean:.1f} times the faster of stock's flash and unfused attention, with the "
            f"{results[0]['kernel']} kernel. The machine read {read:.0f} GB/s and multiplied {peak:.0f} GFLOP/s."
        )
    if args.plot:
        plots.attention(results, args.plot)
    return 0


def _matmul(args: argparse.Namespace) -> int:
    cases = [(weights, name) for weights in weight_types(args.types) for name in args.rows]
    results = []
    with progress("Timing", len(cases)) as show:
        for done, (weights, name) in enumerate(cases, 1):
            results += time_matmul(name, weights, args.tokens, args.rounds, args.threads or 0)
            show(done)
    columns = {
        "Type": "{type}",
        "Row": "{row}",
        "Tokens": "{tokens}",
        "Kernel": "{kernel}",
        "ggml GOP/s": "{stock_gops:.0f}",
        "Ours": "{paged_gops:.0f}",
        "Roofline": "{share:.0%}",
    }
    _report(results, columns, args.json, "Times ggml")
    if not args.json:
        means = table("Times ggml, geometric mean", *map(str, dict.fromkeys(args.tokens)))
        for weights, by_tokens in means_by_type(results).items():
            means.add_row(weights, *(f"{mean:.2f}" for mean in by_tokens.values()))
        console().print(means)
    return 0


def _decode(args: argparse.Namespace) -> int:
    columns = {
        "Row": "{row}",
        "Weights": "{weights}",
        "Sequences": "{sequences}",
        "Phase": "{phase}",
        "Best stock mode": "{best_mode}",
        "Stock tokens/s": "{stock:.1f}",
        "Paged tokens/s": "{paged:.1f}",
        "Exact tokens/s": "{exact[speed]:.1f}",
        "Exact, of paged": "{exact[to_paged][ratio]:.0%}",
        "Exact, times stock": "{exact[to_stock][ratio]:.2f}",
        "Rival tokens/s": "{rival[speed]:.1f}",
        "Times the rival": "{rival[ratio]:.2f}",
    }
    rows = {name: (DECODE_ROWS | LARGE_DECODE_ROWS)[name] for name in args.rows}
    models = {name: [args.model] if args.model else row.models for name, row in rows.items()}
    if without := [name for name in rows if not models[name]]:
        raise Error(f"the row {without[0]} has no model of its own: name a GGUF file with -m")
    files = {model: resolve_model(model) for names in models.values() for model in names if isinstance(model, str)}
    sides = {"exact": args.exact, "stock": not args.no_stock, "rivals": args.rival, "finalists": args.finalists}
    results = []
    for name, row in rows.items():
        for model in models[name]:
            weights = {"weights": str(model).rpartition(":")[2]} if len(models[name]) > 1 else {}
            with tempfile.TemporaryDirectory() as folder:
                file = files[model] if isinstance(model, str) else model[0].write(Path(folder), model[1])
                for run in row.runs():
                    results += [
                        one | weights for one in time_decode(name, run, file, args.rounds, args.threads, **sides)
                    ]
    _report(results, columns, args.json)
    if args.plot:
        plots.decode(results, args.plot)
    return 0


def _serve(args: argparse.Namespace) -> int:
    if args.soak:
        columns = {
            "Fifth": "{part}",
            "Completed": "{completed} of {requests}",
            "Hung up": "{hung_up}",
            "Tokens/s": "{tokens_per_second:.1f}",
            "Preemptions so far": "{preemptions_total:.0f}",
            "Blocks left in use": "{blocks_used:.0f}",
            "MiB": "{resident_mib:.0f}",
        }
        return _report(soak(resolve_model(args.model or SMALL_MODEL), args.soak, args.threads), columns, args.json)
    known = SERVE_ROWS | LARGE_SERVE_ROWS
    rows = {name: known[name] for name in args.rows if name in known}
    rows |= SWEEP_ROWS if "sweep" in args.rows or (args.plot and "arrivals" not in args.rows) else {}
    models = {name: resolve_model(args.model or row.model) for name, row in rows.items()}
    results = []
    for name, row in rows.items():
        results += time_serve(name, row, models[name], args.rounds, args.threads, finalists=args.finalists)
    agents = []
    for name in (name for name in AGENT_ROWS if {name, "coding-agent"} & set(args.rows)):
        with tempfile.TemporaryDirectory() as folder:
            model = resolve_model(args.model) if args.model else AGENT_ROWS[name].write(Path(folder))
            agents += time_agents(name, model, args.rounds, args.threads)
    one_user = []
    for name in (name for name in ONE_USER_ROWS if {name, "one-user"} & set(args.rows)):
        model = resolve_model(args.model or ONE_USER_MODEL)
        one_user += time_one_user(
            name, model, args.rounds, args.threads, finalists=args.finalists, stock=not args.no_stock, rivals=args.rival
        )
    arrivals = []
    if "arrivals" in args.rows:
        model = resolve_model(args.model or SMALL_MODEL)
        arrivals = time_arrivals(model, args.rounds, args.threads, finalists=args.finalists)
    columns = {
        "Row": "{row}",
        "Side": "{side}",
        "Done": "{completed}/{requests:.0f}",
        "Tokens/s": "{tokens_per_second:.1f}",
        "TTFT s": "{first_token_s_50:.1f}/{first_token_s_99:.1f}",
        "TBT ms": "{token_ms_50:.0f}/{token_ms_99:.0f}",
        "Prefilled": "{prefilled:.0f}",
        "Over perfect": "{over_perfect:.2f}",
        "Over stock": "{over_stock:.2f}",
        "Peak": "{peak_concurrency:.0f}",
        "Texts": "{different_texts:.0f}",
        "MiB": "{resident_mib:.0f}",
        "Of no adapter": "{to_no_adapter[ratio]:.0%}",
        "Drafts accepted": "{accepted:.0f}/{drafted:.0f}",
        "Times no drafts": "{to_no_drafts[ratio]:.2f}",
        "Times the rival": "{rival[ratio]:.2f}",
        "Requests/s sustained": "{sustained_rate:.2f}",
    }
    _report(results + agents + one_user + arrivals, columns, args.json)
    if results and not args.json:
        console().print("Time to first token (TTFT) and time between tokens (TBT) are shown as median/99th percentile.")
    if args.plot and arrivals:
        plots.arrivals(arrivals, args.plot)
    elif args.plot:
        plots.serve([result for result in results if result["row"] in SWEEP_ROWS], args.plot)
    return 0


def _schedule(args: argparse.Namespace) -> int:
    model = resolve_model(args.model)
    columns = {
        "Sequences": "{sequences}",
        "Pool": "{kv_tokens}",
        "Microseconds a step": "{microseconds:.0f}",
        "Share": "{share:.2%}",
    }
    results = [time_schedule(name, model, args.rounds, args.threads) for name in args.rows]
    return _report(results, columns, args.json, "In ten times the pool")


def _scale(args: argparse.Namespace) -> int:
    columns = {
        "Ten times the": "{row}",
        "Requests": "{requests:,}",
        "Blocks": "{blocks:,}",
        "Running": "{peak_running:,.0f}",
        "Preemptions": "{preemptions:,.0f}",
        "Bytes": "{bytes:,.0f}",
        "Times the memory": "{memory_ratio:.2f}",
        "Seconds": "{seconds:.2f}",
    }
    return _report(time_scale(args.rounds), columns, args.json, "Times the time")
