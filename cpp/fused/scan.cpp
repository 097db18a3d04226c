// Mamba 2's scan on its state in place.
//
// llama.cpp moves the states of other sequences between the scan and the copy of its new states. So the scan's node
// only gathers, and the copy's node computes. That writes the scan's result too, which nothing reads before then.
#include "cpp/fused/recurrent_state.h"

namespace ggml_paged {
namespace {

// These are the sources of a fused node. They are those of ggml's own op, but for the first and the last.
enum ScanSource : uint8_t { scanned, scan_x, scan_step, scan_a, scan_b, scan_c, scan_table, scan_cache };

void compute_scan(ggml_tensor * node, int thread, int threads, void * op);

const RecurrentOp & scan_op() {
    static const RecurrentOp op = {compute_scan, {{scan_x, 2}, {scan_step, 1}, {scan_b, 2}, {scan_c, 2}}};
    return op;
}

void compute_scan(ggml_tensor * node, int thread, int threads, void * op) {
    const FusedKernels & kernels = FusedOp::start(op, thread);
    const auto cells = params_of<Cells>(*node);
    const ggml_tensor & x = *node->src[scan_x];
    const ggml_tensor & cache = *node->src[scan_cache];
    const int64_t size = node->src[scan_b]->ne[0];
    const int64_t heads = x.ne[1];
    const int64_t columns = columns_of_a_tile(x, threads);
    const int64_t tiles = x.ne[0] / columns;
    float * results = floats_at(*node->src[scanned], 0);
    const int64_t drafts = FusedOp::record_drafts(op, thread, scan_op(), *node, [](DraftJournal::Entry & entry) {
        point_at_own_cell(entry, scan_table);
        entry.sources[scanned].data = entry.node.data;
    });
    for_share(cells.sequences * heads * tiles, thread, threads, [&](int64_t task) {
        const int64_t sequence = task / tiles / heads;
        const int64_t head = task / tiles % heads;
        const int64_t column = task % tiles * columns;
        const auto run = [&](int64_t token, int64_t count, const float * state, StateSlots new_state) {
            const auto rows_of = [&](ScanSource source, int64_t first) {
                const ggml_tensor & tensor = *node->src[source];
                return FloatRows<const float>{floats_at(tensor, first, head * tensor.ne[1] / heads, token, sequence),
                                              stride_of(tensor, 2)};
            };
            const ggml_tensor & steps = *node->src[scan_step];
            const FloatRows<const float> step = {floats_at(steps, head, token, sequence), stride_of(steps, 1)};
            const FloatRows<float> result = {results + ((sequence * x.ne[2] + token) * heads + head) * x.ne[0] + column,
                                             static_cast<size_t>(heads * x.ne[0])};
            kernels.scan({size, columns, count, *floats_at(*node->src[scan_a], 0, head), step, rows_of(scan_x, column),
                          rows_of(scan_b, 0), rows_of(scan_c, 0), result, state, new_state});
        };
        const int64_t at = (head * x.ne[0] + column) * size;
        run_known_then_drafts(
            x.ne[2], drafts, cells.old_state(cache, *node->src[scan_table], results + ggml_nelements(&x), sequence, at),
            cells.new_state(cache, sequence, at), run);
    });
}

// Returns the GET_ROWS whose last rows this node copies, if nothing else reads it. Those are the states of sequences
// that are not in the batch.
ggml_tensor * gather_copied_by(const GraphEditor & graph, const ggml_tensor * node) {
    ggml_tensor * gather =
        is_op(node, GGML_OP_CPY) && is_op(node->src[0], GGML_OP_VIEW) ? node->src[0]->src[0] : nullptr;
    return is_op(gather, GGML_OP_GET_ROWS) && graph.only_user(gather) == node->src[0] ? gather : nullptr;
}

} // namespace

// Mamba 1 has a decay for each value of the state, and is left to ggml.
bool is_scan(const ggml_tensor & node) {
    if (node.op != GGML_OP_SSM_SCAN || node.src[scan_table] == nullptr || node.src[scan_cache] != nullptr ||
        !std::all_of(node.src, node.src + scan_table, has_float_rows)) {
        return false;
    }
    const ggml_tensor & x = *node.src[scan_x];
    const int64_t size = node.src[scan_b]->ne[0];
    const ggml_tensor * cache = node.src[0]->view_src;
    return node.src[scan_a]->ne[0] == 1 && is_weight(node.src[scan_a]) && size % fused_multiple == 0 &&
           size <= max_state_size && x.ne[0] % 4 == 0 && cache != nullptr && node.src[0]->view_offs == 0 &&
           ggml_is_contiguous(node.src[0]) && cache->ne[0] == size * x.ne[0] * x.ne[1] &&
           ggml_nelements(&node) == ggml_nelements(&x) + slots_of(node) * cache->ne[0] * x.ne[3];
}

void fuse_scan(GraphEditor & graph, ggml_tensor & node, FusedOp & op) {
    const ggml_tensor & x = *node.src[scan_x];
    ggml_tensor * cache = node.src[0]->view_src;
    ggml_tensor * store = store_of(graph, node, x);
    const std::optional<Cells> cells = store != nullptr ? cells_of(*store, *cache, node, x) : std::nullopt;
    if (!cells || !graph.uses_between(&node, &node, store).empty()) {
        return;
    }
    const GraphEditor::Nodes uses = graph.uses_between(cache, &node, store);
    if (uses.size() != 2 || gather_copied_by(graph, uses[1]) != uses[0]) {
        return;
    }

    graph.replace(*store,
                  {&node, node.src[scan_x], node.src[scan_step], node.src[scan_a], node.src[scan_b], node.src[scan_c],
                   node.src[scan_table], cache},
                  compute_scan, op.use());
    set_params(*store, *cells);
    op.journal->add_op(scan_op(), *store, cache->ne[0]);
    replace_by_gather(graph, node, cache, node.src[scan_table], {*cells, 0, ggml_nelements(&x)});
    const auto first_other = static_cast<int64_t>(uses[1]->src[0]->view_offs / cache->nb[1]);
    replace_by_gather(graph, *uses[0], cache, uses[0]->src[1], {{}, first_other, 0});
}

bool scan_agrees_with_ggml(const ggml_tensor & node, const FusedKernels & kernels) {
    StateTrial trial(node);
    ggml_tensor * x = trial.input(StateTrial::size, StateTrial::heads, trial.tokens());
    ggml_tensor * steps = trial.input(StateTrial::heads, trial.tokens());
    ggml_tensor * a = trial.input(1, StateTrial::heads);
    ggml_tensor * b = trial.input(StateTrial::size, 2, trial.tokens());
    ggml_tensor * c = trial.input(StateTrial::size, 2, trial.tokens());
    trial.compute_theirs({trial.state, x, steps, a, b, c, trial.table});
    return trial.agrees_with({trial.result, x, steps, a, b, c, trial.table, trial.cache}, compute_scan, kernels);
}

} // namespace ggml_paged
