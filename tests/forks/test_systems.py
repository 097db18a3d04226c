"""A patched tree for Windows, for macOS and for any x86-64 processor. `make test-forks` runs these; CI does not."""

import json
import os
import platform
import shutil
import signal
import sys
from pathlib import Path

import pytest
from trees import (
    OURS_OPTIMISED,
    PINNED,
    QUICK,
    SERVER_ALONE,
    UNOPTIMISED,
    WORK,
    build_server,
    configure,
    patched_tree,
    verify,
)

import ggml_paged
from ggml_paged._patcher.hooks import HOOKS
from ggml_paged._server import local_server
from serving import assert_stocks, cached, complete, prompts
from support import CPU_FLAGS, ROOT, TAKES_ALL_MATMULS, names_of_c_tests, run

MINGW = "x86_64-w64-mingw32"

on_x86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="runs x86-64 programs")


def script(path, command):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f'#!/bin/sh\n{command} "$@"\n')
    path.chmod(0o700)
    return path


@pytest.fixture(scope="module")
def windows_programs():
    if not (shutil.which(f"{MINGW}-g++-posix") and shutil.which("wine")):
        pytest.skip("needs Debian's g++-mingw-w64-x86-64-posix, wine and wine64")
    options = ["-DCMAKE_SYSTEM_NAME=Windows", "-DCMAKE_SYSTEM_PROCESSOR=AMD64", "-DBUILD_SHARED_LIBS=ON"]
    options += [f"-DCMAKE_C_COMPILER={MINGW}-gcc-posix", f"-DCMAKE_CXX_COMPILER={MINGW}-g++-posix"]
    # Stock needs these: httplib calls Windows 10, and an unoptimised file has too many sections for a plain object.
    options += ["-DCMAKE_CXX_FLAGS=-D_WIN32_WINNT=0x0A00 -Wa,-mbig-obj", "-DGGML_OPENMP=OFF"]
    # For a later Windows, stock's ggml-cpu.c uses a type that Debian 12's headers lack.
    options += ["-DCMAKE_C_FLAGS=-D_WIN32_WINNT=0x0601"]
    folder = build_server(PINNED, "windows", *QUICK, *options)
    for name in ("libstdc++-6.dll", "libgcc_s_seh-1.dll", "libwinpthread-1.dll"):
        shutil.copy(run(f"{MINGW}-g++-posix", f"-print-file-name={name}").stdout.strip(), folder)
    return folder


@pytest.fixture(scope="module")
def under_wine(tmp_path_factory):
    """Gives a function that wraps a program to run in Wine. Wine's folder links to /, so it is outside the checkout."""
    settings = f"WINEPREFIX='{tmp_path_factory.mktemp('wine')}' WINEDEBUG=-all LC_ALL=C.UTF-8"
    return lambda program: script(program.with_suffix(".sh"), f"exec env {settings} wine '{program}'")


@pytest.fixture(scope="module")
def windows_server(windows_programs, under_wine):
    return under_wine(windows_programs / "llama-server.exe")


@on_x86
def test_on_windows_requests_that_overfill_the_pool_complete_with_stocks_tokens(windows_server, tiny_model):
    asked = prompts(*[200] * 4)
    with local_server("-m", tiny_model(), "--kv-paged", "-c", 1024, "-np", 4, program=windows_server) as server:
        answers = complete(server, asked, 400)
        assert min(server.metrics()[name] for name in ("op_runs_total", "preemptions_total")) > 0
    assert_stocks(tiny_model(), asked, answers, 400)


@on_x86
def test_on_windows_the_best_kernels_pass_verify_in_exact_mode(windows_server, wide_model):
    report = verify(windows_server, wide_model("window", "Q4_K_M"), "--exact")
    assert f"{ggml_paged.kernels()[0]} kernel" in report


