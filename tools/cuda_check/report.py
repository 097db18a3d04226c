"""Builds one report from stages that may have run in separate commands."""

import dataclasses
import json
import shutil
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from pathlib import Path


@dataclass(frozen=True)
class Outcome:
    status: str
    seconds: float
    text: str  # Markdown


def table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(str(cell).replace("|", "\\|") for cell in line) + " |" for line in lines)


def verbatim(text: str) -> str:
    return "\n".join(f"    {line}" for line in text.splitlines())


class Report:
    def __init__(self, folder: Path, stages: list[str], rehearsal: bool, copy_to: Path | None) -> None:
        self.path = folder / "report.md"
        self._stages = stages
        self._rehearsal = rehearsal
        self._copy_to = copy_to
        for wanted in filter(None, (folder, copy_to)):
            wanted.mkdir(parents=True, exist_ok=True)

    def status_of(self, stage: str) -> str | None:
        return self._outcome_of(stage).status if self._file_of(stage).exists() else None

    def add(self, stage: str, outcome: Outcome) -> None:
        self._file_of(stage).write_text(json.dumps(dataclasses.asdict(outcome)), encoding="utf-8")
        done = {name: self._outcome_of(name) for name in self._stages if self._file_of(name).exists()}
        summary = [
            (name, done[name].status, f"{done[name].seconds:.0f}") if name in done else (name, "not run", "")
            for name in self._stages
        ]
        parts = ["# CUDA check", table(["Stage", "Result", "Seconds"], summary)]
        if self._rehearsal:
            parts.insert(1, "A rehearsal on the emulator. No GPU ran, and the times mean nothing.")
        parts += [f"## {name}\n\n{outcome.text}" for name, outcome in done.items()]
        self.path.write_text("\n\n".join(parts) + "\n", encoding="utf-8")
        if self._copy_to is not None and not self._copy_to.samefile(self.path.parent):
            shutil.copy(self.path, self._copy_to)

    def _outcome_of(self, stage: str) -> Outcome:
        return Outcome(**json.loads(self._file_of(stage).read_text(encoding="utf-8")))

    def _file_of(self, stage: str) -> Path:
        return self.path.with_name(f"{stage}.json")
