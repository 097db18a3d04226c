// The gated delta net on its state in place. llama.cpp gathers each sequence's state from a row of the cache, computes
// a new one, and copies that to the sequence's cell. Here the op reads the same table of rows, and writes to the cell.
//
// A state that comes from another cell, after a fork or when cells are reordered, could be overwritten before it is
// read. So such states, and only those, are still gathered first.
#include "cpp/common/ggml_cpu.h"
#include "cpp/fused/node.h"
#include "cpp/matmul/trial.h"

#include <string_view>
#include <utility>

namespace ggml_paged {
namespace {

// The cache has a row for each cell in each rollback slot: [slot][cell]. The batch's sequences have consecutive cells.
struct Cells {
    int32_t count;
    int32_t first;
    int32_t sequences;
    int32_t slots; // This many are written.

    // `index` counts the table's entries, which begin with the batch's sequences.
    bool stays(const ggml_tensor & table, int64_t index) const {
        return index < sequences && row_of(table, index) % count == first + index;
    }

    static int32_t row_of(const ggml_tensor & table, int64_t index) {
        return static_cast<int32_t *>(table.data)[index];
    }
};

// These are the sources of a fused node. The first five, and the state, are in the order of ggml's own op.
enum Source : uint8_t { q, k, v, gate, beta, gathered, cache, table };

void gather_moved(ggml_tensor * node, int thread, int threads, void * /*data*/) {
    const ggml_tensor & states = *node->src[0];
    const ggml_tensor & rows = *node->src[1];
    const int64_t first = node->ne[0] * thread / threads;
    const int64_t count = node->ne[0] * (thread + 1) / threads - first;
    for (int64_t i = 0; i < node->ne[1]; ++i) {
        if (!params_of<Cells>(*node).stays(rows, i)) {
            std::copy_n(floats_at(states, first, Cells::row_of(rows, i)), count, floats_at(*node, first, i));
        }
    }
}

void compute_delta_net(ggml_tensor * node, int thread, int threads, void * op) {
    const FusedKernels & kernels = FusedOp::start(op, thread);
    const auto cells = params_of<Cells>(*node);
    const ggml_tensor & states = *node->src[cache];
    const int64_t size = node->src[v]->ne[0];
    const int64_t heads = node->src[v]->ne[1];
    const int64_t tokens = node->src[v]->ne[2];
    const bool has_enough_tiles = cells.sequences * heads * size >= 4 * max_delta_net_columns * threads;
    const int64_t columns = has_enough_tiles && size % max_delta_net_columns == 0 ? max_delta_net_columns : 4;
    const int64_t tiles = size / columns;
    for_share(cells.sequences * heads * tiles, thread, threads, [&](int64_t task) {
        const int64_t sequence = task / tiles / heads;
        const int64_t head = task / tiles % heads;
        const int64_t column = task % tiles * columns;
        const auto rows_of = [&](Source source, int64_t first) {
            const ggml_tensor & tensor = *node->src[source];
            return FloatRows<const float>{floats_at(tensor, first, head % tensor.ne[1], 0, sequence),
                                          stride_of(tensor, 2)};
        };
        const int64_t at = (head * size + column) * size;
        const float * state = cells.stays(*node->src[table], sequence)
                                  ? floats_at(states, at, Cells::row_of(*node->src[table], sequence))
                                  : floats_at(*node->src[gathered], at, 0, 0, sequence);
        kernels.delta_net(
            {size,
             columns,
             tokens,
             node->src[gate]->ne[0] > 1,
             rows_of(q, 0),
             rows_of(k, 0),
             rows_of(v, column),
             rows_of(gate, 0),
             rows_of(beta, 0),
             {floats_at(*node, head * size + column, sequence * tokens), stride_of(*node, 1)},
             state,
             {{floats_at(states, at, cells.first + sequence), cells.count * stride_of(states, 1)}, cells.slots}});
    });
}

// Returns the number of rollback slots, counting the present state's.
int32_t slots_of(const ggml_tensor & node) {
    return std::max(1, node.op_params[0]);
}

bool has_kernel(const ggml_tensor & node) {
    if (node.src[gathered] == nullptr || node.src[cache] != nullptr ||
        !std::all_of(node.src, node.src + cache, has_float_rows)) {
        return false;
    }
    const int64_t * shape = node.src[v]->ne;
    const int64_t size = shape[0];
    const int64_t * state = node.src[gathered]->ne;
    const auto has_heads = [&](Source source, int64_t length) {
        const int64_t * own = node.src[source]->ne;
        return own[0] == length && shape[1] % own[1] == 0 && own[2] == shape[2] && own[3] == shape[3];
    };
    return size % fused_multiple == 0 && size <= max_delta_net_size && has_heads(q, size) && has_heads(k, size) &&
           (has_heads(gate, 1) || has_heads(gate, size)) && has_heads(beta, 1) && node.ne[0] == size * shape[1] &&
           state[0] == size && state[1] == size && state[2] == shape[1] && state[3] == shape[3] &&
           node.ne[1] == (shape[2] + slots_of(node) * size) * shape[3];
}

// Returns the GET_ROWS whose first rows are the node's states, if nothing else reads those rows.
ggml_tensor * gather_of(const GraphEditor & graph, const ggml_tensor & node) {
    const ggml_tensor * states = node.src[gathered];
    const ggml_tensor * user = &node;
    while (graph.only_user(states) == user && states->view_offs == 0 &&
           (is_op(states, GGML_OP_RESHAPE) || is_op(states, GGML_OP_VIEW))) {
        user = std::exchange(states, states->src[0]);
    }
    const auto reads_other_rows = [&](const ggml_tensor * other) {
        return other == user || (is_op(other, GGML_OP_VIEW) && other->view_offs >= ggml_nbytes(node.src[gathered]));
    };
    const GraphEditor::Nodes & users = graph.users(states);
    const bool matches = is_op(states, GGML_OP_GET_ROWS) && std::all_of(users.begin(), users.end(), reads_other_rows) &&
                         states->ne[0] * node.src[v]->ne[3] == ggml_nelements(node.src[gathered]) &&
                         has_float_rows(states->src[0]) && states->src[0]->view_offs == 0;
    return matches ? user->src[user == &node ? gathered : 0] : nullptr;
}

// Returns the CPY of the node's new states, if nothing else reads them.
ggml_tensor * store_of(const GraphEditor & graph, const ggml_tensor & node) {
    const size_t result_bytes = ggml_nelements(node.src[v]) * sizeof(float);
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

// A small tensor that owns its values, which are fixed and lie between -0.25 and 0.
struct TrialTensor {
    ggml_tensor * tensor;
    std::vector<float> values;

    TrialTensor(ggml_context * ctx, int64_t ne0, int64_t ne1, int64_t ne2 = 1)
        : tensor(ggml_new_tensor_3d(ctx, GGML_TYPE_F32, ne0, ne1, ne2)), values(ggml_nelements(tensor)) {
        for (size_t i = 0; i < values.size(); ++i) {
            values[i] = static_cast<float>((i + 3) * (i + values.size()) % 251) / -1000;
        }
        tensor->data = values.data();
    }
};

} // namespace

// The op is found by name, because an older tree lacks its enumerator.
bool is_delta_net(const ggml_tensor & node) {
    return ggml_op_name(node.op) == std::string_view("GATED_DELTA_NET") && has_kernel(node);
}

bool fuse_delta_net(GraphEditor & graph, ggml_tensor & node, FusedOp & op) {
    ggml_tensor * gather = gather_of(graph, node);
    ggml_tensor * store = store_of(graph, node);
    if (gather == nullptr || store == nullptr) {
        return false;
    }
    ggml_tensor * states = gather->src[0];
    const size_t row_bytes = states->nb[1];
    const int64_t * shape = node.src[v]->ne;
    const Cells cells = {static_cast<int32_t>(states->ne[1] / slots_of(node)),
                         static_cast<int32_t>(store->view_offs / row_bytes), static_cast<int32_t>(shape[3]),
                         static_cast<int32_t>(std::min<int64_t>(shape[2], slots_of(node)))};
    const bool is_dense = slots_of(node) == 1 && ggml_is_contiguous(store);
    const bool has_slots = store->ne[0] == states->ne[0] && store->ne[1] == cells.sequences &&
                           store->nb[1] == row_bytes && store->nb[2] == cells.count * row_bytes;
    const bool stores_to_cells = memory_of(store) == memory_of(states) && store->view_offs % row_bytes == 0 &&
                                 ggml_nelements(store) == states->ne[0] * cells.sequences * cells.slots &&
                                 (is_dense || has_slots);
    // The one use of the cache in between moves the states of sequences that are not in the batch.
    const auto moves_others = [&](const ggml_tensor * use) {
        return is_op(use, GGML_OP_CPY) && memory_of(use->src[0]) == gather;
    };
    const GraphEditor::Nodes uses = graph.uses_between(memory_of(states), gather, store);
    if (!stores_to_cells || !std::all_of(uses.begin(), uses.end(), moves_others)) {
        return false;
    }

    graph.replace(*gather, {states, gather->src[1]}, gather_moved, nullptr);
    graph.replace(node,
                  {node.src[q], node.src[k], node.src[v], node.src[gate], node.src[beta], node.src[gathered], states,
                   gather->src[1]},
                  compute_delta_net, op.use());
    graph.erase(*store);
    set_params(*gather, cells);
    set_params(node, cells);
    node.ne[1] = shape[2] * shape[3]; // The result no longer holds the states.
    node.nb[2] = node.nb[3] = node.ne[1] * node.nb[1];
    return true;
}

// Versions of ggml differ in how they pair heads, lay a state out and order the slots. The trial has two heads of keys
// and four of values, whatever the model has.
bool delta_net_agrees_with_ggml(const ggml_tensor & node, const FusedKernels & kernels) {
    constexpr int64_t size = fused_multiple;
    constexpr int64_t heads = 4;
    const int32_t slots = slots_of(node);
    const int64_t tokens = slots + 1;
    const ggml_context_ptr context(
        ggml_init({16 * ggml_tensor_overhead() + ggml_graph_overhead_custom(16, false), nullptr, true}));
    ggml_context * ctx = context.get();
    const TrialTensor inputs[] = {
        {ctx, size, 2, tokens},     {ctx, size, 2, tokens},
        {ctx, size, heads, tokens}, {ctx, node.src[gate]->ne[0] > 1 ? size : 1, heads, tokens},
        {ctx, 1, heads, tokens},    {ctx, size, size, heads}};
    const TrialTensor theirs(ctx, size * heads, tokens + slots * size);
    const TrialTensor ours(ctx, size * heads, tokens + slots * size);
    std::reverse(floats_at(*inputs[k].tensor, 0), floats_at(*inputs[k].tensor, 0, 0, tokens));
    for (size_t i = 0; i < std::size(inputs); ++i) {
        theirs.tensor->src[i] = ours.tensor->src[i] = inputs[i].tensor;
    }
    theirs.tensor->op = node.op;
    std::memcpy(theirs.tensor->op_params, node.op_params, sizeof(node.op_params));
    ggml_cgraph * graph = ggml_new_graph_custom(ctx, 16, false);
    ggml_build_forward_expand(graph, theirs.tensor);
    GgmlCpu().compute(graph, 1);

    int32_t row = 0;
    ours.tensor->src[table] = ggml_new_tensor_1d(ctx, GGML_TYPE_I32, 1);
    ours.tensor->src[table]->data = &row;
    ours.tensor->src[cache] = ggml_new_tensor_2d(ctx, GGML_TYPE_F32, size * size * heads, slots);
    ours.tensor->src[cache]->data = floats_at(*ours.tensor, 0, tokens);
    std::copy(inputs[gathered].values.begin(), inputs[gathered].values.end(), floats_at(*ours.tensor, 0, tokens));
    set_params(*ours.tensor, Cells{1, 0, 1, slots});
    FusedOp op{&kernels};
    compute_delta_net(ours.tensor, 0, 1, &op);
    const auto agrees = [&](int64_t first, int64_t rows) {
        return relative_difference(floats_at(*ours.tensor, 0, first), floats_at(*theirs.tensor, 0, first),
                                   rows * size * heads) < 1e-4;
    };
    return agrees(0, tokens) && agrees(tokens, slots * size);
}

} // namespace ggml_paged