@on_x86
def test_on_windows_a_store_with_any_name_outlives_the_server(windows_server, tiny_model, tmp_path):
    store, (prompt,) = tmp_path / "magasin-é-倉", prompts(100)
    hits = []
    for _ in range(2):
        with local_server("-m", tiny_model(), "--kv-paged", "--kv-store", store, program=windows_server) as server:
            hits.append(cached(server, prompt))
            server.process.send_signal(signal.SIGINT)  # Wine turns this into Ctrl-C.
            server.process.wait(60)
    assert (hits, {path.suffix for path in store.iterdir()}) == ([0, 96], {".kv"})


@on_x86
def test_on_windows_a_store_that_others_can_write_to_is_refused(windows_server, tiny_model, tmp_path):
    tmp_path.chmod(0o777)
    done = run(windows_server, "-m", tiny_model(), "--kv-paged", "--kv-store", tmp_path, check=False)
    assert (done.returncode, "others cannot write to" in done.stderr) == (1, True)


@on_x86
def test_on_windows_the_c_api_passes_its_tests(windows_programs, under_wine):
    program, tree = windows_programs / "test-api.exe", patched_tree(PINNED)
    libraries = [*windows_programs.glob("*llama.dll"), *windows_programs.glob("*ggml*.dll")]
    includes = [f"-I{ROOT}", f"-I{tree}/ggml/include"]
    run(f"{MINGW}-gcc-posix", *includes, ROOT / "tests/c/test_api.c", *libraries, "-o", program)
    for name in names_of_c_tests(under_wine(program)):
        run(under_wine(program), name)


@pytest.mark.parametrize(("processor", "kernel"), [("aarch64", "neon"), ("x86_64", "avx2")])
def test_our_files_and_the_hooked_ones_compile_for_macos(processor, kernel):
    folder, tree = WORK / PINNED / f"macos-{processor}", patched_tree(PINNED)
    zig = f"exec '{sys.executable}' -m ziglang"
    # Unlike plain Clang, Zig turns off 512-bit vectors unless it is asked for them.
    target = f"-target {processor}-macos" + (" -mevex512" if processor == "x86_64" else "")
    compilers = [
        f"-DCMAKE_{language}_COMPILER={script(folder / name, f'{zig} {name} {target}')}"
        for language, name in (("C", "cc"), ("CXX", "c++"))
    ]
    options = ["-DCMAKE_SYSTEM_NAME=Darwin", f"-DCMAKE_SYSTEM_PROCESSOR={processor}", "-DCMAKE_INSTALL_NAME_TOOL=true"]
    options += ["-DCMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY", "-DCMAKE_DISABLE_PRECOMPILE_HEADERS=ON"]
    options += [f"-DGGML_{name}=OFF" for name in ("METAL", "BLAS", "ACCELERATE", "OPENMP", "CCACHE")]
    configure(tree, folder, *UNOPTIMISED, *SERVER_ALONE, *compilers, *options)
    hooked = {tree / hook.file for hook in HOOKS}
    objects = [
        os.path.relpath(folder / entry["output"], folder)
        for entry in json.loads((folder / "compile_commands.json").read_text())
        if "/ggml-paged/cpp/" in entry["file"] or Path(entry["file"]) in hooked
    ]
    assert any(f"simd-{kernel}" in name for name in objects)
    run("cmake", "--build", folder, "--target", *objects)
    assert {(folder / name).read_bytes()[:4] for name in objects} == {b"\xcf\xfa\xed\xfe"}  # These start a Mach-O file.


@on_x86
def test_a_portable_build_picks_the_best_kernels_when_it_runs(wide_model):
    portable = ["-DGGML_NATIVE=OFF", "-DGGML_BACKEND_DL=ON", "-DGGML_CPU_ALL_VARIANTS=ON"]
    folder = build_server(PINNED, "portable", *UNOPTIMISED, OURS_OPTIMISED, *portable)
    report = verify(folder / "llama-server", wide_model("dense", "Q8_0"))
    assert f"{ggml_paged.kernels()[0]} kernel" in report
    if TAKES_ALL_MATMULS:
        assert f"{'avx512-vnni' if 'avx512_vnni' in CPU_FLAGS else ''} matmul for q8_0" in report
