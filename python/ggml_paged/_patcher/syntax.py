"""Checks that a tree would compile once patched. The tree's own CMake files give the flags for a temporary copy."""

import json
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path

from .changes import write
from .hooks import FOLDER, HOOKS, SERVER_FOLDER
from .places import PatchError
from .stage import stage
from .tree import MANIFEST, to_revert, way_out

_CMAKE_OPTIONS = (
    "-DCMAKE_EXPORT_COMPILE_COMMANDS=ON",
    "-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON",
    "-DLLAMA_BUILD_SERVER=ON",
    *(f"-DLLAMA_{name}=OFF" for name in ("BUILD_TESTS", "BUILD_EXAMPLES", "CURL", "OPENSSL")),
    # With these two, the build neither runs npm nor fetches llama.cpp's own web page.
    "-DLLAMA_BUILD_UI=OFF",
    "-DLLAMA_USE_PREBUILT_UI=OFF",
)

# These folders include nothing of ggml or llama.cpp, so they compile alike in every tree.
_INDEPENDENT = tuple(f"{FOLDER}/cpp/{name}/" for name in ("cache", "scheduler", "simd"))

_ERRORS_SHOWN = 8


@dataclass(frozen=True)
class Compilation:
    """One entry of compile_commands.json. `name` is the file's path within the tree."""

    name: str
    command: str
    directory: str

    @property
    def is_ours(self) -> bool:
        return self.name.startswith(f"{FOLDER}/")

    @property
    def is_in_server(self) -> bool:
        return "server-context.dir" in self.command

    def errors(self) -> list[str]:
        done = _run(f"{self.command} -fsyntax-only", self.directory)
        if done.returncode == 0:
            return []
        return [line for line in done.stdout.splitlines() if "error" in line] or [f"{self.name}: {done.stdout}"]


def _run(command: str | list[str], folder: str | Path) -> "subprocess.CompletedProcess[str]":
    return subprocess.run(
        command,
        shell=isinstance(command, str),
        cwd=folder,
        env=os.environ | {"LC_ALL": "C"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        errors="replace",
        check=False,
    )


def _configure(copy: Path, build: Path) -> str | None:
    """Returns CMake's first error, if there is one."""
    generator = ["-G", "Ninja"] if shutil.which("ninja") else []
    done = _run(["cmake", "-S", str(copy), "-B", str(build), *generator, *_CMAKE_OPTIONS], copy)
    if done.returncode == 0:
        return None
    return " ".join(done.stdout[max(done.stdout.find("CMake Error"), 0) :].replace(f"{copy}/", "").split())[:300]


def generate_headers(build: Path) -> None:
    """Writes ui.h, which a hooked file of the server includes. A tree without that target does not need it."""
    _run(["cmake", "--build", str(build), "--target", "llama-ui-assets"], build)


def compilations(tree: Path, build: Path) -> list[Compilation]:
    """Returns the compile commands of the hooked files, and of our files that include the tree's headers."""
    hooked, found = {hook.file for hook in HOOKS}, {}
    for entry in json.loads((build / "compile_commands.json").read_bytes()):
        path = Path(entry["file"])
        # Our unity files are written to the build folder.
        if path.is_relative_to(root := build if path.is_relative_to(build) else tree):
            one = Compilation(path.relative_to(root).as_posix(), entry["command"], entry["directory"])
            if one.name in hooked or (one.is_ours and not one.name.startswith(_INDEPENDENT)):
                found[one.name] = one
            elif root == build and path.parent.name == "Unity":  # CMake has joined several of the tree's files.
                joined = path.read_text(encoding="utf-8")
                for name in (name for name in hooked if f'"{(tree / name).as_posix()}"' in joined):
                    found[name] = Compilation(name, one.command, one.directory)
    return list(found.values())


def _not_checked(reason: str) -> PatchError:
    return PatchError(f"the patch applies, but whether it compiles could not be checked, because {reason}")


def _require_hooked_sources(copy: Path, files: list[Compilation]) -> None:
    """Raises PatchError if the tree's build leaves out a hooked C or C++ file, or all of our files."""
    hooked = json.loads((copy / MANIFEST).read_bytes())["hooked"]
    left_out = sorted({name for name in hooked if name.endswith((".c", ".cpp"))} - {one.name for one in files})
    if not any(one.is_ours for one in files):
        left_out.append(f"the sources in {FOLDER}/")
    if left_out:
        only_server = all(name.startswith(f"{SERVER_FOLDER}/") for name in left_out)
        raise _not_checked(f"the tree's CMake files do not build {', '.join(left_out)}. {way_out(only_server)}")


def _check_copy(copy: Path, build: Path) -> str:
    """Configures and syntax-checks the copy. The patch is blamed only for failures that reverting it cures."""
    if error := _configure(copy, build):
        write(copy, to_revert(copy))
        if stocks_error := _configure(copy, build):
            raise _not_checked(f"CMake fails on the unpatched tree too: {stocks_error} Mend that first")
        raise PatchError(f"CMake fails on the patched tree: {error} {way_out(only_server=False)}")
    if not (build / "compile_commands.json").exists():
        raise _not_checked("CMake's generator lists no compile commands: install Ninja")

    generate_headers(build)
    files = compilations(copy, build)
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        failed = {one: errors for one, errors in zip(files, pool.map(Compilation.errors, files), strict=True) if errors}
    if not failed:
        _require_hooked_sources(copy, files)
        return f"The {len(files)} files that the patch could break pass the compiler's syntax check."

    write(copy, to_revert(copy))
    broken = [one for one in failed if one.is_ours or not one.errors()]
    if not broken:
        raise _not_checked(f"{next(iter(failed)).name} does not compile without the patch either: mend that first")
    errors = list(dict.fromkeys(error.replace(f"{copy}/", "") for one in broken for error in failed[one]))
    raise PatchError(
        f"the patched tree would not compile ({len(errors)} errors): {'; '.join(errors[:_ERRORS_SHOWN])}. "
        + way_out(only_server=all(one.is_in_server for one in broken))
    )


def check_syntax(tree: Path, project: Path, server: bool) -> str:
    """Returns a sentence that says what was checked. Raises PatchError unless the patched tree is known to compile."""
    if shutil.which("cmake") is None:
        raise _not_checked("CMake is not on the PATH: install it, for example with `pip install cmake ninja`")
    with tempfile.TemporaryDirectory(prefix="ggml-paged-check-") as folder:
        copy = Path(folder).resolve() / "tree"
        stage(tree.resolve(), copy, project.resolve(), server)
        return _check_copy(copy, copy.with_name("build"))
