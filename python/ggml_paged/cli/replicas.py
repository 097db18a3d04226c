"""Runs several llama-servers on this machine, behind HAProxy."""

import contextlib
import ctypes
import http.client
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Iterator, Sequence
from pathlib import Path

from .._errors import InvalidArgumentError
from .._server import LOOPBACK, Client, ServerError, free_ports, server_command, stop
from .proxy import configuration, find_haproxy
from .terminal import say

# The shortest delay lets the proxy's health check notice that the replica is gone, before a new one starts to load.
SHORTEST_RESTART_SECONDS = 1
LONGEST_RESTART_SECONDS = 60
POLL_SECONDS = 0.05
_PR_SET_PDEATHSIG = 1


def _start_child(command: Sequence[str], descriptors: Sequence[int] = ()) -> "subprocess.Popen[bytes]":
    """Starts a process that Ctrl-C reaches only through us, and that gets SIGTERM even if we are killed."""
    prctl = ctypes.CDLL(None).prctl
    return subprocess.Popen(
        command,
        pass_fds=descriptors,
        start_new_session=True,
        preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGTERM)),
    )


class _Replica(Client):
    """A llama-server that is restarted on the same port if it ends, so that the proxy's health check finds it."""

    def __init__(self, port: int, flags: Sequence[str]) -> None:
        super().__init__(port)
        self.timeout_seconds = 1
        self._command = server_command([*flags, "--host", LOOPBACK, "--port", port])
        self._delay = 0.0
        self._start()

    def _start(self) -> None:
        self.process = _start_child(self._command)
        self._started = time.monotonic()
        self._restart_at: float | None = None
        say(f"a replica is at {self.url}, as process {self.process.pid}")

    def has_loaded(self) -> bool:
        if self.process.poll() is not None:
            raise ServerError("a replica did not start: its log, above, says why")
        with contextlib.suppress(OSError, http.client.HTTPException), self.open("/health") as response:
            return response.status != http.client.SERVICE_UNAVAILABLE
        return False

    def keep_running(self) -> None:
        """Restarts the replica if it has ended. The delay doubles each time that it ends soon after its start."""
        now = time.monotonic()
        if self._restart_at is None and self.process.poll() is not None:
            doubled = 2 * self._delay if now - self._started < LONGEST_RESTART_SECONDS else 0
            self._delay = min(max(SHORTEST_RESTART_SECONDS, doubled), LONGEST_RESTART_SECONDS)
            self._restart_at = now + self._delay
            status = self.process.returncode
            say(f"the replica at {self.url} has ended with status {status}; it starts again in {self._delay:.0f} s")
        if self._restart_at is not None and now >= self._restart_at:
            self._start()


@contextlib.contextmanager
def _bound(host: str, port: int, is_alone: bool) -> Iterator[socket.socket]:
    """Binds an address as llama-server's --host names it. Connections are refused until the proxy listens."""
    with contextlib.ExitStack() as stack:
        try:
            if host.endswith(".sock"):
                listener = stack.enter_context(socket.socket(socket.AF_UNIX))
                listener.bind(host)
                stack.callback(Path(host).unlink, missing_ok=True)
            else:
                found = socket.getaddrinfo(host.strip("[]"), None, type=socket.SOCK_STREAM)
                family, _, _, _, address = found[0]
                listener = stack.enter_context(socket.socket(family))
                listener.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
                if family == socket.AF_INET6:  # :: takes IPv4 too only if it is the only address.
                    listener.setsockopt(socket.IPPROTO_IPV6, socket.IPV6_V6ONLY, not is_alone)
                listener.bind((address[0], port, *address[2:]))
        except (OSError, OverflowError, UnicodeError) as error:
            raise InvalidArgumentError(f"cannot listen on --host {host!r} --port {port}: {error}") from None
        yield listener


def _url(listener: socket.socket) -> str:
    if listener.family == socket.AF_UNIX:
        return f"unix://{listener.getsockname()}"
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def serve_replicas(count: int, flags: Sequence[str], hosts: str, port: int, requires_salt: bool) -> None:
    """Serves until a signal ends it. Raises ServerError if a replica does not start, or if the proxy ends."""
    # The handler only records the signal. An exception could strike just after a child starts, and leave it running.
    signals: list[int] = []
    with contextlib.ExitStack() as stack:
        for ending in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            if (previous := signal.getsignal(ending)) is not signal.SIG_IGN:
                signal.signal(ending, lambda number, _: signals.append(number))
                stack.callback(signal.signal, ending, previous)
        listeners = [stack.enter_context(_bound(host.strip(), port, "," not in hosts)) for host in hosts.split(",")]
        descriptors = [listener.fileno() for listener in listeners]
        file = stack.enter_context(tempfile.NamedTemporaryFile("w", prefix="ggml-paged-", suffix=".cfg"))

        # The proxy is stopped last, so that clients still get the 503 that a stopping replica sends them.
        proxies: list[subprocess.Popen[bytes]] = []
        replicas: list[_Replica] = []
        stack.callback(stop, proxies)
        stack.callback(lambda: stop([replica.process for replica in replicas]))
        replicas.extend(_Replica(own_port, flags) for own_port in free_ports(count))
        while not all([replica.has_loaded() for replica in replicas]):  # noqa: C419 (any of them may have ended)
            if signals:
                return
            time.sleep(POLL_SECONDS)

        file.write(configuration(descriptors, [f"{LOOPBACK}:{replica.port}" for replica in replicas], requires_salt))
        file.flush()
        proxies.append(_start_child([find_haproxy(), "-db", "-f", file.name], descriptors))
        say(f"HAProxy is at {', '.join(map(_url, listeners))}, as process {proxies[0].pid}, with {file.name}")
        while not signals:
            if proxies[0].poll() is not None:
                raise ServerError("HAProxy has ended: its log, above, says why")
            for replica in replicas:
                replica.keep_running()
            time.sleep(POLL_SECONDS)
