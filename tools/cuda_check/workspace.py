"""Where the check builds, and how it runs programs there."""

import contextlib
import os
import signal
import subprocess
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path

from .report import verbatim

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "cuda-kit"


class StageError(Exception):
    """A stage failed. The message is Markdown."""


class OutOfTimeError(StageError):
    """A stage was stopped at the deadline."""


def _end_group(process: "subprocess.Popen[str]") -> None:
    """Stops a process group. SIGTERM comes first, so that Ninja keeps the objects that it has finished."""
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGTERM)


@dataclass(frozen=True)
class Workspace:
    build: Path
    emulator: bool  # A rehearsal on the emulator uses the ordinary build and Python environment.
    llama_cpp: str
    cmake_args: list[str]
    deadline: float  # by time.monotonic

    @property
    def results(self) -> Path:
        return self.build / ("rehearsal" if self.emulator else "check")

    @property
    def python(self) -> Path:
        return Path(sys.executable) if self.emulator else self.build / "venv" / "bin" / "python"

    def run(self, *command: object, **variables: str) -> str:
        """Runs a command, prints its output as it comes, and returns that output. A failure raises StageError."""
        paths = {"PATH": [self.python.parent], "PYTHONPATH": [ROOT / "tools"]}
        for name, folders in paths.items():
            variables[name] = os.pathsep.join([*map(str, folders), *filter(None, [os.environ.get(name)])])
        if not self.emulator:
            variables |= {"TEST_ON_GPU": "1", "TEST_BUILD_DIR": str(self.build)}
        words = [str(word) for word in command]
        environment = os.environ | {"PYTHONUNBUFFERED": "1"} | variables
        lines = []
        try:
            with subprocess.Popen(
                words,
                cwd=ROOT,
                env=environment,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                errors="replace",
                start_new_session=True,
            ) as process:
                timer = threading.Timer(
                    min(self.deadline - time.monotonic(), threading.TIMEOUT_MAX), _end_group, [process]
                )
                timer.start()
                try:
                    for line in process.stdout or ():
                        print(line, end="", flush=True)
                        lines.append(line)
                    process.wait()
                finally:
                    timer.cancel()
                    if process.poll() is None:  # Ctrl-C does not reach a process in a session of its own.
                        _end_group(process)
        except FileNotFoundError:
            raise StageError(f"`{words[0]}` is missing. Has the stage `build` run, and is CUDA on the PATH?") from None
        if process.returncode != 0:
            error = OutOfTimeError if time.monotonic() >= self.deadline else StageError
            raise error(verbatim(f"{' '.join(words)}\n{''.join(lines[-40:])}exit status {process.returncode}"))
        return "".join(lines)
