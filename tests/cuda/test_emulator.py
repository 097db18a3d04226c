"""Shows that the emulator catches broken kernels, and runs the kernels on it under AddressSanitizer."""

import re
import signal
import sys

import pytest

import gpus
from oracle import Batch, assert_close
from support import BUILD, ROOT, python, run

pytestmark = gpus.emulator_only

SITES = {
    f"{path.name}:{number}": found[1]
    for path in sorted((ROOT / "cuda" / "kernels").glob("*.h"))
    for number, line in enumerate(path.read_text().splitlines(), 1)
    if (found := re.search(r"\b(barrier|wait_for_copies|wait_for_wgmma)[<(]", line))
}

HOPPER = {"EMULATOR_HOPPER": "1"}
EACH_PATH = (
    "cuda and (differ_in_width or each_option or unwritten or padded or slice or many and 128 or "
    "every_option and 128 or pool and block)"
)
ATTENTION_TESTS = ROOT / "tests" / "attention" / "test_attention.py"


def check_a_batch(kernel):
    """Runs tasks of each kind, several to a thread block, with K quantised and V not."""
    lengths = [(200, 1), (150, 60), (260, 2), (90, 40), (300, 1), (140, 30), (170, 12)]
    stored, read_back = Batch.random(lengths, dim=128).stored_as("q8_0", "f16")
    result = stored.paged(kernel=kernel, device=gpus.SINGLE, kv_type=("q8_0", "f16"))
    assert_close(result, read_back.expected(), kernel)


def test_the_kernels_have_barriers_and_waits_to_remove():
    assert set(SITES.values()) == {"barrier", "wait_for_copies", "wait_for_wgmma"}


@pytest.mark.parametrize("site", SITES, ids=lambda site: f"{SITES[site]} at {site}")
def test_removing_any_barrier_or_wait_is_caught(site):
    # This needs a new process, because a kernel that reads a stale address may crash, as it would on a GPU.
    kernel = gpus.PLAIN if site.startswith("plain") else gpus.TENSOR
    code = f"""
import os, test_emulator
test_emulator.check_a_batch("{kernel}")
print("passed unchanged", flush=True)
os.environ["EMULATOR_OMIT"] = "{site}"
test_emulator.check_a_batch("{kernel}")
"""
    done = python(code, env=gpus.IMPORTS_CUDA_TESTS | (HOPPER if "wgmma" in SITES[site] else {}), check=False)
    assert done.stdout == "passed unchanged\n"
    assert done.returncode == -signal.SIGSEGV or re.search(r"Not equal|in flight|different places", done.stderr)


@pytest.fixture
def sanitized():
    library = BUILD / "bin" / "libemulator-sanitized.so"
    needed = re.findall(r"=> (\S+/lib(?:asan|stdc\+\+)\S*)", run("ldd", library, check=False).stdout)
    if not any("asan" in path for path in needed):
        pytest.skip("needs GCC's AddressSanitizer")
    options = "detect_leaks=0:detect_stack_use_after_return=0"
    return {"EMULATOR_LIBRARY": str(library), "LD_PRELOAD": " ".join(needed), "ASAN_OPTIONS": options}


@pytest.mark.parametrize(
    ("chosen", "count"), [(EACH_PATH, 30), pytest.param("cuda", 300, marks=pytest.mark.slow)], ids=["each path", "all"]
)
def test_the_kernels_pass_the_attention_tests_under_the_address_sanitizer(sanitized, chosen, count):
    files = [ATTENTION_TESTS, *(ROOT / "tests" / "cuda" / f"test_cuda_{name}.py" for name in ("attention", "pool"))]
    done = run(sys.executable, "-m", "pytest", "-q", "--capture=sys", "-k", chosen, *files, env=sanitized)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > count


@pytest.mark.parametrize("is_sanitized", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_tensor_kernel_passes_the_attention_tests_with_wgmma(is_sanitized, request):
    sanitized = request.getfixturevalue("sanitized") if is_sanitized else {}
    tests = ["-k", gpus.TENSOR, ATTENTION_TESTS]
    done = run(sys.executable, "-m", "pytest", "-q", "--capture=sys", *tests, env=sanitized | HOPPER)
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


@pytest.mark.parametrize("kernel", gpus.KERNELS)
def test_the_sanitizer_sees_a_kernel_read_past_its_pool(kernel, sanitized):
    code = f"""
import gpus, numpy as np
pool = gpus.GpuArray.of(np.zeros((1, 16, 1, 64), np.float16))
twice = gpus.GpuArray(np.lib.stride_tricks.as_strided(pool._layout, (2, 16, 1, 64), (2048, 128, 128, 2)), pool.device)
gpus.attention(np.zeros((1, 1, 64), np.float32), twice, twice, [[0, 1]], [17], kernel="{kernel}")
"""
    done = python(code, env=sanitized, check=False)
    assert "heap-buffer-overflow" in done.stderr
