"""Several llama-servers on this machine, behind sglang-router."""

import contextlib
import importlib.util
import sys
import time
from collections.abc import Sequence

from ._errors import UnsupportedError
from ._server import LOOPBACK, Client, ServerError, free_ports, running, server_command

ROUTER_SETTINGS = {
    # Its default, 64, would let one small replica queue while the others idle.
    "--balance-abs-threshold": 8,
    # A request must give up on a dead replica before it runs out of its 5 tries.
    "--cb-failure-threshold": 2,
    "--cb-timeout-duration-secs": 5,
    "--health-check-interval-secs": 2,
    "--health-failure-threshold": 2,
    "--worker-startup-check-interval": 1,
    "--shutdown-grace-period-secs": 10,
    "--log-level": "warn",
}


def require_router() -> None:
    if importlib.util.find_spec("sglang_router") is None:
        raise UnsupportedError("replicas need a router: pip install 'sglang-router>=0.3.2,<0.4'")


def router_command(replicas: Sequence[Client], host: str, port: int, policy: str = "cache_aware") -> list[str]:
    (metrics_port,) = free_ports(1)
    addresses = {"--host": host, "--port": port, "--prometheus-host": LOOPBACK, "--prometheus-port": metrics_port}
    settings = [str(word) for pair in (addresses | {"--policy": policy} | ROUTER_SETTINGS).items() for word in pair]
    urls = [replica.url for replica in replicas]
    return [sys.executable, "-m", "sglang_router.launch_router", *settings, "--worker-urls", *urls]


def _say(text: str) -> None:
    print(f"ggml-paged: {text}", file=sys.stderr, flush=True)


def serve_replicas(count: int, flags: Sequence[str], host: str, port: int) -> None:
    """Until it is interrupted. It raises if the router or the last replica ends."""
    with contextlib.ExitStack() as stack:
        replicas = {}
        for own_port in free_ports(count):
            command = server_command([*flags, "--host", LOOPBACK, "--port", own_port])
            replicas[Client(own_port)] = stack.enter_context(running(command))
        for replica, process in replicas.items():
            if not replica.wait_for(process):
                raise ServerError("a replica did not start: its log, above, says why")
            _say(f"a replica is at {replica.url}, as process {process.pid}")
        router = stack.enter_context(running(router_command(list(replicas), host, port)))
        _say(f"the router is at http://{host}:{port}; it drops cache_salt and priority from chat requests")
        while router.poll() is None and replicas:
            time.sleep(0.2)
            for replica in [replica for replica, process in replicas.items() if process.poll() is not None]:
                del replicas[replica]
                _say(f"the replica at {replica.url} has ended; {len(replicas)} go on")
        raise ServerError(f"{'the router' if replicas else 'the last replica'} has ended: its log, above, says why")
