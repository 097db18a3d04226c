"""Runs the core's tests again, in builds with AddressSanitizer and UBSan, and with ThreadSanitizer."""

import shutil
import sys

import pytest

from support import BUILD, ROOT, run

PYTHON_TESTS = [
    "cache/test_cache.py",
    "scheduler/test_scheduler.py",
    "cache/test_prefix_cache.py",
    "cache/test_store.py",
    "cache/test_properties.py",
    "c/test_bad_arguments.py",
]


def build(name, sanitizers, *targets):
    flags = f"-fsanitize={sanitizers} -fno-sanitize-recover=all -g1 -D_GLIBCXX_ASSERTIONS"
    folder = BUILD / name
    folder.mkdir(exist_ok=True)
    if run("c++", *flags.split(), "-xc++", "-", "-o", folder / "probe", stdin="int main() {}", check=False).returncode:
        pytest.skip(f"this compiler lacks -fsanitize={sanitizers}")
    settings = [f"-DCMAKE_{language}_FLAGS={flags}" for language in ("C", "CXX")] + [f"-DORDINARY_BUILD={BUILD}"]
    run("cmake", "-S", ROOT / "tests" / "sanitized", "-B", folder, "-G", "Ninja", *settings)
    run("cmake", "--build", folder, "--", *targets)
    return folder / "bin"


@pytest.fixture(scope="module")
def address():
    return build("asan", "address,undefined")


@pytest.fixture(scope="module")
def thread():
    return build("tsan", "thread", "ggml-paged-test-threads", "ggml-paged-test-kernels")


def sanitized(*command, **options):
    """Runs a command without address space randomisation, under which older sanitizers fail at random."""
    can_fix_addresses = shutil.which("setarch") and run("setarch", "-R", "true", check=False).returncode == 0
    return run(*(["setarch", "-R"] if can_fix_addresses else []), *command, **options)


def run_each_test(program, folder):
    names = sanitized(program).stdout.split()
    assert names
    for name in names:
        sanitized(program, name, env={"TMPDIR": str(folder)})


@pytest.mark.parametrize("program", ["api", "pool", "layout", "threads", "kernels", "matmul", "fused"])
def test_the_c_tests_touch_no_wrong_memory(address, program, tmp_path):
    run_each_test(address / f"ggml-paged-test-{program}", tmp_path)


@pytest.mark.parametrize("target", ["calls", "store"])
def test_the_fuzz_targets_touch_no_wrong_memory(address, target):
    assert sanitized(address / f"ggml-paged-fuzz-{target}", 100).stdout == "100 inputs\n"


def test_the_python_tests_of_the_core_touch_no_wrong_memory(address):
    runtimes = [run("c++", f"-print-file-name={name}").stdout.strip() for name in ("libasan.so", "libstdc++.so")]
    env = {"LD_PRELOAD": " ".join([*runtimes, str(address / "libggml-paged.so")]), "ASAN_OPTIONS": "detect_leaks=0"}
    loaded = sanitized(sys.executable, "-c", "import ggml_paged; print(open('/proc/self/maps').read())", env=env).stdout
    assert {word for word in loaded.split() if word.endswith("/libggml-paged.so")} == {f"{address}/libggml-paged.so"}
    files = [ROOT / "tests" / name for name in PYTHON_TESTS]
    sanitized(sys.executable, "-m", "pytest", "-qx", "--capture=sys", "-p", "no:cacheprovider", *files, env=env)


@pytest.mark.parametrize("program", ["threads", "kernels"])
def test_no_threads_race(thread, program, tmp_path):
    run_each_test(thread / f"ggml-paged-test-{program}", tmp_path)
