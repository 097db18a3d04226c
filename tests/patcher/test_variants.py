"""What differs by tree. The pinned tree is altered here to have the shape of older ones, and of forks."""

import re

import pytest

from ggml_paged._patcher.changes import write
from ggml_paged._patcher.places import PatchError
from ggml_paged._patcher.tree import to_patch, to_revert
from support import BUILD, ROOT, llama, run

CELLS = "src/llama-kv-cells.h"

PROGRAM = """
#include "llama-kv-cells.h"
#include <cstdio>

class ggml_paged::CellTables {};
void ggml_paged::hooks::cell_gains(CellTables &, int32_t s, int32_t p, uint32_t i) { printf("+%d,%d,%u ", s, p, i); }
void ggml_paged::hooks::cell_loses(CellTables &, int32_t s, uint32_t i) { printf("-%d,%u ", s, i); }
void ggml_paged::hooks::cells_clear(CellTables &) { printf("clear "); }
void ggml_paged::hooks::release_zeros(void *, size_t) {}

int main() {
    llama_kv_cells cells;
    cells.resize(8);
    cells.paged = std::make_shared<ggml_paged::CellTables>();
    for (uint32_t cell : {5, 2, 7}) {
        cells.pos_set(cell, 10 - cell);
        cells.seq_add(cell, 0);
        cells.seq_add(cell, 1);
    }
    cells.seq_rm(7, 1);
    cells.seq_keep(2, 1);
    cells.pos_add(5, 20);
    cells.rm(7);
    for (int round : {0, 1}) {
        for (auto [position, cell] : cells.seq_pos_get(1)) {
            printf("%d:%d@%u ", round, position, cell);
        }
        cells.reset();
    }
}
"""


def substitute(path, pattern, replacement):
    text, count = re.subn(pattern, replacement, path.read_text())
    assert count
    path.write_text(text)


def trace_of_cells(tree):
    write(tree, to_patch(tree, ROOT))
    folders = [ROOT, ROOT / "cpp/llama/hooks", tree / "src", tree / "include", BUILD / "llama.cpp/ggml/include"]
    run("c++", "-std=c++17", *(f"-I{folder}" for folder in folders), "-xc++", "-", "-o", tree / "trace", stdin=PROGRAM)
    write(tree, to_revert(tree))
    return run(tree / "trace").stdout


def test_cells_that_keep_no_index_report_the_same_changes_and_get_an_index_of_ours(tree):
    expected = trace_of_cells(tree)
    assert expected.endswith("0:8@2 0:25@5 clear clear ")
    substitute(
        tree / CELLS, r"(?s)(void seq_pos_(?:inc|dec)\(llama_seq_id s, uint32_t) i\) \{.*?\n    \}", r"\1) {\n    }"
    )
    substitute(tree / CELLS, r"\bseq_pos_get\b", "another_name")
    assert trace_of_cells(tree) == expected


def test_a_server_that_never_yields_gets_the_queue_hook_that_fits_it(tree):
    server = "tools/server/server-context.cpp"
    substitute(tree / server, r"bool (process_single_task\(server_task && task), bool is_yielding", r"void \1")
    assert re.findall(rb"takes\(.*;", to_patch(tree, ROOT)[server]) == [b"takes(task, false)) return;"]


def test_a_recurrent_memory_that_allocates_its_own_buffers_gets_the_hook_for_their_type(tree):
    substitute(tree / "src/llama-memory.cpp", "llama_memory_bufs::emplace", "another_name")
    assert b"lazy_if_on_cpu" in to_patch(tree, ROOT)["src/llama-memory-recurrent.cpp"]


def test_a_tree_that_fits_no_variant_is_refused_by_the_hooks_own_name(tree):
    substitute(tree / CELLS, "seq_pos_inc", "renamed")
    with pytest.raises(PatchError, match=r"^no place for the hook 'cell gains' in [^;]*`seq_pos_inc`\. Rebase"):
        to_patch(tree, ROOT)


@pytest.mark.parametrize(
    ("name", "logged"),
    [("q8_0", "paged attention in 3 of 3"), ("turbo3", "stock attention in layers 0-2 (this KV type)")],
)
def test_a_forks_own_kv_type_keeps_stock_attention(tiny_model, tmp_path, name, logged):
    """A preloaded library gives q8_0 the name."""
    source = f"""#include <ggml.h>
const char * ggml_type_name(enum ggml_type type) {{
    return type == GGML_TYPE_Q8_0 ? "{name}" : ggml_get_type_traits(type)->type_name;
}}"""
    library = tmp_path / "renamed.so"
    run("cc", "-shared", "-fPIC", f"-I{BUILD}/llama.cpp/ggml/include", "-xc", "-", "-o", library, stdin=source)
    flags = ["-m", tiny_model(), "--kv-paged", "-ctv", name, "-c", 256, "-npp", 8, "-ntg", 2, "-npl", 1]
    assert logged in llama("llama-batched-bench", *flags, env={"LD_PRELOAD": str(library)}).stderr
