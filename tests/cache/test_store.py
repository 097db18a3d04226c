"""Tests the prefix store, on made-up tokens."""

import fcntl
import hashlib
import os
import shutil
import signal
import stat
import struct
from pathlib import Path

import pytest

import ggml_paged
from runtime import Runtime, run_alone
from storage import Storage
from support import python, run

PROMPT = list(range(70))


def serve(store, prompt=PROMPT, inputs=None, scope="", **swap):
    """Runs one request over the store, saves its blocks, and returns how many prompt tokens had to be computed."""
    runtime = Runtime(8, swap={"store": store} | swap)
    request = runtime.submit(prompt, 3, inputs=inputs, scope=scope)
    assert runtime.finish() == {request: run_alone(prompt, 3)}
    runtime.cache.save()
    return runtime.scheduler.stats().prefill_tokens


def serve_in_a_new_process(store, before="", **options):
    """Runs the code in `before`, and then `serve`, in a new process."""
    imports = f"import resource, signal, sys; sys.path.append({str(Path(__file__).parent)!r}); import test_store"
    return python(f"{imports}\n{before}\nprint(test_store.serve({str(store)!r}))", **options)


KILL_AT_A_RENAME = """
#include <fcntl.h>
#include <signal.h>
#include <stdio.h>
int rename(const char * from, const char * to) {
    static int calls;
    return ++calls == FATAL_CALL ? raise(SIGKILL) : renameat(AT_FDCWD, from, AT_FDCWD, to);
}
"""


def kill_in_mid_write(store, file_number):
    """Runs `serve` in a process that dies just before it gives that file its name."""
    library = store.with_suffix(".so")
    run("cc", "-shared", "-fPIC", f"-DFATAL_CALL={file_number}", "-xc", "-", "-o", library, stdin=KILL_AT_A_RENAME)
    env = {"LD_PRELOAD": f"{os.environ.get('LD_PRELOAD', '')} {library}", "PYTHONDONTWRITEBYTECODE": "1"}
    assert serve_in_a_new_process(store, env=env, check=False).returncode == -signal.SIGKILL


def test_a_new_process_computes_only_the_suffix(tmp_path):
    assert serve_in_a_new_process(tmp_path / "new" / "store").stdout == "70\n"
    assert serve(tmp_path / "new" / "store") == 6


def test_the_store_is_private_and_refuses_a_folder_that_is_not(tmp_path):
    serve(tmp_path / "store")
    assert {stat.S_IMODE(path.stat().st_mode) for path in [tmp_path / "store", *tmp_path.rglob("*.kv")]} == {
        0o700,
        0o600,
    }
    (tmp_path / "store").chmod(0o777)
    (tmp_path / "file").touch()
    for name in ("store", "file"):
        with pytest.raises(ValueError, match="a folder of your own that others cannot write to"):
            serve(tmp_path / name)


def test_the_store_keeps_to_its_cap_by_evicting_tails_and_leaves_other_files_alone(tmp_path):
    (tmp_path / "notes.kv").write_bytes(bytes(5000))
    serve(tmp_path, store_bytes=750)
    assert sum(path.stat().st_size for path in tmp_path.glob("*-*.kv")) <= 750
    assert serve(tmp_path, store_bytes=750) == 70 - 32
    assert (tmp_path / "notes.kv").stat().st_size == 5000


def test_a_save_that_is_cut_short_has_written_the_head_of_the_prefix(tmp_path):
    kill_in_mid_write(tmp_path / "store", 3)
    with pytest.warns(ggml_paged.SwapWarning, match="never finished"):
        assert serve(tmp_path / "store") == 70 - 32


def key_in(path):
    data = path.read_bytes()
    _, _, model_bytes, key_bytes, _ = struct.unpack_from("8sIIQQ", data)
    return data[32 + model_bytes :][:key_bytes]


def files_in_order(store):
    """Follows the chain of digests from the first block."""
    by_parent, digest = {key_in(path)[:32]: path for path in store.iterdir()}, bytes(32)
    while digest in by_parent:
        yield by_parent[digest]
        digest = hashlib.sha256(key_in(by_parent[digest])).digest()


