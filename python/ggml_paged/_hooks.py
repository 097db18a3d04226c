"""Copies a llama.cpp tree and places the hooks in the copy.

CMake runs this file as a script, before the package exists, so it imports the standard library alone.
"""

import re
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

MARK = "// ggml-paged"

# Top-level folders that the build never reads. They are most of the tree, and may hold a user's models.
UNUSED_FOLDERS = {"benches", "docs", "media", "models"}


class HookError(Exception):
    """The tree lacks a place that a hook needs."""


@dataclass(frozen=True)
class Hook:
    """One line of `code`, added after the line where the last pattern of `path` ends.

    Each pattern is sought from the end of the one before, so a path reads "in this function, after this statement".
    """

    name: str
    file: str
    path: tuple[str, ...]
    code: str


def _body_of(function: str) -> str:
    return rf"\b{function}\s*\([^;{{}}]*\{{"


_FIRST_INCLUDE = r'#include "[^"]+"'
_GGML_CUDA = "ggml/src/ggml-cuda/ggml-cuda.cu"

HOOKS = (
    Hook("declarations", "src/llama-cparams.h", (_FIRST_INCLUDE,), '#include "ggml-paged-hooks.h"'),
    Hook(
        "context state",
        "src/llama-cparams.h",
        (r"struct llama_cparams\s*\{",),
        "    std::shared_ptr<ggml_paged::PagedContext> paged;",
    ),
    Hook(
        "context parameters",
        "src/llama-context.cpp",
        (_body_of("llama_init_from_model"), r"if \(!model\)\s*\{[^}]*\}"),
        "    ggml_paged::hooks::adjust_params(*model, params);",
    ),
    Hook(
        "attach",
        "src/llama-context.cpp",
        (r"llama_context::llama_context\(", r"create_memory\([^;]*;"),
        "        cparams.paged = ggml_paged::hooks::attach(model, memory.get());",
    ),
    Hook(
        "report",
        "src/llama-context.cpp",
        (r"llama_context::llama_context\(", r"\bsched_reserve\(\);"),
        "        if (cparams.paged) ggml_paged::hooks::report(model, *cparams.paged);",
    ),
    Hook(
        "cell state",
        "src/llama-kv-cells.h",
        (r"class llama_kv_cells\s*\{\s*public:",),
        "    mutable std::shared_ptr<ggml_paged::CellTables> paged;",
    ),
    Hook(
        "cells clear",
        "src/llama-kv-cells.h",
        (r"class llama_kv_cells\s*\{", _body_of("void reset")),
        "        if (paged) ggml_paged::hooks::cells_clear(*paged);",
    ),
    Hook(
        "cell gains",
        "src/llama-kv-cells.h",
        (_body_of("void seq_pos_inc"),),
        "        if (paged) ggml_paged::hooks::cell_gains(*paged, s, pos[i], i);",
    ),
    Hook(
        "cell loses",
        "src/llama-kv-cells.h",
        (_body_of("void seq_pos_dec"),),
        "        if (paged) ggml_paged::hooks::cell_loses(*paged, s, i);",
    ),
    Hook(
        "cache access",
        "src/llama-kv-cache.h",
        (r"class llama_kv_cache\s*:[^{]*\{",),
        "    friend struct ggml_paged_cache_access;",
    ),
    Hook(
        "placement",
        "src/llama-kv-cache.cpp",
        (_body_of("llama_kv_cache::find_slot"),),
        "    if (v_cells[0].paged && !cont) return ggml_paged::hooks::find_slot<slot_info>(*v_cells[0].paged, ubatch);",
    ),
    Hook(
        "no dry run",
        "src/llama-kv-cache.cpp",
        (_body_of("llama_kv_cache::prepare"),),
        "    if (v_cells[0].paged && ubatches.size() == 1) "
        "return ggml_paged::hooks::prepare_alone(find_slot(ubatches[0], false));",
    ),
    Hook(
        "KV memory",
        "src/llama-kv-cache.cpp",
        (r"llama_kv_cache::llama_kv_cache\(", r"if \(offload\)\s*\{[^}]*\}"),
        "        buft = ggml_paged::hooks::kv_buffer_type(buft);",
    ),
    Hook("sequence limit", "src/llama-cparams.h", (r"#define LLAMA_MAX_SEQ",), '#include "ggml-paged-sequences.h"'),
    # Two loops over every pair of sequences, which have nothing to do unless a token belongs to several.
    Hook(
        "coupled sequences, checked",
        "src/llama-batch.cpp",
        (r"llama_batch_allocr::init\(", r"\{(?=\s*for \(uint32_t s0 )"),
        "        if (has_cpl) /* else none is coupled */",
    ),
    Hook(
        "coupled sequences, cleared",
        "src/llama-batch.cpp",
        (_body_of("llama_batch_allocr::clear"), r"(?=\n *for \(auto & cur : seq_cpl\))"),
        "    if (has_cpl) /* else they are clear */",
    ),
    Hook(
        "attention",
        "src/llama-graph.cpp",
        (_body_of("llm_graph_context::build_attn_mha"),),
        "    if (auto * paged = ggml_paged::hooks::build_attention(*this, "
        "{ q, k, v, kq_b, kq_mask, sinks, v_mla, kq_scale, il })) return paged;",
    ),
    Hook("flag declarations", "common/arg.cpp", (_FIRST_INCLUDE,), '#include "ggml-paged-args.h"'),
    Hook(
        "flag",
        "common/arg.cpp",
        (r'"--kv-unified"', r"\n    \)[^\n]*\);"),
        "    add_opt(ggml_paged::hooks::kv_paged_option());",
    ),
    Hook(
        "flag's consequences",
        "common/arg.cpp",
        (_body_of("bool common_params_parse"), r"if \(!common_params_parse_ex\([^}]*\}"),
        "        ggml_paged::hooks::after_parsing(params);",
    ),
    Hook("CUDA declarations", _GGML_CUDA, (_FIRST_INCLUDE,), '#include "ggml-paged-cuda-hooks.h"'),
    Hook(
        "CUDA launch",
        _GGML_CUDA,
        (_body_of("bool ggml_cuda_compute_forward"),),
        "    if (ggml_paged::hooks::is_cuda_attention(dst)) "
        "return ggml_paged::hooks::launch_cuda_attention(dst, ctx.stream());",
    ),
    Hook(
        "CUDA support",
        _GGML_CUDA,
        # After the check that the sources are on this device.
        (_body_of("bool ggml_backend_cuda_device_supports_op"), r"(?=\n *switch \(op->op\))"),
        "    if (ggml_paged::hooks::is_cuda_attention(op)) return true;",
    ),
)


