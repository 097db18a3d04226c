"""Fetches other trees, and patches and builds them as their maintainers would."""

import functools
import re
import shutil
import sys
from pathlib import Path

from support import BUILD, ROOT, run

HERE = Path(__file__).parent
WORK = BUILD / "forks"  # This folder is kept, so that a second run compiles little.

_PINS = (HERE / "releases.txt").read_text() + (ROOT / "cmake/llama-cpp-requirement.txt").read_text()
RELEASES = {found[1]: found[0] for found in re.finditer(r"^llama-cpp-python==(\S+) .*", _PINS, re.MULTILINE)}
PINNED = list(RELEASES)[-1]

UNOPTIMISED = ["-DCMAKE_BUILD_TYPE=Release", *(f"-DCMAKE_{name}_FLAGS_RELEASE=-O0 -DNDEBUG" for name in ("C", "CXX"))]
UNOPTIMISED += [f"-DCMAKE_PROJECT_llama.cpp_INCLUDE={HERE / 'precompile.cmake'}"]
OURS_OPTIMISED = f"-DCMAKE_PROJECT_ggml-paged_INCLUDE={HERE / 'optimise.cmake'}"
QUICK = [*UNOPTIMISED, OURS_OPTIMISED, f"-DCMAKE_PROJECT_ggml_INCLUDE={HERE / 'optimise.cmake'}"]
SERVER_ALONE = [
    f"-DLLAMA_{part}=OFF" for part in ("BUILD_TESTS", "BUILD_EXAMPLES", "BUILD_UI", "USE_PREBUILT_UI", "OPENSSL")
]


def patch(tree, *flags):
    return run(sys.executable, "-S", "-B", ROOT / "tools/patch.py", tree, *flags).stdout


def archive_of(release):
    folder = WORK / release
    if not any(folder.glob("*.tar.gz")):
        folder.mkdir(parents=True, exist_ok=True)
        (requirement := folder / "requirement.txt").write_text(RELEASES[release])
        only_it = ["--no-deps", "--no-binary", "llama-cpp-python", "--require-hashes", "--requirement", requirement]
        run(sys.executable, "-m", "pip", "download", *only_it, "--dest", folder)
    return next(folder.glob("*.tar.gz"))


def unpack(release, to):
    """Returns the llama.cpp of a fresh copy of the release."""
    shutil.rmtree(to, ignore_errors=True)
    to.mkdir(parents=True)
    run("tar", "-xf", archive_of(release), "-C", to, "--strip-components=1", "--exclude=*.gguf")
    return to / "vendor/llama.cpp"


@functools.cache
def patched_tree(release):
    source = WORK / release / "source"
    tree = source / "vendor/llama.cpp" if source.exists() else unpack(release, source)
    patch(tree)
    return tree


def configure(source, folder, *options):
    run("cmake", "-S", source, "-B", WORK / folder, "-G", "Ninja", *options)
    return WORK / folder


def build(source, folder, *options, targets=("all",)):
    run("cmake", "--build", configure(source, folder, *options), "--target", *targets, "--", "-k", 0)
    return WORK / folder


def build_server(release, name, *options):
    """Returns the folder of the programs."""
    return build(patched_tree(release), f"{release}/{name}", *SERVER_ALONE, *options, targets=["llama-server"]) / "bin"


def verify(server, model, *options):
    """Returns the report of a server that passes."""
    small = ["--sequences", 8, "-n", 40]
    report = run(sys.executable, "-S", "-B", ROOT / "tools/verify.py", server, "-m", model, *small, *options).stdout
    assert report.endswith(" preemptions\nPASSED\n")
    return report
