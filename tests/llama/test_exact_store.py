"""Exact KV in a store is served only by the arithmetic that computed it."""

import re
import struct

import pytest

from ggml_paged import Engine
from serving import complete, paged_server
from support import TAKES_ALL_MATMULS
from tiny_models import write_full_lora

PROMPT = list(range(70))
HEADER = struct.Struct("8sIIQQ")

pytestmark = pytest.mark.filterwarnings("ignore:.*is from another model")


def answer_of(model, store, **options):
    """Returns the cached tokens of one exact request, and its last logits."""
    seen = []
    with Engine(model, 256, exact=True, store=store, swap_always=True) as engine:
        on_logits = lambda _index, _position, logits: seen.append(logits.tobytes())  # noqa: E731
        (done,) = engine.generate([PROMPT], 2, ignore_eos=True, on_logits=on_logits, share=True, **options)
        assert engine.stats().op_runs > 0
        return done.cached_tokens, seen[-1]


def hash_of(seed, data):
    """This is cpp/common/hash.h."""

    def mix(value):
        value = value * 0x9E3779B97F4A7C15 % 2**64
        return value ^ value >> 29

    lanes, result = [seed + i for i in range(4)], len(data)
    for words in struct.iter_unpack("4Q", data + bytes(-len(data) % 32)):
        lanes = [mix(lane ^ word) for lane, word in zip(lanes, words, strict=True)]
    for lane in lanes:
        result = mix(mix(result) ^ lane)
    return mix(result)


def as_released(store, change=bytes):
    """Rewrites the blocks as a release did that had no digest of its arithmetic, and returns their model's id.

    Exact KV depends on the processor, so the repository cannot hold such files.
    """
    for path in list(store.iterdir()):
        file = path.read_bytes()
        magic, version, model_bytes, key_bytes, content_bytes = HEADER.unpack_from(file)
        model, rest = file[HEADER.size :][:model_bytes], file[HEADER.size + model_bytes : -8]
        model, count = re.subn(rb", arithmetic \d+", b"", model)
        assert count == 1
        body = HEADER.pack(magic, version, len(model), key_bytes, content_bytes) + model + rest[:key_bytes]
        body += change(rest[key_bytes:])
        path.unlink()
        (store / f"{hash_of(content_bytes, model):016x}{path.name[16:]}").write_bytes(
            body + struct.pack("Q", hash_of(0, body))
        )
    return model


@pytest.mark.parametrize(("family", "weights"), [("dense", "Q8_0"), ("moe", "Q4_K_M")])
@pytest.mark.parametrize("salt", [None, "a salt"])
def test_a_released_store_of_this_arithmetic_still_hits(wide_model, tmp_path, family, weights, salt):
    _, bits = answer_of(wide_model(family, weights), tmp_path, cache_salt=salt)
    as_released(tmp_path)
    assert answer_of(wide_model(family, weights), tmp_path, cache_salt=salt) == (64, bits)


def test_a_released_store_that_differs_in_its_last_bits_is_computed_again(wide_model, tmp_path):
    _, bits = answer_of(wide_model("dense"), tmp_path)
    as_released(tmp_path, lambda kv: bytes([kv[0] ^ 1]) + kv[1:])
    assert [answer_of(wide_model("dense"), tmp_path) for _ in range(2)] == [(0, bits), (64, bits)]


@pytest.mark.skipif(not TAKES_ALL_MATMULS, reason="needs an x86 processor without AMX")
def test_a_released_store_of_ggmls_matmuls_hits_only_with_those(wide_model, tmp_path, monkeypatch):
    model = wide_model("dense", "Q8_0")
    monkeypatch.setenv("GGML_PAGED_MATMUL", "stock")
    _, bits = answer_of(model, tmp_path)
    key = rb"\d+, f16, exact: [a-z0-9]+, q8_0 (as it is|by rows), CPU : [^,]+, blocks of 16"
    assert re.fullmatch(key, as_released(tmp_path))
    assert answer_of(model, tmp_path) == (64, bits)
    monkeypatch.delenv("GGML_PAGED_MATMUL")
    assert answer_of(model, tmp_path)[0] == 0


def test_the_server_and_the_engine_find_the_same_arithmetic_whatever_adapters_are_loaded(wide_model, tmp_path):
    model = wide_model("moe")
    answer_of(model, tmp_path / "store")
    adapter = write_full_lora(tmp_path / "lora.gguf", model, 0)
    with paged_server(model, "--kv-exact", "-c", 512, "--kv-store", tmp_path / "store", "--lora", adapter) as server:
        assert complete(server, PROMPT, 1, lora=[{"id": 0, "scale": 0}])["timings"]["cache_n"] == 64


@pytest.mark.parametrize(("only", "is_released_scope"), [("blk.0.attn", True), ("blk.0.ffn", False)])
def test_kv_under_an_adapter_for_experts_has_a_scope_that_no_release_had(wide_model, tmp_path, only, is_released_scope):
    adapter = write_full_lora(tmp_path / "lora.gguf", wide_model("moe"), 0, only=only)
    answer_of(wide_model("moe"), tmp_path / "store", lora=adapter)
    released_scope = re.compile(rb"\d{8} " + re.escape(struct.pack("f", 1)))
    assert any(released_scope.search(file.read_bytes()) for file in (tmp_path / "store").iterdir()) == is_released_scope