@pytest.mark.parametrize("scope_bytes", [0, 11, 12, 19, 20, 500])
def test_a_file_names_its_parent_by_sha256_and_holds_its_own_tokens_alone(tmp_path, scope_bytes):
    """The scopes put the end of the first key on either side of where SHA-256 needs another block of padding."""
    serve(tmp_path, scope="s" * scope_bytes)
    assert [len(key_in(path)) for path in files_in_order(tmp_path)] == [108 + scope_bytes, 108, 108, 108]


def test_a_block_is_not_used_after_another_prefix_of_the_same_hash(tmp_path):
    def cache():
        last_tokens_only = lambda _, key: hash(key[-12:])  # noqa: E731
        return Storage.with_cache(4, swap={"store": tmp_path}, hash_function=last_tokens_only)

    writer, other = cache(), [99, *PROMPT[1:32]]
    writer.append(0, PROMPT[:32])
    writer.cache.publish(0, PROMPT[:32])
    writer.cache.save()
    reader = cache()
    reader.append(0, other[:16])
    reader.cache.publish(0, other[:16])
    assert (reader.cache.match([*other, 0]), reader.cache.attach(1, other)) == (32, 16)


def test_a_smaller_cap_evicts_the_tail_of_what_was_saved(tmp_path):
    serve(tmp_path)
    assert serve(tmp_path, store_bytes=750) == 70 - 32


@pytest.mark.parametrize("end", ["finish", "abort", "close"])
@pytest.mark.parametrize("host_bytes", [0, 2500, 1 << 20])
def test_private_requests_leave_nothing_in_any_tier(tmp_path, host_bytes, end):
    runtime = Runtime(8, swap={"store": tmp_path, "host_bytes": host_bytes, "always": True})
    requests = [runtime.submit(PROMPT[i : i + 40], 60, share=False) for i in range(2)]
    for _ in range(50):
        runtime.step()
    assert (runtime.scheduler.stats().waiting, runtime.cache.stats().host_bytes > 0) == (1, host_bytes > 0)
    runtime.cache.save()
    if end == "finish":
        assert runtime.finish() == {request: run_alone(PROMPT[i : i + 40], 60) for i, request in enumerate(requests)}
    elif end == "abort":
        for request in requests:
            runtime.scheduler.abort(request)
    else:
        runtime.scheduler.close()
    stats = runtime.cache.stats()
    assert (stats.free_blocks, stats.host_bytes, list(tmp_path.iterdir())) == (8, 0, [])


@pytest.mark.parametrize(("block_size", "stored"), [(1, False), (16, False), (16, True)])
def test_the_host_budget_covers_all_that_its_blocks_keep_alive(tmp_path, block_size, stored):
    """If the store has a prompt's first 50 blocks, host memory takes only the last, which keeps the others' nodes."""
    code = f"""
import ctypes
from runtime import Runtime

class Heap(ctypes.Structure):
    _fields_ = [("fields", ctypes.c_size_t * 10)]

heap = ctypes.CDLL(None).mallinfo2
heap.restype = Heap
length, swap = 51 * {block_size} + 1, {{"store": {str(tmp_path)!r}}} if {stored} else {{}}

def serve(runtime, length):
    for first in range(100):
        runtime.submit(list(range(first, first + length)), 1)
        runtime.finish()
        runtime.results.clear()

if swap:
    writer = Runtime(52, {block_size}, swap=swap)
    serve(writer, length - {block_size})
    writer.cache.save()
runtime = Runtime(52, {block_size}, swap=swap | {{"host_bytes": 1 << 19}})
before = heap().fields[7]
serve(runtime, length)
print(heap().fields[7] - before, runtime.cache.stats().host_bytes)
"""
    allocated, counted = map(int, python(code).stdout.split())
    assert 0.9 * 2**19 < counted <= 2**19
    assert allocated < 1.1 * 2**19


def test_host_memory_evicts_a_prefix_from_its_tail_even_after_a_hit():
    runtime = Runtime(5, swap={"host_bytes": 7000})  # That is room for 10 blocks.
    first, *others = (list(range(start, start + 65)) for start in range(3))
    for prompt in (first, others[0], first, others[1], list(range(9, 74))):
        runtime.submit(prompt, 1)
        runtime.finish()
    runtime.submit(first, 1)
    assert runtime.step()[0][1] < 65


