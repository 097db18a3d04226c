// The hooks that run while llama.cpp builds a graph, other than attention's. add_adapters applies each sequence's
// adapters. finish_graph tells the pools what the graph reads, and hands matmuls to our kernels or to exact mode.
#include "cpp/fused/fused_ops.h"
#include "cpp/llama/adapters/adapter_input.h"
#include "cpp/llama/exact/exact_graphs.h"
#include "cpp/llama/graph/inputs.h"
#include "cpp/llama/graph/offload.h"
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/paged_context.h"
#include "cpp/llama/sparse/indexer_scores.h"
#include "cpp/matmul/dispatch.h"
#include "cpp/versions/library.h"

#include <ggml-paged-hooks.h>
#include <llama-context.h>
#include <llama-cparams.h>

#include <functional>

namespace ggml_paged {
namespace {

AdapterInput & adapter_input(const llm_graph_context & graph, SequenceAdapters & adapters) {
    return input_for<AdapterInput>(graph, [](const AdapterInput &) { return true; }, std::ref(adapters), graph.ubatch);
}

} // namespace

ggml_tensor * hooks::add_adapters(const llm_graph_context & graph, ggml_tensor * weights, ggml_tensor * x,
                                  ggml_tensor * experts, ggml_tensor * result) {
    PagedContext * paged = graph.cparams.paged.get();
    return paged != nullptr ? adapter_input(graph, paged->adapters()).add_to(graph, *weights, x, experts, result)
                            : result;
}

ggml_tensor * hooks::adapt_embeddings(const llm_graph_context & graph, ggml_tensor * table, ggml_tensor * rows) {
    PagedContext * paged = graph.cparams.paged.get();
    return paged != nullptr ? adapter_input(graph, paged->adapters()).add_to_embeddings(graph, *table, rows) : rows;
}

void hooks::finish_graph(const llm_graph_context & graph) {
    PagedContext * paged = graph.cparams.paged.get();
    if (paged == nullptr) {
        return;
    }
    if (by_version::probes_attention(graph.cparams, by_version::best) && paged->offloads_a_cpu_layer()) {
        require_cell_lists_on_gpu(graph);
    }
    const bool needs_no_mask =
        !paged->may_use_stock_attention() && ggml_graph_get_tensor(graph.gf, plain_mask_name) == nullptr;
    for (const auto & pool : paged->pools()) {
        pool->set_needs_no_mask(needs_no_mask);
        pool->stays_compact = paged->reads_all_cells() || pool->has_indexer();
    }
    if (paged->has_indexer()) {
        skip_masked_keys(*graph.gf);
    }
    if (paged->is_exact()) {
        paged->exact_graphs().make_batch_invariant(graph);
    } else {
        for (int i = 0; i < ggml_graph_n_nodes(graph.gf); ++i) {
            paged->matmul().take_if_faster(*ggml_graph_node(graph.gf, i));
        }
    }
    // An eval callback may read any node, and another back end may be given part of a fused run. Exact mode has pinned
    // every node to the CPU, and needs the same ops with a callback as without.
    const bool is_unobserved = graph.cparams.cb_eval == nullptr && ggml_backend_sched_get_n_backends(graph.sched) == 1;
    if (is_unobserved || paged->is_exact()) {
        paged->fused_ops().rewrite(*graph.gf);
    }
    if (is_unobserved) {
        paged->matmul().fuse(*graph.gf, paged->is_exact());
    }
}

// A mask that no layer reads keeps one shape, so that its growth rebuilds no graph.
uint32_t hooks::mask_columns(const CellTables & tables, const Cells & placed) {
    if (tables.needs_no_mask()) {
        return tables.cells().size();
    }
    return tables.stays_compact && !tables.has_indexer() ? tables.cells_to_attend(placed) : 0;
}

bool hooks::needs_no_cell_lists(const CellTables & tables) {
    return tables.needs_no_mask() || tables.mask_is_checked() || !tables.context().get_cparams().kv_unified;
}

} // namespace ggml_paged
