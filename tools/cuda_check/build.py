"""The two builds. The first leaves out ggml-cuda, which takes most of the time, so the kernels are checked sooner."""

import os
import re
import shutil
import site
import sys
from pathlib import Path

from .kit import ARCHIVE, HEADERS, WHEELS, requirements
from .report import verbatim
from .workspace import ROOT, Workspace


def _make_environment(space: Workspace) -> None:
    """Makes a venv that sees this Python's packages, such as PyTorch, and installs only what is missing."""
    space.run(sys.executable, "-m", "venv", "--without-pip", space.build / "venv")
    (own,) = (space.build / "venv").glob("lib/python*/site-packages")
    outer = [*site.getsitepackages(), *filter(None, [site.USER_SITE])]
    (own / "outer.pth").write_text("".join(f"{folder}\n" for folder in outer), encoding="utf-8")
    source = ["--no-index", "--find-links", WHEELS] if WHEELS.is_dir() else []
    tools = [tool for tool in ("cmake", "ninja") if shutil.which(tool) is None]
    space.run(space.python, "-m", "pip", "install", "--quiet", *source, *requirements(), *tools)


def _llama_cpp(space: Workspace) -> str:
    if space.llama_cpp or not ARCHIVE.exists():
        return space.llama_cpp
    tree = space.build / "kit"
    if not tree.exists():
        unfinished = Path(f"{tree}.part")
        unfinished.mkdir(exist_ok=True)
        space.run("tar", "-xf", ARCHIVE, "-C", unfinished)
        unfinished.rename(tree)
    return str(tree)


def _missing_from_the_toolkit(space: Workspace) -> dict[str, object]:
    """Takes cuBLAS's and NVML's headers from the kit, and cuBLAS from PyTorch's packages, if the toolkit lacks them."""
    (toolkit,) = map(Path, re.findall(r" TOP=(.*)", space.run("nvcc", "--dryrun", "-x", "cu", "-E", os.devnull)))
    settings: dict[str, object] = {}
    if HEADERS.is_dir() and not all((toolkit / "include" / name).exists() for name in ("cublas_v2.h", "nvml.h")):
        settings["CMAKE_CUDA_FLAGS"] = f'-isystem "{HEADERS}"'
    if not any(toolkit.glob("lib*/stubs/libcuda.so")):
        settings["GGML_CUDA_NO_VMM"] = True  # ggml-cuda then links no driver, for stock as for us.
    for name in ("cublas", "cublasLt"):
        found = [path for folder in sys.path for path in Path(folder).glob(f"nvidia/*/lib/lib{name}.so.*")]
        if found and not any(toolkit.glob(f"lib*/lib{name}.so")):
            settings[f"CUDA_{name}_LIBRARY"] = found[0]
            settings["CMAKE_INSTALL_RPATH_USE_LINK_PATH"] = True
    return settings


def _build(space: Workspace, with_llama: bool) -> str:
    settings = {
        "Python_EXECUTABLE": space.python,
        "LLAMA_CPP_DIR": _llama_cpp(space),
        "CMAKE_CUDA_ARCHITECTURES": "native",
        "GGML_PAGED_CUDA": True,
        "GGML_PAGED_TESTS": True,
        "GGML_PAGED_TOOLS": with_llama,
        "GGML_CUDA": with_llama,
        "GGML_PAGED_NATIVE": True,
        **_missing_from_the_toolkit(space),
    }
    options = [f"-D{name}={value}" for name, value in settings.items()] + space.cmake_args
    space.run("cmake", "-S", ROOT, "-B", space.build, "-G", "Ninja", "--log-level=ERROR", *options)
    space.run("cmake", "--build", space.build)
    install = ["install", "--quiet", "--no-index", "--no-deps", "--no-build-isolation"]
    space.run(space.python, "-m", "pip", *install, f"--config-settings=build-dir={space.build}", "--editable", ROOT)
    return verbatim("\n".join(options[2:]))


def build_kernels(space: Workspace) -> str:
    if space.emulator:
        return "A rehearsal uses the ordinary build."
    _make_environment(space)
    return _build(space, with_llama=False)


def build_llama(space: Workspace) -> str:
    return "A rehearsal uses the ordinary build." if space.emulator else _build(space, with_llama=True)
