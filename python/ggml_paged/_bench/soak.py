"""A soak test: many short requests at three times the pool's capacity. One client in ten disconnects early."""

import time
from pathlib import Path

from .._progress import progress
from .._server import local_server
from . import Figures, thread_flags
from .load import Request, send, summary
from .serve import Prompts, vocabulary_of

POOL = 512
CLIENTS = 48  # A request has 32 tokens on average.
PARTS = 5


def soak(model: Path, request_count: int, threads: int | None = None) -> list[Figures]:
    """Returns a result for each fifth of the requests, with the server's state once it is idle again."""
    flags = ["-m", model, "--kv-paged", "-c", POOL, "-np", CLIENTS, *thread_flags(threads)]
    results = []
    with local_server(*flags) as server, progress("Soaking", PARTS) as show:
        prompts = Prompts(vocabulary_of(server))
        for part in range(1, PARTS + 1):
            requests = prompts.requests(max(1, request_count // PARTS), (8, 32), (4, 20))
            requests[9::10] = [Request(request.prompt, 200, hangs_up=True) for request in requests[9::10]]
            figures = summary(requests, send(server, requests, CLIENTS))
            while (metrics := server.metrics())["requests_processing"] + metrics["requests_deferred"] > 0:
                time.sleep(0.1)
            figures |= {"hung_up": len(requests[9::10]), "resident_mib": server.resident_mib()}
            figures |= {name: metrics[name] for name in ("blocks_used", "preemptions_total", "op_runs_total")}
            results.append({"part": part, **figures})
            show(part)
    return results
