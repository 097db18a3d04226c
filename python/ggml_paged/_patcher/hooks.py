"""The lines that llama.cpp's own files gain. docs/forks.md says what each is for."""

from . import versions
from .patterns import CELLS, FIRST_INCLUDE, Pattern, before, block, code, function, struct
from .places import Hook
from .server_hooks import SERVER_HOOKS

FOLDER = "ggml-paged"  # Our sources go into this folder of the tree.
GGML_CUDA = "ggml/src/ggml-cuda/ggml-cuda.cu"
GGML_CPU = "ggml/src/ggml-cpu/ggml-cpu.c"
SERVER_FOLDER = "tools/server"

# A fork may lack these folders. Each maps to the features that such a fork does not get.
OPTIONAL_FOLDERS = {
    "ggml/src/ggml-cpu": "our CPU matmul and exact mode",
    "ggml/src/ggml-cuda": "the op on CUDA",
    SERVER_FOLDER: "llama-server's prefix cache, preemption, store and cache_salt",
}

_CONTEXT = function("llama_context::llama_context")


def _rollback_hook(kind: str, memory: str, sequential: str) -> Hook:
    return Hook(
        f"rollback snapshots, {kind}",
        f"src/llama-memory-{kind}.cpp",
        f"        ggml_paged::hooks::keep_rollback_snapshots({memory}, balloc, ubatches, n_ubatch, {sequential});",
        within=(function(f"llama_memory_{kind.replace('-', '_')}::init_batch"),),
        after=(block("if (balloc.get_n_used"),),
        only_if=r"\bn_rs_seq\b",
    )


def _adapter_hook(kind: str, builder: str, statement: str) -> Hook:
    return Hook(
        f"adapters, {kind}",
        "src/llama-graph.cpp",
        f"    {statement}",
        within=(function(f"llm_graph_context::{builder}"),),
        after=(before(code("for (... : *loras)")),),
    )


def _pooled_keys_hook(name: str, line: str, within: str, *after: str) -> Hook:
    return Hook(name, "src/llama-memory-hybrid-idx.cpp", line, (function(within),), after, only_if="kpool_by_order")


def _streams_hook(name: str, line: str, within: str, *after: str) -> Hook:
    scope = (function(f"llama_kv_cache_msa{within}"),) if within else ()
    return Hook(name, "src/llama-kv-cache-msa.cpp", line, scope, after, only_if="llama_kv_cache_msa")


_SPARSE_HOOKS = (
    _pooled_keys_hook(
        "image order",
        "        if (cells.paged) ggml_paged::hooks::order_images(*cells.paged, s, sq.cells, sq.j_next);",
        "llama_memory_hybrid_idx::kpool_layout_update",
        code("size_t j = sq.j_next;"),
    ),
    _pooled_keys_hook(
        "image rank",
        "    if (const auto rank = ggml_paged::hooks::rank_of(cells, pos, cell); rank >= 0) return rank;",
        "int64_t kpool_rank",
    ),
    _streams_hook("streams, declarations", '#include "ggml-paged-streams.h"', "", FIRST_INCLUDE),
    _streams_hook(
        "streams, restore",
        "    if (ggml_paged::hooks::restore_stream(*this, io, seq_id, flags)) return;",
        "::state_read",
    ),
    _streams_hook(
        "streams, split",
        "        if (kv_base->get_cells(0).paged) ggml_paged::hooks::split_into_streams(balloc, ubatches, n_ubatch);",
        "::init_batch",
        before(code("if (balloc.get_n_used")),
    ),
    # Each of these two hooks takes the place of the loop over all cells that follows it.
    _streams_hook(
        "streams, cells",
        "        if (cells.paged) ggml_paged::hooks::map_positions(*cells.paged, seq_id, map); else",
        "_context::set_input_pos_slot",
        before(code("for (uint32_t j")),
    ),
    _streams_hook(
        "streams, mask",
        "        if (cells.paged) ggml_paged::hooks::unmask_positions(*cells.paged, seq_id, p1, data + i*n_pos); else",
        "_context::set_input_pos_mask",
        before(code("for (uint32_t j")),
    ),
    # The variable hides ggml's function for the rest of the sparse layer.
    Hook(
        "streams, views",
        "src/models/minimax-m3.cpp",
        "                ggml_paged::hooks::share_pool({ ik_kv, k, v }, ns); "
        "const auto ggml_view_3d = ggml_paged::hooks::view_of_streams;",
        within=(function("llama_model_minimax_m3::graph::graph"),),
        after=(code("v = mctx_cur->get_v(...);"),),
        only_if="llama_kv_cache_msa",
    ),
)

