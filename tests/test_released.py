"""What the releases promised: their examples run, and what they stored opens. Add to released/, and change nothing.

install/ runs the examples, patcher/test_patch.py opens the patched trees, and cli/test_generate_resume.py the jobs.
"""

import hashlib
import re
import shutil

import pytest

from doc_examples import RELEASED, pages_in, programs
from ggml_paged import Engine, Snapshots, __version__
from ggml_paged._server import local_server
from serving import assert_stocks, complete
from storage import Storage
from support import ROOT, cli

PROMPT = list(range(40, 74))
TINY_MODEL_SHA256 = "1872abf63de14d3f4a290afeb23c89109d4a29e155cf03eac096e7c61bea7fd5"

pytestmark = pytest.mark.filterwarnings("error::ggml_paged.SwapWarning")


def versions_in(path):
    return [tuple(map(int, found)) for found in re.findall(r"^## (\d+)\.(\d+)\.(\d+)$", path.read_text(), re.MULTILINE)]


def test_the_version_is_the_changelogs_highest_and_each_earlier_one_has_its_examples_and_its_tree():
    newest, *earlier = versions = versions_in(ROOT / "CHANGELOG.md")
    assert (".".join(map(str, newest)), versions) == (__version__, sorted(set(versions), reverse=True))
    assert set(earlier) <= set(versions_in(RELEASED / "examples.md"))
    assert [version for version in earlier if not (RELEASED / "tree-{}.{}.{}".format(*version)).is_dir()] == []


def test_the_command_the_log_and_props_give_the_version(tiny_model):
    assert cli("--version").stdout == f"{__version__}\n"
    with local_server("-m", tiny_model(), "-c", 256, "--kv-paged") as server:
        assert server.ask("/props")["ggml_paged"] == __version__
        assert re.search(f"ggml-paged: 16 blocks .*; version {__version__}$", server.log(), re.MULTILINE)
    with local_server("-m", tiny_model(), "-c", 256) as server:
        assert "ggml_paged" not in server.ask("/props")


def test_each_released_program_is_either_still_an_example_or_kept_here():
    record = {RELEASED / "examples.md": (RELEASED / "examples.md").read_text()}
    released = dict(re.findall(r"^- ([0-9a-f]{12}) (\S+)$", *record.values(), re.MULTILINE))
    shown, kept = programs(pages_in(ROOT), ROOT / "examples"), programs(record, RELEASED)
    assert len(released) > 10
    lost = [name for digest, name in released.items() if digest not in shown | kept]
    assert lost == [], "these examples have changed: keep their released form, as released/examples.md says"
    assert [name for digest, name in kept.items() if digest in shown or digest not in released] == []


@pytest.fixture
def store(tmp_path):
    folder = shutil.copytree(RELEASED / "prefixes-1", tmp_path / "store")
    for path in (folder, *folder.iterdir()):
        path.chmod(0o700)
    return lambda name: folder / name


@pytest.fixture
def model(tiny_model):
    assert hashlib.sha256(tiny_model().read_bytes()).hexdigest() == TINY_MODEL_SHA256, "the stores are of another model"
    return tiny_model()


def test_a_caches_store_of_format_1_opens(store):
    storage = Storage.with_cache(4, swap={"store": store("cache")})
    assert storage.cache.attach(0, PROMPT, "a scope", {3: b"an image"}) == 32
    assert storage.read(0) == PROMPT[:32]


def test_an_engines_store_of_format_1_opens(store, model):
    with Engine(model, 256, store=store("llama"), swap_always=True) as engine:
        (completion,) = engine.generate([PROMPT[:18]], 8, ignore_eos=True, cache_salt="a salt")
    with Engine(model, 256, paged=False) as stock:
        assert (completion.cached_tokens, completion.tokens) == (
            16,
            stock.generate([PROMPT[:18]], 8, 0, True)[0].tokens,
        )


def test_the_server_opens_it_too(store, model):
    with local_server("-m", model, "-c", 256, "--kv-paged", "--kv-store", store("llama")) as server:
        answer = complete(server, PROMPT[:18], 8, cache_salt="a salt")
    assert answer["timings"]["cache_n"] == 16
    assert_stocks(model, [PROMPT[:18]], [answer], 8)


def test_kv_that_a_shift_may_have_scaled_is_computed_again(tmp_path, model):
    """The server that wrote these blocks ran under YaRN, and another request's shifts scaled their keys."""
    folder = shutil.copytree(RELEASED / "prefixes-2" / "yarn", tmp_path / "store")
    folder.chmod(0o700)
    flags = ["-m", model, "-c", 256, "--kv-paged", "--kv-store", folder, "--rope-scaling", "yarn", "--rope-scale", 4]
    for reused in (0, 16):
        with local_server(*flags) as server:
            assert complete(server, PROMPT[:18], 1)["timings"]["cache_n"] == reused


def test_a_caches_store_of_format_2_opens_with_its_snapshot(tmp_path):
    folder = shutil.copytree(RELEASED / "prefixes-2" / "cache", tmp_path / "store")
    folder.chmod(0o700)
    restored = []
    snapshots = Snapshots(5, lambda _: b"other", lambda _, content: restored.append(content))
    storage = Storage.with_cache(4, swap={"store": folder}, snapshots=snapshots)
    assert storage.cache.attach(0, PROMPT, "a scope", {3: b"an image"}) == 34
    assert (storage.read(0)[:32], restored) == (PROMPT[:32], [b"state"])


@pytest.mark.parametrize("architecture", ["gemma3", "qwen35"])
def test_an_engines_snapshots_of_format_2_open(tmp_path, tiny_model, architecture):
    folder = shutil.copytree(RELEASED / "prefixes-2" / "llama", tmp_path / "store")
    folder.chmod(0o700)
    with Engine(tiny_model(architecture), 256, store=folder) as engine:
        (completion,) = engine.generate([PROMPT[:19]], 8, ignore_eos=True)
    with Engine(tiny_model(architecture), 256, paged=False) as stock:
        assert (completion.cached_tokens, completion.tokens) == (
            18,
            stock.generate([PROMPT[:19]], 8, 0, True)[0].tokens,
        )