def test_host_memory_grows_with_a_prefixs_length_and_not_its_square():
    def host_bytes(blocks):
        runtime = Runtime(blocks, swap={"host_bytes": 1 << 30, "always": True})
        for first in (0, 1):
            runtime.submit(list(range(first, first + 16 * blocks)), 1)
            runtime.finish()
        return runtime.cache.stats().host_bytes

    assert host_bytes(100) == 10 * host_bytes(10) > 0


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda data: b"", "cut short"),
        (lambda data: data[:-20], "cut short"),
        (lambda data: data + b"more", "cut short"),
        (lambda data: data[:-20] + bytes([data[-20] ^ 1]) + data[-19:], "damaged"),
        (lambda data: bytes(len(data)), "damaged"),
        (lambda data: data[:8] + b"\3" + data[9:], "of another version"),
    ],
)
def test_a_bad_file_ends_in_a_warning_and_a_recompute_and_is_replaced(tmp_path, damage, cause):
    serve(tmp_path)
    second = list(files_in_order(tmp_path))[1]
    second.write_bytes(damage(second.read_bytes()))
    with pytest.warns(ggml_paged.SwapWarning, match=f"{second.name}.*{cause}.*computed again"):
        assert serve(tmp_path) == 70 - 16
    assert serve(tmp_path) == 6


def test_a_file_under_another_prefixs_name_is_not_used(tmp_path):
    serve(tmp_path / "a", PROMPT[:20])
    serve(tmp_path / "b", PROMPT[1:21])
    shutil.copy(*(tmp_path / "b").iterdir(), *(tmp_path / "a").iterdir())
    assert serve(tmp_path / "a", PROMPT[:20]) == 20


def test_another_models_store_ends_in_a_warning_and_a_recompute(tmp_path):
    serve(tmp_path / "a", PROMPT[:20])
    serve(tmp_path / "b", PROMPT[:20], model_id="n")
    shutil.copy(*(tmp_path / "b").iterdir(), *(tmp_path / "a").iterdir())
    for folder in "ab":
        with pytest.warns(ggml_paged.SwapWarning, match="is from another model"):
            assert serve(tmp_path / folder, PROMPT[:20]) == 20


# A limit on a file's size stops a write half way, as a full disk does.
LIMIT = "resource.setrlimit(resource.RLIMIT_FSIZE, (100, 100))"


def test_a_full_disk_ends_in_a_warning_and_leaves_no_file(tmp_path):
    done = serve_in_a_new_process(tmp_path, f"{LIMIT}; signal.signal(signal.SIGXFSZ, signal.SIG_DFL)")
    assert "cannot write to the prefix store" in done.stderr
    assert (done.stdout, list(tmp_path.iterdir())) == ("70\n", [])


def test_a_kill_in_mid_write_ends_in_a_warning_and_a_recompute(tmp_path):
    store = tmp_path / "store"
    kill_in_mid_write(store, 1)
    (unfinished,) = store.iterdir()
    with pytest.warns(ggml_paged.SwapWarning, match="a write that was never finished"):
        assert serve(store) == 70
    assert not unfinished.exists()
    assert serve(store) == 6


def test_a_write_that_another_process_is_making_is_left_alone(tmp_path):
    with (tmp_path / f"{'0' * 16}-{'0' * 16}.kv.abcdef").open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        print("begun", file=file, flush=True)
        serve(tmp_path)
        assert os.fstat(file.fileno()).st_nlink == 1


def test_a_file_that_its_writer_has_yet_to_lock_is_left_alone_until_it_is_old(tmp_path):
    empty = tmp_path / f"{'0' * 16}-{'0' * 16}.kv.abcdef"
    empty.touch()
    serve(tmp_path)
    assert empty.exists()
    os.utime(empty, (0, 0))
    with pytest.warns(ggml_paged.SwapWarning, match="a write that was never finished"):
        serve(tmp_path)
    assert not empty.exists()
