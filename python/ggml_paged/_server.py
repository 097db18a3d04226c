"""Starts a llama-server on the loopback address, and sends it requests."""

import contextlib
import http.client
import json
import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import IO, Any

from ._errors import Error
from ._paths import program_command

LOOPBACK = "127.0.0.1"
START_SECONDS = 1800
STOP_SECONDS = 60  # A server that is stopping may be writing its store.


class ServerError(Error):
    """The server did not start, or refused a request."""


def free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        probes = [stack.enter_context(socket.socket()) for _ in range(count)]
        for probe in probes:
            probe.bind((LOOPBACK, 0))
        return [probe.getsockname()[1] for probe in probes]


def server_command(flags: Sequence[object]) -> list[str]:
    return program_command("llama-server", flags)


class Client:
    def __init__(self, port: int) -> None:
        self.port = port
        self.timeout_seconds = 3600
        self.url = f"http://{LOOPBACK}:{port}"

    def connect(self) -> http.client.HTTPConnection:
        return http.client.HTTPConnection(LOOPBACK, self.port, timeout=self.timeout_seconds)

    @contextlib.contextmanager
    def open(self, route: str, body: object = None) -> Iterator[http.client.HTTPResponse]:
        """Sends a POST if there is a body, and otherwise a GET. Leaving the block closes the connection."""
        with contextlib.closing(self.connect()) as connection:
            data = None if body is None else json.dumps(body)
            headers = {"Content-Type": "application/json", "Connection": "close"}
            connection.request("GET" if body is None else "POST", route, data, headers)
            with connection.getresponse() as response:
                yield response

    def text(self, route: str, body: object = None) -> str:
        with self.open(route, body) as response:
            _require_success(response)
            return response.read().decode()

    def ask(self, route: str, body: object = None) -> Any:
        return json.loads(self.text(route, body))

    def stream(self, route: str, body: dict[str, object]) -> Iterator[dict[str, Any]]:
        with self.open(route, body | {"stream": True}) as response:
            _require_success(response)
            for line in response:
                if line.startswith(b"data: {"):
                    event = json.loads(line[6:])
                    if "error" in event:
                        raise ServerError(event["error"]["message"])
                    yield event

    def metrics(self) -> dict[str, float]:
        """Returns the server's metrics by name, without the prefixes `llamacpp:` and `kv_paged_`."""
        lines = re.findall(r"^llamacpp:(?:kv_paged_)?(\w+)(?:\{\})? (\S+)$", self.text("/metrics"), re.MULTILINE)
        return {name: float(value) for name, value in lines}

    def wait_for(self, process: "subprocess.Popen[bytes]", route: str = "/health") -> bool:
        """Waits until the route answers. Returns false if the process ends first, or START_SECONDS pass."""
        deadline = time.monotonic() + START_SECONDS
        while process.poll() is None and time.monotonic() < deadline:
            with contextlib.suppress(OSError, http.client.HTTPException, ServerError):
                self.text(route)
                return True
            time.sleep(0.05)
        return False


def _require_success(response: http.client.HTTPResponse) -> None:
    if response.status != 200:
        raise ServerError(f"{response.status}: {response.read().decode(errors='replace')}")


def stop(processes: Sequence["subprocess.Popen[bytes]"]) -> None:
    """Sends SIGTERM to all the processes at once, and waits for them. It kills those that take over STOP_SECONDS."""
    deadline = time.monotonic() + STOP_SECONDS
    for process in processes:
        process.terminate()
    for process in processes:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            process.kill()
            process.wait()


@contextlib.contextmanager
def _signals_unwind() -> Iterator[None]:
    """SIGTERM and SIGHUP would end Python at once, and leave its servers running. Here they raise SystemExit."""
    with contextlib.ExitStack() as stack:
        for ending in (signal.SIGTERM, signal.SIGHUP):
            if threading.current_thread() is threading.main_thread() and signal.getsignal(ending) == signal.SIG_DFL:
                signal.signal(ending, lambda number, _: sys.exit(128 + number))
                stack.callback(signal.signal, ending, signal.SIG_DFL)
        yield


@contextlib.contextmanager
def running(
    command: Sequence[str], log: IO[bytes] | None = None, environment: dict[str, str] | None = None
) -> Iterator["subprocess.Popen[bytes]"]:
    """Runs a command for the length of the block.

    The process has a session of its own, so Ctrl-C reaches it only through us. If the terminal signalled it too,
    llama-server would take the second signal as an order to quit without saving.
    """
    with (
        _signals_unwind(),
        subprocess.Popen(command, stdout=log, stderr=log, env=environment, start_new_session=True) as process,
    ):
        try:
            yield process
        finally:
            stop([process])


class LocalServer(Client):
    def __init__(self, port: int, process: "subprocess.Popen[bytes]", log: Path) -> None:
        super().__init__(port)
        self.process, self._log = process, log

    def log(self) -> str:
        return self._log.read_text(errors="replace")

    def resident_mib(self) -> float:
        pages = int(Path(f"/proc/{self.process.pid}/statm").read_text().split()[1])
        return pages * os.sysconf("SC_PAGE_SIZE") / 2**20


@contextlib.contextmanager
def local_server(
    *flags: object, program: Path | None = None, variables: Mapping[str, object] | None = None
) -> Iterator[LocalServer]:
    """Runs our llama-server, or `program`, on a free port, with `variables` added to its environment.

    The server inherits no LLAMA_* variable, so that the user's own settings cannot change a measurement.
    """
    (port,) = free_ports(1)
    flags = (*flags, "--metrics", "--host", LOOPBACK, "--port", port)
    command = server_command(flags) if program is None else [str(word) for word in (program.absolute(), *flags)]
    environment = {name: value for name, value in os.environ.items() if not name.startswith("LLAMA_")}
    environment |= {name: str(value) for name, value in (variables or {}).items()}
    with tempfile.NamedTemporaryFile() as log, running(command, log, environment) as process:
        server = LocalServer(port, process, Path(log.name))
        if not server.wait_for(process):
            raise ServerError(f"{' '.join(command)} did not start:\n{server.log()[-2000:]}")
        yield server