def _place(hook: Hook, text: str) -> str:
    line = f"{hook.code} {MARK}"
    if line in text:
        return text
    end = 0
    for pattern in hook.path:
        found = re.compile(pattern).search(text, end)
        if found is None:
            raise HookError(f"no place for the hook '{hook.name}' in {hook.file}: nothing matches {pattern}")
        end = found.end()
    head, newline, tail = text[end:].partition("\n")
    return f"{text[:end]}{head}{newline}{line}\n{tail}"


def hooked_files(tree: Path) -> dict[str, bytes]:
    """The new content of each file that takes a hook. Writes nothing."""
    texts: dict[str, str] = {}
    for hook in HOOKS:
        if hook.file == _GGML_CUDA and not (tree / hook.file).parent.exists():
            continue  # a fork may leave out a back end
        if hook.file not in texts:
            if not (tree / hook.file).is_file():
                raise HookError(f"{tree} has no {hook.file}: is it a llama.cpp source tree?")
            texts[hook.file] = (tree / hook.file).read_text(encoding="utf-8", errors="surrogateescape")
        texts[hook.file] = _place(hook, texts[hook.file])
    return {name: text.encode(errors="surrogateescape") for name, text in texts.items()}


def _source_files(folder: Path, unused: set[Path]) -> Iterator[Path]:
    for entry in folder.iterdir():
        if entry in unused or entry.name.startswith(".") or entry.suffix == ".gguf":
            continue
        if entry.is_file():
            yield entry
        elif entry.is_dir() and not entry.is_symlink() and not (entry / "CMakeCache.txt").exists():
            yield from _source_files(entry, unused)


def stage(tree: Path, copy: Path) -> None:
    """Makes `copy` the hooked twin of `tree`. Files that are already right keep their times, and so their objects."""
    hooked = hooked_files(tree)
    stale = {path for path in copy.rglob("*") if path.is_file()}
    # Both may lie inside `tree`, when this project or its build folder is part of a fork.
    ours = {copy.parent, Path(__file__).resolve().parents[2]} - {tree}
    for source in _source_files(tree, {tree / name for name in UNUSED_FOLDERS} | ours | {copy}):
        name = source.relative_to(tree).as_posix()
        content = hooked.get(name) or source.read_bytes()
        target = copy / name
        if target not in stale or target.read_bytes() != content:
            target.parent.mkdir(parents=True, exist_ok=True)
            target.write_bytes(content)
        stale.discard(target)
    for path in stale:
        path.unlink()


if __name__ == "__main__":
    try:
        stage(Path(sys.argv[1]).resolve(), Path(sys.argv[2]).resolve())
    except (HookError, OSError) as error:
        sys.exit(str(error))
