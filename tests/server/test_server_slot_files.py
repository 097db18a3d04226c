"""Whose a restored slot is, and what erasing a slot removes."""

import stat

import pytest

from ggml_paged._server import local_server
from serving import cached, complete, eventually, paged_server, prompts
from tiny_models import with_a_tokenizer, write_tiny_lora

TEXT, OTHER = prompts(200, 200)
FILE = {"filename": "chat"}


@pytest.fixture(params=["llama", "gemma3", "qwen35"])
def model(request, tiny_model):
    return tiny_model(request.param)


def saved(model, folder, *flags, **fields):
    with local_server("-m", model, "-c", 1024, "--slot-save-path", folder, *flags) as server:
        complete(server, TEXT, 1, id_slot=0, **fields)
        server.ask("/slots/0?action=save", FILE)


def reuse_after_a_restore(model, folder, askers, *flags, **fields):
    """Each asker's fields go with a request that takes the restored slot."""
    with paged_server(model, "-c", 1024, "-np", 1, "--slot-save-path", folder, *flags) as server:
        server.ask("/slots/0?action=restore", FILE | fields)
        return [cached(server, [*TEXT, 1], **asker) for asker in askers]


def test_a_restored_slot_serves_its_salt_alone_even_if_others_come_first(model, tmp_path):
    saved(model, tmp_path, "--kv-paged", cache_salt="a")
    askers = [{"cache_salt": "b"}, {}, {"cache_salt": "a"}]
    assert reuse_after_a_restore(model, tmp_path, askers, cache_salt="b") == [0, 0, 200 - 8 * ("llama" in model.name)]
    assert stat.S_IMODE((tmp_path / "chat").stat().st_mode) == 0o600


def test_with_a_cache_of_its_own_kind_too(architectures, tmp_path):
    model = with_a_tokenizer(architectures / "deepseek4-moe.gguf", tmp_path / "model.gguf")
    text = {"logit_bias": []}
    saved(model, tmp_path, "--kv-paged", "-np", 1, cache_salt="a", **text)
    with local_server("-m", model, "--kv-paged", "-c", 1024, "-np", 1, "--slot-save-path", tmp_path) as server:
        for salt, reused in (("b", 0), ("a", 200)):
            server.ask("/slots/0?action=restore", FILE)
            assert cached(server, [*TEXT, 1], cache_salt=salt, **text) == reused
        assert "through whole sequences" in server.log()


@pytest.mark.parametrize(("salt", "reused"), [(None, 0), ("a", 200)])
def test_a_private_requests_file_goes_to_its_salt_or_to_nobody(tiny_model, tmp_path, salt, reused):
    saved(tiny_model(), tmp_path, "--kv-paged", cache_salt=salt, cache_prompt=False)
    assert reuse_after_a_restore(tiny_model(), tmp_path, [{"cache_salt": salt}]) == [reused]


def test_a_file_that_names_no_salt_goes_to_the_salt_of_the_restore(tiny_model, tmp_path):
    saved(tiny_model(), tmp_path, "-kvu", "-fa", "on")
    assert reuse_after_a_restore(tiny_model(), tmp_path, [{"cache_salt": "a"}, {}]) == [0, 192]
    assert reuse_after_a_restore(tiny_model(), tmp_path, [{}, {"cache_salt": "a"}], cache_salt="a") == [0, 192]


def test_stock_restores_a_file_that_names_its_salt(model, tmp_path):
    saved(model, tmp_path, "--kv-paged", cache_salt="SCKP")
    with local_server("-m", model, "-kvu", "-fa", "on", "-c", 1024, "-np", 1, "--slot-save-path", tmp_path) as stock:
        stock.ask("/slots/0?action=restore", FILE)
        assert cached(stock, [*TEXT, 1]) == 200


def test_a_file_serves_only_the_adapters_that_computed_it(tiny_model, tmp_path):
    flags = ["--lora", write_tiny_lora(tmp_path / "lora.gguf", 1)]
    without, default = {"lora": [{"id": 0, "scale": 0}]}, {}
    saved(tiny_model(), tmp_path, "--kv-paged", *flags, **without)
    assert reuse_after_a_restore(tiny_model(), tmp_path, [default, without], *flags) == [0, 192]


@pytest.mark.parametrize("meanwhile", ["nothing", "a shift", "a restore", "a sleep"])
def test_an_erased_prompt_leaves_the_store_and_other_prompts_stay(model, tmp_path, meanwhile):
    if meanwhile == "a shift" and "qwen35" in model.name:
        pytest.skip("llama.cpp cannot shift this model")
    store = tmp_path / "store"
    flags = ["-c", 1024, "-np", 2, "--slot-save-path", tmp_path, "--kv-store", store]
    flags += ["--context-shift", "--kv-unified-per-slot", 256]
    with paged_server(model, *flags) as server:
        complete(server, OTHER, 1, cache_salt="a")
    others = set(store.iterdir())
    with paged_server(model, *flags) as server:
        complete(server, TEXT, 1, cache_salt="a")
    with paged_server(model, *flags, "--sleep-idle-seconds", 1 if meanwhile == "a sleep" else -1) as server:
        answer = complete(server, TEXT, 80 if meanwhile == "a shift" else 1, cache_salt="a", id_slot=0)
        assert answer["timings"]["cache_n"] >= 192
        for action in ("save", "restore") if meanwhile == "a restore" else ():
            server.ask(f"/slots/0?action={action}", FILE)
        eventually(lambda: meanwhile != "a sleep" or server.ask("/props")["is_sleeping"])
        server.ask("/slots/0?action=erase", {})
        assert set(store.iterdir()) == others
        assert cached(server, TEXT, cache_salt="a") == 0 < cached(server, OTHER, cache_salt="a")
