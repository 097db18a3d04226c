"""Makes what a release publishes: a manylinux wheel, an sdist, and an archive of the programs. Run `make release`."""

import hashlib
import subprocess
import sys
import tarfile
import tempfile
import zipfile
from pathlib import Path, PurePosixPath

ROOT = Path(__file__).resolve().parent.parent
BUILD = ROOT / "build-release"
DIST = ROOT / "dist"


def run_module(*words: object) -> None:
    subprocess.run([sys.executable, "-m", *map(str, words)], cwd=ROOT, check=True)


def build_wheel(folder: Path) -> Path:
    """Builds the wheel for every processor. auditwheel adds libgomp, and tags it with the oldest glibc that it fits."""
    settings = (f"build-dir={BUILD}", "cmake.define.GGML_PAGED_ALL_CPUS=ON")
    options = (f"--config-setting={setting}" for setting in settings)
    run_module("build", "--wheel", "--no-isolation", "--outdir", folder / "plain", *options)
    run_module("auditwheel", "repair", "--lib-sdir=/lib", "--wheel-dir", folder, *(folder / "plain").glob("*.whl"))
    (wheel,) = folder.glob("*.whl")
    return wheel


def is_for_the_programs(path: PurePosixPath) -> bool:
    if path.parts[0] == "bin":
        return path.name.startswith("llama-")
    return path.parts[0] == "licenses" or (path.parts[0] == "lib" and ".so" in path.suffixes)


def pack_programs(wheel: Path) -> Path:
    """Packs the wheel's own programs and libraries, so that the archive holds what auditwheel has checked."""
    _, version, _, _, platforms = wheel.stem.split("-")
    name = f"ggml-paged-{version}-{platforms.rpartition('.')[2]}"
    path = wheel.with_name(f"{name}.tar.gz")
    with zipfile.ZipFile(wheel) as source, tarfile.open(path, "w:gz") as archive:
        for member in source.infolist():
            inner = PurePosixPath(*PurePosixPath(member.filename).parts[1:])
            if not member.is_dir() and is_for_the_programs(inner):
                entry = tarfile.TarInfo(f"{name}/{inner}")
                entry.size, entry.mode = member.file_size, 0o755 if inner.parts[0] == "bin" else 0o644
                entry.mtime = int(wheel.stat().st_mtime)
                archive.addfile(entry, source.open(member))
    return path


def main() -> None:
    DIST.mkdir(exist_ok=True)
    with tempfile.TemporaryDirectory(dir=DIST) as temporary:
        folder = Path(temporary)
        run_module("build", "--sdist", "--no-isolation", "--outdir", folder)
        (sdist,) = folder.glob("*.tar.gz")
        wheel = build_wheel(folder)
        files = [path.replace(DIST / path.name) for path in (wheel, sdist, pack_programs(wheel))]
    sums = "".join(f"{hashlib.sha256(path.read_bytes()).hexdigest()}  {path.name}\n" for path in files)
    (DIST / "SHA256SUMS").write_text(sums, encoding="utf-8")
    print(*files, sep="\n")


if __name__ == "__main__":
    main()
