// The gated delta net on its state in place.
#include "cpp/fused/recurrent_state.h"

#include <string_view>
#include <utility>

namespace ggml_paged {
namespace {

// These are the sources of a fused node. The first five, and the state, are in the order of ggml's own op.
enum Source : uint8_t { q, k, v, gate, beta, gathered, cache, table };

void compute_delta_net(ggml_tensor * node, int thread, int threads, void * op);

const RecurrentOp & delta_net_op() {
    static const RecurrentOp op = {compute_delta_net, {{v, 2}, {q, 2}, {k, 2}, {gate, 2}, {beta, 2}}};
    return op;
}

void compute_delta_net(ggml_tensor * node, int thread, int threads, void * op) {
    const FusedKernels & kernels = FusedOp::start(op, thread);
    const auto cells = params_of<Cells>(*node);
    const ggml_tensor & states = *node->src[cache];
    const int64_t size = node->src[v]->ne[0];
    const int64_t heads = node->src[v]->ne[1];
    const int64_t tokens = node->src[v]->ne[2];
    const int64_t columns = columns_of_a_tile(*node->src[v], threads);
    const int64_t tiles = size / columns;
    const int64_t drafts = FusedOp::record_drafts(op, thread, delta_net_op(), *node,
                                                  [](DraftJournal::Entry & entry) { point_at_own_cell(entry, table); });
    for_share(cells.sequences * heads * tiles, thread, threads, [&](int64_t task) {
        const int64_t sequence = task / tiles / heads;
        const int64_t head = task / tiles % heads;
        const int64_t column = task % tiles * columns;
        const auto run = [&](int64_t token, int64_t count, const float * state, StateSlots new_state) {
            const auto rows_of = [&](Source source, int64_t first) {
                const ggml_tensor & tensor = *node->src[source];
                return FloatRows<const float>{floats_at(tensor, first, head % tensor.ne[1], token, sequence),
                                              stride_of(tensor, 2)};
            };
            const FloatRows<float> result = {floats_at(*node, head * size + column, sequence * tokens + token),
                                             stride_of(*node, 1)};
            kernels.delta_net({size, columns, count, node->src[gate]->ne[0] > 1, rows_of(q, 0), rows_of(k, 0),
                               rows_of(v, column), rows_of(gate, 0), rows_of(beta, 0), result, state, new_state});
        };
        const int64_t at = (head * size + column) * size;
        run_known_then_drafts(
            tokens, drafts,
            cells.old_state(states, *node->src[table], floats_at(*node->src[gathered], 0), sequence, at),
            cells.new_state(states, sequence, at), run);
    });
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
    return size % fused_multiple == 0 && size <= max_state_size && has_heads(q, size) && has_heads(k, size) &&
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

} // namespace

// The op is found by name, because an older tree lacks its enumerator.
bool is_delta_net(const ggml_tensor & node) {
    return ggml_op_name(node.op) == std::string_view("GATED_DELTA_NET") && has_kernel(node);
}

bool fuse_delta_net(GraphEditor & graph, ggml_tensor & node, FusedOp & op) {
    ggml_tensor * gather = gather_of(graph, node);
    ggml_tensor * store = store_of(graph, node, *node.src[v]);
    if (gather == nullptr || store == nullptr) {
        return false;
    }
    ggml_tensor * states = gather->src[0];
    const std::optional<Cells> cells = cells_of(*store, *states, node, *node.src[v]);
    // Before the op, the cache may be used to move the states of sequences that are not in the batch. Older versions of
    // llama.cpp gather those apart.
    const auto moves_others = [&](const ggml_tensor * use) {
        return is_op(use, GGML_OP_GET_ROWS) ||
               (is_op(use, GGML_OP_CPY) && is_op(memory_of(use->src[0]), GGML_OP_GET_ROWS));
    };
    const GraphEditor::Nodes uses = graph.uses_between(memory_of(states), gather, &node);
    if (!cells || !std::all_of(uses.begin(), uses.end(), moves_others) ||
        !graph.uses_between(memory_of(states), &node, store).empty()) {
        return false;
    }

    replace_by_gather(graph, *gather, states, gather->src[1], {*cells, 0, 0});
    graph.replace(node,
                  {node.src[q], node.src[k], node.src[v], node.src[gate], node.src[beta], node.src[gathered], states,
                   gather->src[1]},
                  compute_delta_net, op.use());
    graph.erase(*store);
    set_params(node, *cells);
    node.ne[1] = node.src[v]->ne[2] * node.src[v]->ne[3]; // The result no longer holds the states.
    node.nb[2] = node.nb[3] = node.ne[1] * node.nb[1];
    op.journal->add_op(delta_net_op(), node, states->ne[0]);
    return true;
}

bool delta_net_agrees_with_ggml(const ggml_tensor & node, const FusedKernels & kernels) {
    StateTrial trial(node);
    const int64_t gates = node.src[gate]->ne[0] > 1 ? StateTrial::size : 1;
    ggml_tensor * queries = trial.input(StateTrial::size, 2, trial.tokens());
    ggml_tensor * keys = trial.input(StateTrial::size, 2, trial.tokens());
    ggml_tensor * values = trial.input(StateTrial::size, StateTrial::heads, trial.tokens());
    ggml_tensor * decays = trial.input(gates, StateTrial::heads, trial.tokens());
    ggml_tensor * betas = trial.input(1, StateTrial::heads, trial.tokens());
    trial.compute_theirs({queries, keys, values, decays, betas, trial.state});
    return trial.agrees_with({queries, keys, values, decays, betas, trial.state, trial.cache, trial.table},
                             compute_delta_net, kernels);
}

} // namespace ggml_paged
