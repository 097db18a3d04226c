"""Placing the hooks in a copy of llama.cpp."""

import difflib

import pytest

from ggml_paged._hooks import HOOKS, MARK, HookError, stage
from support import BUILD

FILES = sorted({hook.file for hook in HOOKS})


@pytest.fixture
def stock(tmp_path):
    """The files that take hooks, as they were before the build placed them."""
    for name in FILES:
        lines = (BUILD / "llama.cpp" / name).read_bytes().splitlines(keepends=True)
        (tmp_path / "stock" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "stock" / name).write_bytes(b"".join(line for line in lines if MARK.encode() not in line))
    return tmp_path / "stock"


def contents(tree):
    return {path.relative_to(tree).as_posix(): path.read_bytes() for path in tree.rglob("*") if path.is_file()}


def test_each_hook_adds_one_line_to_the_copy_and_the_original_is_untouched(stock, tmp_path):
    before = contents(stock)
    stage(stock, tmp_path / "copy")
    assert contents(stock) == before
    changes = [
        line[0]
        for name, content in contents(tmp_path / "copy").items()
        for line in difflib.unified_diff(before[name].decode().split("\n"), content.decode().split("\n"), n=0)
        if not line.startswith(("+++", "---", "@@"))
    ]
    assert changes == ["+"] * len(HOOKS)


def test_a_tree_that_has_the_hooks_gets_no_more(stock, tmp_path):
    stage(stock, tmp_path / "once")
    stage(tmp_path / "once", tmp_path / "twice")
    assert contents(tmp_path / "twice") == contents(tmp_path / "once")


def test_staging_again_rewrites_only_what_changed(stock, tmp_path):
    copy = tmp_path / "copy"
    (stock / "old.cpp").write_text("old")
    stage(stock, copy)
    times = [(copy / name).stat().st_mtime_ns for name in FILES]
    (stock / "old.cpp").rename(stock / "new.cpp")
    stage(stock, copy)
    assert [(copy / name).stat().st_mtime_ns for name in FILES] == times
    assert sorted(contents(copy)) == sorted([*FILES, "new.cpp"])


def test_a_checkouts_models_and_build_folders_are_not_copied(stock):
    for name in ("models/big.bin", "weights.gguf", "out/CMakeCache.txt", ".git/HEAD"):
        (stock / name).parent.mkdir(exist_ok=True)
        (stock / name).touch()
    stage(stock, stock / "ours" / "copy")
    assert sorted(contents(stock / "ours" / "copy")) == FILES


def test_a_missing_place_names_the_hook_and_the_file_and_nothing_is_written(stock, tmp_path):
    graph = stock / "src/llama-graph.cpp"
    graph.write_bytes(graph.read_bytes().replace(b"::build_attn_mha", b"::renamed"))
    with pytest.raises(HookError, match=r"hook 'attention' in src/llama-graph\.cpp"):
        stage(stock, tmp_path / "copy")
    assert not (tmp_path / "copy").exists()
