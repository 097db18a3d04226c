"""The stages that run llama-server: its answers and speed beside stock's, and a draft model under preemption."""

import os
from pathlib import Path

from ggml_paged import Error
from ggml_paged._bench.serve import SERVE_ROWS, Prompts, ServeRow, time_serve
from ggml_paged._paths import native_path
from ggml_paged._server import local_server
from ggml_paged._verify_server import verify_server

from .report import table, verbatim

# A model that drafts for itself is wrong only where two tokens nearly tie, unless a copy has damaged its KV.
MIN_ACCEPTED = 0.8


def server(model: Path, emulator: bool) -> str:
    program = native_path("bin") / "llama-server"
    report = verify_server(program, model, *((4, 20) if emulator else (16, 32)))
    if not report.passed or "cuda-" not in report.description:
        raise Error(str(report))
    del os.environ["GGML_PAGED_KERNEL"]  # The speed is that of the default flags.
    row = ServeRow(lambda p: p.requests(2, (40, 60), (2, 4)), 512, 2) if emulator else SERVE_ROWS["mixed"]
    ours, *_ = time_serve("mixed", row, model, 1 if emulator else 3, finalists=True)
    if "ratio" not in ours:
        raise Error("no pair of servers completed every request")
    speed = "{tokens_per_second:.0f} tokens/s: {ratio:.2f} times stock's best mode, `{best_stock}`".format(**ours)
    return f"{verbatim(str(report))}\n\nRequests of mixed lengths ran at {speed}."


def drafts(model: Path, emulator: bool) -> str:
    count, length, new = (3, 100, 12) if emulator else (16, 1000, 128)
    prompts = Prompts(512)
    body = {"prompt": [prompts.tokens(length) for _ in range(count)], "n_predict": new, "temperature": 0}
    drafter = ["-md", model, "--spec-type", "draft-simple", "--spec-draft-p-min", 0]
    with local_server("-m", model, "--kv-paged", "-np", count, "-c", count * length // 2, *drafter) as running:
        answers = [answer for _ in range(2) for answer in running.ask("/completion", body | {"ignore_eos": True})]
        swapped = running.metrics()["swapped_in_bytes_total"]
    drafted, accepted = (sum(a["timings"].get(key, 0) for a in answers) for key in ("draft_n", "draft_n_accepted"))
    text = table(["Drafted", "Accepted", "Bytes swapped in"], [[drafted, accepted, f"{swapped:.0f}"]])
    if not swapped or accepted <= MIN_ACCEPTED * drafted:
        raise Error(f"{text}\nthe pool must swap, and over {MIN_ACCEPTED:.0%} of the drafts must be accepted")
    return text
