"""The wheel that `make wheel` built, in a new environment outside the checkout; and the sdist.

`make test-release` runs these tests on the release's wheel.
"""

import os
import re
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

from ggml_paged._server import Client, free_ports, running
from serving import complete
from support import BUILD, ROOT, copy_stock_tree, run, stock_tree


@pytest.fixture(scope="module")
def venv(tmp_path_factory):
    folder = tmp_path_factory.mktemp("venv")
    (wheel,) = (ROOT / "dist").glob("*-manylinux*.whl" if os.environ.get("RELEASE") else "*-linux_*.whl")
    run(sys.executable, "-m", "venv", "--without-pip", folder)
    run(sys.executable, "-m", "pip", "--python", folder / "bin" / "python", "install", "--no-compile", wheel)
    yield folder
    shutil.rmtree(folder)


@pytest.fixture(scope="module")
def package(venv):
    (folder,) = venv.glob("lib/*/site-packages/ggml_paged")
    return folder


def test_the_wheels_programs_and_libraries_need_nothing_of_the_checkout(package):
    binaries = [*package.glob("bin/*"), *(path for path in package.glob("lib/*.so*") if path.stat().st_size > 100)]
    assert len(binaries) > 10
    needed = run("ldd", *binaries).stdout
    assert {Path(path).resolve().parent for path in re.findall(r"lib(?:ggml|llama|mtmd)\S* => (\S+)", needed)} == {
        (package / "lib").resolve()
    }
    assert str(ROOT) not in run("readelf", "--dynamic", *binaries).stdout
    settings = list(package.glob("lib/[cp]*/**/*.*"))
    assert {".cmake", ".pc"} <= {path.suffix for path in settings}
    assert [path for path in settings if str(ROOT) in path.read_text()] == []


def test_the_wheel_holds_no_library_twice(package):
    contents = [path.read_bytes() for path in package.glob("lib/*.so*")]
    assert len(set(contents)) == len(contents) > 10


def test_the_demo_runs(venv, tiny_model):
    shown = run(venv / "bin" / "ggml-paged", "demo", "-m", tiny_model(), "-n", 4, cwd=venv).stdout
    assert "paged attention in 3 of 3 layers" in shown


def test_serve_answers(venv, tiny_model):
    client = Client(*free_ports(1))
    command = [venv / "bin" / "ggml-paged", "serve", "-m", tiny_model(), "-c", 256, "--port", client.port]
    with running([str(word) for word in command]) as process:
        assert client.wait_for(process)
        assert complete(client, [1, 2, 3])["tokens_predicted"] == 12
        assert client.metrics()["op_runs_total"] > 0


@pytest.mark.parametrize("name", ["attention", "batching"])
def test_a_c_program_links_with_the_wheels_libraries(package, tiny_model, tmp_path, name):
    flags = run(
        "pkg-config",
        "--cflags",
        "--libs",
        package / "lib/pkgconfig/ggml-paged-llama.pc",
        f"--with-path={package}/lib/pkgconfig",
    ).stdout.split()
    run("cc", ROOT / f"examples/{name}.c", "-o", tmp_path / name, *flags, "-lm")
    assert run(tmp_path / name, *([tiny_model(), "a"] if name == "batching" else []), cwd=tmp_path).stdout


def test_patch_prepares_another_tree(venv, tmp_path):
    tree = copy_stock_tree(tmp_path / "fork")
    run(venv / "bin" / "ggml-paged", "patch", tree, cwd=venv)
    assert run("diff", "--recursive", tree / "ggml-paged", BUILD / "llama.cpp" / "ggml-paged").stdout == ""


def test_a_type_checker_sees_the_packages_types(venv, tmp_path):
    code = "import ggml_paged; reveal_type(ggml_paged.Cache(1).table(0))"
    done = run(sys.executable, "-m", "mypy", "--python-executable", venv / "bin" / "python", "-c", code, cwd=tmp_path)
    assert re.search(r"list\[(builtins.)?int\]", done.stdout)


# This loads a stand-in for another llama.cpp, as llama-cpp-python loads its own. `make test-forks` tries the real one.
OTHER = """
import ctypes
for name in ("ggml-base", "ggml-cpu", "ggml", "llama"):
    other = ctypes.CDLL(f"./lib{name}.so", ctypes.RTLD_GLOBAL)
assert other.version() == 77
"""
STAND_IN = {
    "ggml-base": "void abort(void); int ggml_version(void) { return 77; } void ggml_init(void) { abort(); }",
    "ggml-cpu": "void abort(void); void ggml_graph_compute(void) { abort(); }",
    "ggml": "void abort(void); void ggml_backend_dev_count(void) { abort(); }",
    "llama": "void abort(void); void llama_backend_init(void) { abort(); }"
    "void ggml_paged_last_error(void) { abort(); }"  # The other llama.cpp may be patched by another release.
    "int ggml_version(void); int version(void) { return ggml_version(); }",
}


@pytest.mark.parametrize("order", [1, -1], ids=["theirs-first", "ours-first"])
def test_the_package_shares_a_process_with_another_llama_cpp(venv, tiny_model, tmp_path, order):
    for name, source in STAND_IN.items():
        needs = ["./libggml-base.so"] if name == "llama" else []
        flags = ["-shared", "-fPIC", f"-Wl,-soname,lib{name}.so.0", "-o", f"lib{name}.so"]
        run("cc", *flags, "-xc", "-", "-xnone", *needs, stdin=source, cwd=tmp_path)
    code = "\n".join([OTHER, "import ggml_paged"][::order])
    code += f"\nengine = ggml_paged.Engine({str(tiny_model())!r}, 64)\nengine.generate('a', 2, ignore_eos=True)"
    assert run(venv / "bin" / "python", "-c", f"{code}\nprint(engine.stats().op_runs)", cwd=tmp_path).stdout == "6\n"


def test_the_sdist_holds_all_the_sources_and_configures(tmp_path):
    build = f"from scikit_build_core.build import build_sdist; print(build_sdist({str(tmp_path)!r}))"
    archive = tmp_path / run(sys.executable, "-c", build, cwd=ROOT).stdout.splitlines()[-1]
    assert archive.stat().st_size < 2 << 20
    with tarfile.open(archive) as files:
        names = {name.partition("/")[2] for name in files.getnames()}
    sources = (path for name in ("cmake", "cpp", "cuda", "ggml_paged", "python") for path in (ROOT / name).rglob("*.*"))
    assert {path.relative_to(ROOT).as_posix() for path in sources if path.suffix != ".pyc"} - names == set()
    run("tar", "-xf", archive, "--strip-components=1", "-C", tmp_path)
    run("cmake", "-S", tmp_path, "-B", tmp_path / "build", "-G", "Ninja", f"-DLLAMA_CPP_DIR={stock_tree()}")
