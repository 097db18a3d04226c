"""The stages, with the most important first. Each returns its part of the report, or raises StageError."""

from collections.abc import Callable
from functools import partial

from .build import build_kernels, build_llama
from .report import verbatim
from .workspace import ROOT, Workspace

KERNEL_TESTS = [
    "tests/attention/test_attention.py",
    "tests/cuda/test_cuda_attention.py",
    "tests/cuda/test_cuda_pool.py",
]

MEASURED = (
    "equivalence",
    "attention",
    "batch",
    "server",
    "drafts",
    "window",
    "on-demand",
    "long",
    "shared",
    "offload",
    "cpu",
)

# These tests are few enough for racecheck, which is a hundred times slower, and still reach every path of every kernel.
SANITIZED_TESTS = (
    "cuda and (differ_in_width or each_option or every_option and 128 and f16 or unwritten or padded or "
    "random_tree or pool and block)"
)


def _last_lines(output: str, count: int) -> str:
    return verbatim("\n".join(output.splitlines()[-count:]))


def _pytest(space: Workspace) -> list[object]:
    return [space.python, "-m", "pytest", "-q", "--tb=short", "-p", "no:cacheprovider"]


def _kernels(space: Workspace) -> str:
    return _last_lines(space.run(*_pytest(space), "--maxfail=20", "-k", "cuda", *KERNEL_TESTS), 1)


def _sanitizer(tool: str, space: Workspace) -> str:
    wrapper = [] if space.emulator else ["compute-sanitizer", "--tool", tool, "--error-exitcode", 1]
    output = space.run(*wrapper, *_pytest(space), "-x", "-k", SANITIZED_TESTS, *KERNEL_TESTS)
    return ("The same tests, without compute-sanitizer.\n\n" if space.emulator else "") + _last_lines(output, 2)


def _graphs(space: Workspace) -> str:
    return _last_lines(space.run(*_pytest(space), "tests/cuda/test_cuda_graph.py"), 1)


def _measure(stage: str, space: Workspace) -> str:
    section = space.results / f"{stage}.md"
    command = [space.python, "-m", "cuda_check.measure", stage, section]
    if space.emulator:
        # On a tiny model, llama-batched-bench can exit before its figures are written, unless its log is flushed.
        preloads = " ".join(str(ROOT / "build" / "bin" / name) for name in ("libemulator.so", "libflush-log.so"))
        space.run(*command, "--emulator", LD_PRELOAD=preloads, EMULATOR_GPUS="0")
    else:
        space.run(*command)
    return section.read_text(encoding="utf-8")


STAGES: dict[str, Callable[[Workspace], str]] = {
    "build": build_kernels,
    "timing": partial(_measure, "timing"),
    "kernels": _kernels,
    "build-llama": build_llama,
    "graphs": _graphs,
    **{name: partial(_measure, name) for name in MEASURED},
    "memcheck": partial(_sanitizer, "memcheck"),
    "racecheck": partial(_sanitizer, "racecheck"),
}
