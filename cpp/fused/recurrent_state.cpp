#include "cpp/fused/recurrent_state.h"

#include "cpp/common/ggml_cpu.h"
#include "cpp/matmul/trial.h"

namespace ggml_paged {
namespace {

void compute_gather(ggml_tensor * node, int thread, int threads, void * /*data*/) {
    const ggml_tensor & cache = *node->src[0];
    const ggml_tensor & table = *node->src[1];
    const auto gather = params_of<Gather>(*node);
    const int64_t first = cache.ne[0] * thread / threads;
    const int64_t count = cache.ne[0] * (thread + 1) / threads - first;
    for (int64_t i = gather.first_entry; i < table.ne[0]; ++i) {
        if (!gather.cells.stays(table, i)) {
            std::copy_n(floats_at(cache, first, *element_of<int32_t>(table, i)), count,
                        floats_at(*node, gather.offset + i * cache.ne[0] + first));
        }
    }
}

} // namespace

ggml_tensor * store_of(const GraphEditor & graph, const ggml_tensor & node, const ggml_tensor & values) {
    const size_t result_bytes = ggml_nelements(&values) * sizeof(float);
    ggml_tensor * store = nullptr;
    for (const ggml_tensor * view : graph.users(&node)) {
        if (is_op(view, GGML_OP_VIEW) && view->view_offs + ggml_nbytes(view) <= result_bytes) {
            continue;
        }
        if (store != nullptr || !is_op(view, GGML_OP_VIEW) || view->view_offs != result_bytes ||
            !ggml_is_contiguous(view) || !is_op(graph.only_user(view), GGML_OP_CPY)) {
            return nullptr;
        }
        store = graph.only_user(view);
    }
    return store != nullptr && graph.users(store).empty() ? store : nullptr;
}

std::optional<Cells> cells_of(const ggml_tensor & store, const ggml_tensor & cache, const ggml_tensor & node,
                              const ggml_tensor & values) {
    const size_t row_bytes = cache.nb[1];
    const Cells cells = {static_cast<int32_t>(cache.ne[1] / slots_of(node)),
                         static_cast<int32_t>(store.view_offs / row_bytes), static_cast<int32_t>(values.ne[3]),
                         static_cast<int32_t>(std::min<int64_t>(values.ne[2], slots_of(node)))};
    const bool is_dense = slots_of(node) == 1 && ggml_is_contiguous(&store);
    const bool has_slots = store.ne[0] == cache.ne[0] && store.ne[1] == cells.sequences && store.nb[1] == row_bytes &&
                           store.nb[2] == cells.count * row_bytes;
    const bool matches = memory_of(&store) == memory_of(&cache) && store.view_offs % row_bytes == 0 &&
                         ggml_nelements(&store) == cache.ne[0] * cells.sequences * cells.slots &&
                         (is_dense || has_slots);
    return matches ? std::optional(cells) : std::nullopt;
}

void replace_by_gather(GraphEditor & graph, ggml_tensor & node, ggml_tensor * cache, ggml_tensor * table,
                       const Gather & gather) {
    graph.replace(node, {cache, table}, compute_gather, nullptr);
    set_params(node, gather);
}

int64_t columns_of_a_tile(const ggml_tensor & values, int threads) {
    const bool has_enough_tiles = values.ne[0] * values.ne[1] * values.ne[3] >= 4 * max_state_columns * threads;
    return has_enough_tiles && values.ne[0] % max_state_columns == 0 ? max_state_columns : 4;
}

StateTrial::StateTrial(const ggml_tensor & node) : node_(node) {
    constexpr size_t tensors = 16;
    const size_t largest_bytes = size * heads * (tokens() + slots_of(node) * size) * sizeof(float);
    const size_t bytes =
        tensors * (ggml_tensor_overhead() + largest_bytes) + ggml_graph_overhead_custom(tensors, false);
    context_.reset(ggml_init({bytes, nullptr, false}));
    state = input(size, size, heads);
    cache = input(ggml_nelements(state), slots_of(node));
    std::memcpy(cache->data, state->data, ggml_nbytes(state));
    table = ggml_set_zero(ggml_new_tensor_1d(context_.get(), GGML_TYPE_I32, 1));
    result = input(size * heads, tokens());
    theirs_ = input(size * heads, tokens() + slots_of(node) * size);
}

// The values also depend on how many tensors came before, so that two of one shape differ.
ggml_tensor * StateTrial::input(int64_t ne0, int64_t ne1, int64_t ne2) {
    ggml_tensor * tensor = ggml_new_tensor_3d(context_.get(), GGML_TYPE_F32, ne0, ne1, ne2);
    const auto salt = static_cast<int64_t>(ggml_used_mem(context_.get()) / ggml_tensor_overhead());
    for (int64_t i = 0; i < ggml_nelements(tensor); ++i) {
        *floats_at(*tensor, i) = static_cast<float>((i + 3) * (i + salt) % 251) / -1000;
    }
    return tensor;
}

void StateTrial::compute_theirs(std::initializer_list<ggml_tensor *> sources) {
    theirs_->op = node_.op;
    std::memcpy(theirs_->op_params, node_.op_params, sizeof(node_.op_params));
    std::copy(sources.begin(), sources.end(), theirs_->src);
    ggml_cgraph * graph = ggml_new_graph_custom(context_.get(), sources.size() + 1, false);
    ggml_build_forward_expand(graph, theirs_);
    GgmlCpu().compute(graph, 1);
}

bool StateTrial::agrees_with(std::initializer_list<ggml_tensor *> sources, ggml_custom_op_t compute,
                             const FusedKernels & kernels) const {
    std::copy(sources.begin(), sources.end(), result->src);
    set_params(*result, Cells{1, 0, 1, slots_of(node_)});
    FusedOp op{&kernels};
    compute(result, 0, 1, &op);
    const auto equals_rows_from = [&](const ggml_tensor * ours, int64_t row) {
        return relative_difference(floats_at(*ours, 0), floats_at(*theirs_, 0, row), ggml_nelements(ours)) < 1e-4;
    };
    return equals_rows_from(result, 0) && equals_rows_from(cache, tokens());
}

} // namespace ggml_paged
