"""`make cuda-kit`: a trimmed llama.cpp, the wheels and CUDA's extra headers, for a machine with no network."""

import platform
import re
import shutil
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from collections.abc import Iterable
from pathlib import Path

from .workspace import KIT, ROOT

ARCHIVE = KIT / "llama.cpp.tar.xz"
WHEELS = KIT / "wheels"
HEADERS = KIT / "include"

# The kit and the checkout together must fit in this many MiB.
MAX_MIB = 64


def requirements() -> list[str]:
    """Returns the packages that the check needs. It reads pyproject.toml as text, as Python 3.10 has no tomllib."""
    listed = (
        (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("\ndependencies = [")[2].partition("\n]")[0]
    )
    return [*re.findall(r'"([^"]+)"', listed), "pytest>=8", "scikit-build-core>=0.12"]


def _mib(paths: Iterable[Path]) -> float:
    return sum(path.stat().st_size for path in paths if path.is_file()) / 2**20


def _add_headers(cuda_release: str) -> None:
    """ggml-cuda needs the headers of cuBLAS and NVML, which a toolkit that is only nvcc lacks."""
    HEADERS.mkdir()
    packages = [f"{name}=={cuda_release}.*" for name in ("nvidia-cublas", "nvidia-nvml-dev")]
    with tempfile.TemporaryDirectory() as folder:
        download = ["download", "--quiet", "--no-deps", f"--dest={folder}", *packages]
        subprocess.run([sys.executable, "-m", "pip", *download], check=True)
        for path in Path(folder).iterdir():
            with zipfile.ZipFile(path) as wheel:
                for name in (name for name in wheel.namelist() if name.endswith(".h")):
                    (HEADERS / Path(name).name).write_bytes(wheel.read(name))


def main(python_version: str, cuda_release: str, machine: str = platform.machine()) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    # The build's own copy of llama.cpp is smaller, because it lacks the folders that nothing compiles.
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(ROOT / "build" / "llama.cpp", ".")
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
    wanted = ["--only-binary=:all:", f"--python-version={python_version}", *platforms, *requirements()]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", f"--dest={WHEELS}", *wanted], check=True)
    _add_headers(cuda_release)
    tracked = subprocess.run(["git", "ls-files", "-z"], cwd=ROOT, capture_output=True, text=True, check=False).stdout
    kit, checkout = _mib(KIT.rglob("*")), _mib(ROOT / name for name in tracked.split("\0"))
    print(f"{KIT.name}/ holds {kit:.0f} MiB. Copy it with the checkout, which holds {checkout:.0f} MiB.")
    if kit + checkout > MAX_MIB:
        sys.exit(f"That is more than {MAX_MIB} MiB: remove from {WHEELS.name}/ what the other machine has already.")


if __name__ == "__main__":
    main(*sys.argv[1:])
