"""Calls every function that the headers declare, with NULL for each pointer and extremes for each number in turn."""

import pytest

from ggml_paged import Cache, Engine, Scheduler
from ggml_paged._bindings.native import Handle, Struct, ffi, lib, text_of

FUNCTIONS = {
    name.removeprefix("ggml_paged_"): getattr(lib, name) for name in dir(lib) if name.startswith("ggml_paged_")
}
WITH_A_STATUS = [name for name, f in FUNCTIONS.items() if ffi.typeof(f).result.cname == "enum ggml_paged_status"]
WORST = {"int32_t": [-(2**31), 2**31 - 1], "int64_t": [-(2**63), 2**63 - 1], "size_t": [0], "double": [float("nan")]}


def zero(kind):
    return ffi.NULL if kind.kind == "pointer" else 0


def last_error():
    return text_of(lib.ggml_paged_last_error())


def replace_last_error():
    """Overwrites the last error, so that an earlier call's message cannot pass for the message of the next call."""
    with pytest.raises(ValueError, match="blocks is -77"):
        Cache(-77)
    return last_error()


@pytest.mark.parametrize("name", sorted(FUNCTIONS.keys() - {"engine_set_quiet"}))
def test_a_call_with_nothing_but_zeros_is_survived(name):
    function = FUNCTIONS[name]
    kinds = ffi.typeof(function).args
    replace_last_error()
    result = function(*map(zero, kinds))
    if name in WITH_A_STATUS and name != "cuda_wait":
        assert result == lib.GGML_PAGED_INVALID_ARGUMENT
        assert "NULL" in last_error()
    elif name in ("attention", "plan_kernel"):
        assert result == ffi.NULL


@pytest.fixture
def handles(tiny_model):
    """Yields a handle of each kind. The cache and the scheduler are in use, so that a change to them would show."""
    cache, scheduler = Cache(8), Scheduler(Cache(8))
    cache.append(1, 20)
    scheduler.submit([1, 2, 3])
    shape = dict.fromkeys(("queries", "slots", "heads", "kv_heads", "k_dim", "v_dim"), 8)
    plan = Handle("plan", Struct("plan_params", **shape).pointer)
    with Engine(tiny_model(), 64, 2, threads=1) as engine:
        yield {"cache": cache, "scheduler": scheduler, "plan": plan, "engine": engine}


def kind_of_handle(kind):
    return kind.cname.removeprefix("struct ggml_paged_").removesuffix(" *")


ON_A_HANDLE = [
    name
    for name in sorted(WITH_A_STATUS)
    if kind_of_handle((kinds := ffi.typeof(FUNCTIONS[name]).args)[0]) in ("cache", "scheduler", "plan", "engine")
    and len(kinds) > 1
]


@pytest.mark.parametrize("name", ON_A_HANDLE)
def test_a_refused_argument_is_named_and_changes_nothing(name, handles):
    first, *kinds = ffi.typeof(FUNCTIONS[name]).args
    handle = handles[kind_of_handle(first)]
    if name == "scheduler_commit":  # With no step open, a commit fails before it looks at its arguments.
        handle.next_step()
    state = getattr(handle, "stats", lambda: None)
    scratch = ffi.new("int64_t[]", 1 << 12)
    valid = [ffi.cast(k, scratch) if k.kind == "pointer" else 8 if k.cname == "size_t" else 1 for k in kinds]
    pointers = [at for at, kind in enumerate(kinds) if kind.kind == "pointer"]
    messages = []
    for at, kind in enumerate(kinds):
        for value in [ffi.NULL] if kind.kind == "pointer" else WORST.get(kind.cname, []):
            arguments = [*valid[:at], value, *valid[at + 1 :]]
            if kind.kind != "pointer" and value > 0:  # The number may be the length of an array.
                arguments = [ffi.NULL if i in pointers else argument for i, argument in enumerate(arguments)]
            ffi.buffer(scratch)[:] = bytes(ffi.sizeof(scratch))
            before, earlier_error = state(), replace_last_error()
            status = FUNCTIONS[name](getattr(handle, "_driver", handle)._pointer, *arguments)
            assert status != lib.GGML_PAGED_INTERNAL, last_error()
            if status != lib.GGML_PAGED_OK:
                assert last_error() not in ("", earlier_error)
                messages.append(("NULL" if value == ffi.NULL else str(value), last_error()))
                assert state() == before
    if name.startswith("cuda_"):
        assert ["the plan is for the CPU" in message for _, message in messages] == [True]
    elif name not in ("cache_set_swap", "cache_set_snapshots", "engine_run", "engine_trim"):  # These accept any value.
        assert any(value in message for value, message in messages), messages
