"""Where the check builds, and how it runs programs there."""

import os
import subprocess
import sys
from dataclasses import dataclass
from pathlib import Path

from .report import verbatim

ROOT = Path(__file__).resolve().parents[2]
KIT = ROOT / "cuda-kit"


class StageError(Exception):
    """A stage failed. The message is Markdown."""


@dataclass(frozen=True)
class Workspace:
    build: Path
    emulator: bool  # A rehearsal on the emulator uses the ordinary build and Python environment.
    llama_cpp: str
    cmake_args: list[str]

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
                words, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, errors="replace"
            ) as process:
                for line in process.stdout or ():
                    print(line, end="", flush=True)
                    lines.append(line)
        except FileNotFoundError:
            raise StageError(f"`{words[0]}` is missing. Has the stage `build` run, and is CUDA on the PATH?") from None
        if process.returncode != 0:
            raise StageError(verbatim(f"{' '.join(words)}\n{''.join(lines[-40:])}exit status {process.returncode}"))
        return "".join(lines)
