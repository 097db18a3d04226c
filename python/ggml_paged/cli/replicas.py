"""Runs several llama-servers on this machine, behind sglang-router."""

import contextlib
import importlib.util
import sys
import time
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

from .._errors import UnsupportedError
from .._server import LOOPBACK, Client, ServerError, free_ports, running, server_command
from .terminal import say

ROUTER_SETTINGS = {
    # The router's default, 64, would let one small replica queue while the others idle.
    "--balance-abs-threshold": 8,
    # Only a health check finds a dead replica, so a request's retries, 5 s in all, must last longer than a check takes.
    "--health-check-interval-secs": 1,
    "--health-failure-threshold": 1,
    "--health-success-threshold": 1,
    "--retry-max-retries": 13,
    "--retry-initial-backoff-ms": 100,
    "--retry-max-backoff-ms": 500,
    "--worker-startup-check-interval": 1,
    "--shutdown-grace-period-secs": 10,
    "--log-level": "warn",
}

# The circuit breaker counts a client's bad request against the replica, so a few would shut every client out.
ROUTER_SWITCHES = ["--disable-circuit-breaker"]

LONGEST_RESTART_SECONDS = 60


def require_router() -> None:
    if importlib.util.find_spec("sglang_router") is None:
        raise UnsupportedError("replicas need a router: pip install 'sglang-router>=0.3.2,<0.4'")


def router_command(replicas: Sequence[Client], host: str, port: int, policy: str = "cache_aware") -> list[str]:
    (metrics_port,) = free_ports(1)
    addresses = {"--host": host, "--port": port, "--prometheus-host": LOOPBACK, "--prometheus-port": metrics_port}
    settings = [str(word) for pair in (addresses | {"--policy": policy} | ROUTER_SETTINGS).items() for word in pair]
    urls = [replica.url for replica in replicas]
    return [sys.executable, "-m", "sglang_router.launch_router", *settings, *ROUTER_SWITCHES, "--worker-urls", *urls]


class _Replica(Client):
    """A llama-server that is restarted on the same port if it ends, so that the router's health check finds it."""

    def __init__(self, port: int, flags: Sequence[str]) -> None:
        super().__init__(port)
        self._command = server_command([*flags, "--host", LOOPBACK, "--port", port])
        self._stack = contextlib.ExitStack()
        self._delay = 0.0
        self._start()

    def _start(self) -> None:
        self.process = self._stack.enter_context(running(self._command))
        self._started = time.monotonic()
        self._restart_at: float | None = None
        say(f"a replica is at {self.url}, as process {self.process.pid}")

    def keep_running(self) -> None:
        """Restarts the replica if it has ended. The delay doubles each time that it ends soon after its start."""
        now = time.monotonic()
        if self._restart_at is None and self.process.poll() is not None:
            self.close()
            ended_soon = now - self._started < LONGEST_RESTART_SECONDS
            self._delay = min(max(1.0, 2 * self._delay), LONGEST_RESTART_SECONDS) if ended_soon else 0.0
            self._restart_at = now + self._delay
            status = self.process.returncode
            say(f"the replica at {self.url} has ended with status {status}; it starts again in {self._delay:.0f} s")
        if self._restart_at is not None and now >= self._restart_at:
            self._start()

    def close(self) -> None:
        self._stack.close()


def _stop_together(replicas: Sequence[_Replica]) -> None:
    """Stops the replicas in parallel. Each writes its store, and whoever stops us may not wait for long."""
    with ThreadPoolExecutor(max(1, len(replicas))) as pool:
        list(pool.map(_Replica.close, replicas))


def serve_replicas(count: int, flags: Sequence[str], host: str, port: int, requires_salt: bool) -> None:
    """Serves until it is interrupted. Raises ServerError if a replica does not start, or if the router ends."""
    with contextlib.ExitStack() as stack:
        replicas: list[_Replica] = []
        stack.callback(_stop_together, replicas)
        replicas.extend(_Replica(own_port, flags) for own_port in free_ports(count))
        if not all(replica.wait_for(replica.process) for replica in replicas):
            raise ServerError("a replica did not start: its log, above, says why")
        router = stack.enter_context(running(router_command(replicas, host, port)))
        say(f"the router is at http://{host}:{port}")
        say(
            "the router drops cache_salt, cache_prompt and priority from chat requests: "
            'send the salt as "metadata": {"cache_salt": ...}. '
            + (
                "Under --kv-require-salt, a request that arrives without a salt shares no KV"
                if requires_salt
                else "Chats that arrive without a salt SHARE ONE CACHE: to keep users apart, add --kv-require-salt"
            )
        )
        while router.poll() is None:
            time.sleep(0.2)
            for replica in replicas:
                replica.keep_running()
        raise ServerError("the router has ended: its log, above, says why")
