"""A call that is past a limit in docs/limits.md is refused before it can use up memory or time."""

import pytest

from support import python

# This preamble caps the process's further memory and time. The cap is on CPU time, so a busy machine cannot trip it.
CAPPED = """
import resource, sys
import numpy as np
from ggml_paged import *
from ggml_paged.cli import main
engine = Engine(MODEL, 256, 2, threads=1)
with open("/proc/self/statm") as file:
    size = int(file.read().split()[0]) * resource.getpagesize()
resource.setrlimit(resource.RLIMIT_AS, (size + (1 << 30),) * 2)
resource.setrlimit(resource.RLIMIT_CPU, (int(sum(resource.getrusage(resource.RUSAGE_SELF)[:2])) + 20,) * 2)
"""

CALLS = {
    "Cache(2**31 - 1)": "blocks is 2147483647 but must be from 1 to 16777216",
    "Cache(2**20, 2**20)": "blocks is 1048576 but must be from 1 to 256",
    "Cache(4).append(0, 2**31 - 1)": "for 2147483647 tokens but 4 of 4 are free",
    "Cache(4, swap=Swap(8, bytes, print, store=FOLDER, model_id='m', store_bytes=2**62))": (
        f"store_bytes is {2**62} but the limit is {16 << 40}"
    ),
    "Cache(4).match([1], scope=bytes(10**8))": "scope is 100000000 but must be from 0 to 65536",
    "Scheduler(Cache(4), max_sequences=2**31 - 1)": "max_sequences is 2147483647 but must be from 1 to 65536",
    "Scheduler(Cache(4)).submit(np.zeros(10**7, np.int32))": "the pool holds 64",
    "Scheduler(Cache(4)).submit([1], 2**31 - 1)": "needs 2147483647 tokens of KV but the pool holds 64",
    "Engine(MODEL, 2**31 - 1)": "kv_tokens is 2147483647 but must be from 1 to 16777216",
    "Engine(MODEL, max_sequences=10**6)": "max_sequences is 1000000 but must be from 1 to 1024",
    "Engine(MODEL, 256, threads=10**6)": "threads is 1000000 but must be from 0 to 512",
    "engine.generate('a ' * 10**8)": "200,000,000 characters cannot fit",
    "engine.generate([np.zeros(10**7, np.int32)])": "the pool holds 256",
    "engine.generate('a', 2**31 - 1)": "the pool holds 256",
    "engine.generate('a', n=10**9)": "n is 1000000000 but must be from 1 to 4096",
    "engine.generate('a', stop=['b'] * 1000)": "stop strings is 1000 but must be from 0 to 64",
    "engine.generate('a', grammar='a' * 10**8)": "grammar's length is 100000000 but must be from 1 to 1048576",
    "engine.beam_search('a', 10**9)": "width at most 1024",
    "engine.tokenize('a' * 10**8)": f"100000000 bytes is past the limit of {64 << 20}",
}


@pytest.fixture
def capped(tiny_model, tmp_path):
    return lambda code: python(f"MODEL, FOLDER = {str(tiny_model())!r}, {str(tmp_path)!r}\n{CAPPED}\n{code}")


def test_a_call_past_a_limit_is_refused_and_the_engine_goes_on(capped):
    done = capped(f"""
for call in {list(CALLS)!r}:
    try:
        eval(call)
        print("accepted")
    except Error as error:
        print(error)
assert len(engine.generate("a", 3, ignore_eos=True)[0].tokens) == 3
""")
    messages = dict(zip(CALLS, done.stdout.splitlines(), strict=True))
    assert {call: message for call, message in messages.items() if CALLS[call] not in message} == {}


def test_a_cache_refuses_one_sequence_too_many(capped):
    done = capped("""
from ggml_paged._bindings.native import lib, text_of
cache = Cache(4)
cache.append(0, 1)
print(next(child for child in range(1, 2**21) if lib.ggml_paged_cache_fork(cache._pointer, 0, child)))
print(text_of(lib.ggml_paged_last_error()))
""")
    count, message = done.stdout.splitlines()
    assert (int(count), "1048576" in message) == (2**20, True)


def test_a_prompt_file_past_a_limit_is_refused(capped, tmp_path):
    (tmp_path / "many").write_bytes(b"a\n" * 5_000_000)
    with (tmp_path / "large").open("w") as file:
        file.truncate(1 << 40)
    done = capped("""
for name in ("many", "large"):
    assert main(["generate", "-m", MODEL, "--prompts", f"{FOLDER}/{name}"]) == 2
""")
    assert [line.partition("past the limit of ")[2] for line in done.stderr.splitlines()] == [
        "1,000,000 prompts: split it",
        "256 MiB: split it",
    ]
