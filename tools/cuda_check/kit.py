"""`make cuda-kit`: a trimmed llama.cpp and the wheels, for a machine with no network."""

import platform
import re
import shutil
import subprocess
import sys
import tarfile

from .workspace import KIT, ROOT

ARCHIVE = KIT / "llama.cpp.tar.xz"
WHEELS = KIT / "wheels"


def requirements() -> list[str]:
    """Returns the packages that the check needs. It reads pyproject.toml as text, as Python 3.10 has no tomllib."""
    listed = (
        (ROOT / "pyproject.toml").read_text(encoding="utf-8").partition("\ndependencies = [")[2].partition("\n]")[0]
    )
    return [*re.findall(r'"([^"]+)"', listed), "pytest>=8", "scikit-build-core>=0.11"]


def main(python_version: str, machine: str = platform.machine()) -> None:
    shutil.rmtree(KIT, ignore_errors=True)
    KIT.mkdir()
    # The build's own copy of llama.cpp is smaller, because it lacks the folders that nothing compiles.
    with tarfile.open(ARCHIVE, "w:xz") as archive:
        archive.add(ROOT / "build" / "llama.cpp", ".")
    platforms = [f"--platform=manylinux{tag}_{machine}" for tag in ("_2_28", "_2_27", "_2_17", "2014")]
    wanted = ["--only-binary=:all:", f"--python-version={python_version}", *platforms, *requirements()]
    subprocess.run([sys.executable, "-m", "pip", "download", "--quiet", f"--dest={WHEELS}", *wanted], check=True)
    size = sum(path.stat().st_size for path in KIT.rglob("*") if path.is_file())
    print(f"{KIT.name}/ holds {size / 1e6:.0f} MB. Copy it with the checkout.")


if __name__ == "__main__":
    main(*sys.argv[1:])