LIBRARY_HOOKS = (
    Hook("build", "CMakeLists.txt", f"add_subdirectory({FOLDER})", after=(code("add_subdirectory(src)"),)),
    Hook("declarations", "src/llama-cparams.h", '#include "ggml-paged-hooks.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "sequence limit",
        "src/llama-cparams.h",
        '#include "ggml-paged-sequences.h"',
        after=(Pattern(r"#\s*define\s+LLAMA_MAX_SEQ\b.*", "#define LLAMA_MAX_SEQ"),),
    ),
    Hook(
        "context state",
        "src/llama-cparams.h",
        "    std::shared_ptr<ggml_paged::PagedContext> paged;",
        within=(struct("llama_cparams"),),
    ),
    Hook(
        "context parameters",
        "src/llama-context.cpp",
        "    ggml_paged::hooks::adjust_params(*model, params);",
        within=(function("llama_init_from_model"),),
        after=(block("if (!model"),),
    ),
    Hook(
        "attach",
        "src/llama-context.cpp",
        "        cparams.paged = ggml_paged::hooks::attach(*this);",
        within=(_CONTEXT,),
        after=(code("create_memory(...);"),),
    ),
    Hook(
        "report",
        "src/llama-context.cpp",
        "        if (cparams.paged) ggml_paged::hooks::report(model, *cparams.paged);",
        within=(_CONTEXT,),
        after=(code("sched_reserve();"),),
    ),
    Hook(
        "before seq_add",
        "src/llama-context.cpp",
        "    if (!ggml_paged::hooks::before_seq_add(mem, seq_id, p0, p1, delta)) return;",
        within=(function("llama_memory_seq_add"),),
    ),
    Hook(
        "before seq_div",
        "src/llama-context.cpp",
        "    if (!ggml_paged::hooks::before_seq_div(mem, seq_id, p0, p1, d)) return;",
        within=(function("llama_memory_seq_div"),),
    ),
    Hook(
        "mask check",
        "src/llama-context.cpp",
        "        if (!ggml_paged::hooks::check_masks(*this, *res, gparams)) "
        "{ ret = GGML_STATUS_FAILED; return nullptr; }",
        within=(function("llama_context::process_ubatch"),),
        after=(code("res->set_inputs(...);"),),
    ),
    Hook(
        "cell state",
        "src/llama-kv-cells.h",
        f"    {versions.CELL_STATE}",
        within=(CELLS,),
        after=(code("public:"),),
    ),
    Hook(
        "cells clear",
        "src/llama-kv-cells.h",
        "        if (paged) ggml_paged::hooks::cells_clear(*paged);",
        within=(CELLS, function("reset")),
    ),
    Hook(
        "cell memory",
        "src/llama-kv-cells.h",
        "        ggml_paged::hooks::release_zeros_in(seq, shift);",
        within=(CELLS, function("reset")),
        after=(code("used.clear();"),),
    ),
    Hook(
        "cell gains",
        "src/llama-kv-cells.h",
        "        if (paged) ggml_paged::hooks::cell_gains(*paged, s, pos[i], i);",
        within=(CELLS, function("seq_pos_inc", "i")),
        instead=versions.CELL_GAINS,
    ),
    Hook(
        "cell loses",
        "src/llama-kv-cells.h",
        "        if (paged) ggml_paged::hooks::cell_loses(*paged, s, i);",
        within=(CELLS, function("seq_pos_dec", "i")),
        instead=versions.CELL_LOSES,
    ),
    Hook(
        "cache access",
        "src/llama-kv-cache.h",
        "    friend struct ggml_paged_cache_access;",
        within=(struct("llama_kv_cache"),),
    ),
    Hook(
        "KV memory",
        "src/llama-kv-cache.cpp",
        "        buft = ggml_paged::hooks::kv_buffer_type(buft);",
        within=(function("llama_kv_cache::llama_kv_cache"),),
        after=(block("if (offload"),),
    ),
    Hook(
        "state memory",
        "src/llama-memory.cpp",
        "    buft = ggml_paged::hooks::lazy_if_on_cpu(buft);",
        within=(function("llama_memory_bufs::emplace"),),
        instead=versions.STATE_MEMORY,
    ),
    Hook(
        "output memory",
        "src/llama-context.cpp",
        "        buft = ggml_paged::hooks::lazy_if_on_cpu(buft);",
        within=(function("llama_context::output_reserve"),),
        after=(before(code("buf_output.reset(")),),
    ),
    Hook(
        "placement",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged) return ggml_paged::hooks::slot_infos<slot_info>("
        "ggml_paged::hooks::place_batch(*v_cells[0].paged, ubatches));",
        within=(function("llama_kv_cache::prepare"),),
    ),
    Hook(
        "placement on restore",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged && !cont) return ggml_paged::hooks::slot_info<slot_info>("
        "ggml_paged::hooks::place_restored(*v_cells[0].paged, ubatch));",
        within=(function("llama_kv_cache::find_slot"),),
    ),
    Hook(
        "passed cells",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged && !other) ggml_paged::hooks::purge_cells(*v_cells[0].paged, sinfo.idxs[0]);",
        within=(function("llama_kv_cache::apply_ubatch"),),
    ),
    Hook(
        "unused mask",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged && !dst->buffer) return;",
        within=(function("llama_kv_cache::set_input_kq_mask"),),
        only_if="llama_kv_cache::set_input_kq_mask",
    ),
    Hook(
        "mask size",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged && !other)"
        " if (const uint32_t n = ggml_paged::hooks::mask_columns(*v_cells[0].paged, sinfo.idxs[0])) return n;",
        within=(function("llama_kv_cache::get_n_kv"),),
    ),
    Hook(
        "mask rows",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged && !other && ggml_paged::hooks::needs_no_cell_lists(*v_cells[0].paged)) return 0;",
        within=(function("llama_kv_cache::get_n_kv_rows"),),
        only_if="llama_kv_cache::get_n_kv_rows",
    ),
    Hook(
        "before save",
        "src/llama-kv-cache.cpp",
        "    if (v_cells[0].paged) ggml_paged::hooks::before_save(*v_cells[0].paged);",
        within=(function("llama_kv_cache::state_write"),),
    ),
    _rollback_hook("recurrent", "*this", "true"),
    _rollback_hook("hybrid", "*mem_recr", "mem_attn->get_n_stream() > 1"),
    _rollback_hook("hybrid-iswa", "*mem_recr", "mem_attn->get_base()->get_n_stream() > 1"),
    _rollback_hook("hybrid-idx", "*get_mem_recr()", "get_mem_attn()->get_n_stream() > 1"),
    *_SPARSE_HOOKS,
    # These hooks skip two loops over all pairs of sequences, which matter only if a token is in several sequences.
    Hook(
        "coupled sequences, checked",
        "src/llama-batch.cpp",
        "        if (has_cpl) /* else none is coupled */",
        within=(function("llama_batch_allocr::init"),),
        after=(before(code("for (uint32_t s0")),),
    ),
    Hook(
        "coupled sequences, cleared",
        "src/llama-batch.cpp",
        "    if (has_cpl) /* else they are clear */",
        within=(function("llama_batch_allocr::clear"),),
        after=(before(code("for (... : seq_cpl)")),),
    ),
    Hook(
        "attention",
        "src/llama-graph.cpp",
        "    if (auto * paged = ggml_paged::hooks::build_attention(*this, "
        "{ q, k, v, kq_b, kq_mask, sinks, v_mla, kq_scale, il })) return paged;",
        within=(function("llm_graph_context::build_attn_mha"),),
    ),
    _adapter_hook("matmul", "build_lora_mm", "res = ggml_paged::hooks::add_adapters(*this, w, cur, nullptr, res);"),
    _adapter_hook("experts", "build_lora_mm_id", "res = ggml_paged::hooks::add_adapters(*this, w, cur, ids, res);"),
    _adapter_hook("embedding", "build_inp_embd", "cur = ggml_paged::hooks::adapt_embeddings(*this, tok_embd, cur);"),
    Hook(
        "finished graph",
        "src/llama-model.cpp",
        "    ggml_paged::hooks::finish_graph(*llm);",
        within=(function("llama_model::build_graph"),),
        after=(before(code("return llm")),),
    ),
    Hook(
        "K-shift",
        "src/llama-kv-cache.cpp",
        "        if (ggml_paged::hooks::shift_keys(*lctx, *this)) return true;",
        within=(function("llama_kv_cache::update"),),
        after=(code("if (do_shift) {"),),
    ),
    Hook("CPU declarations", GGML_CPU, '#include "ggml-paged-cpu-hooks.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "CPU matmul",
        GGML_CPU,
        "    if (ggml_paged_cpu_takes(params, tensor)) return;",
        within=(function("ggml_compute_forward"),),
    ),
    Hook("option declarations", "common/common.h", '#include "cpp/server/options.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "options",
        "common/common.h",
        "    ggml_paged::ServerOptions paged;",
        within=(struct("common_params"),),
    ),
    Hook("flag declarations", "common/arg.cpp", '#include "ggml-paged-args.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "flags",
        "common/arg.cpp",
        "    for (const auto & option : ggml_paged::hooks::options()) add_opt(option);",
        within=(function("common_params_parser_init"),),
        after=(code('"--kv-unified"'), before(code("add_opt("))),
    ),
    Hook(
        "flag's consequences",
        "common/arg.cpp",
        "        ggml_paged::hooks::after_parsing(params, ex, argc, argv);",
        within=(function("common_params_parse"),),
        after=(block("if (!common_params_parse_ex"),),
    ),
    Hook(
        "llama-bench's flag",
        "tools/llama-bench/llama-bench.cpp",
        "        if (ggml_paged::hooks::takes_flag(arg)) continue;",
        within=(function("parse_cmd_params"),),
        after=(block("if (arg.compare("),),
        only_if=block("if (arg.compare("),
    ),
    Hook("CUDA declarations", GGML_CUDA, '#include "ggml-paged-cuda-hooks.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "CUDA launch",
        GGML_CUDA,
        "    if (ggml_paged::hooks::is_cuda_attention(dst)) "
        "return ggml_paged::hooks::launch_cuda_attention(dst, ctx.stream());",
        within=(function("ggml_cuda_compute_forward"),),
    ),
    Hook(
        "CUDA support",
        GGML_CUDA,
        "    if (ggml_paged::hooks::is_cuda_attention(op)) return true;",
        within=(function("ggml_backend_cuda_device_supports_op"),),
        # The hook must come after ggml's check that the op's inputs are on this device.
        after=(before(code("switch (op->op)")),),
    ),
)

HOOKS = LIBRARY_HOOKS + SERVER_HOOKS
