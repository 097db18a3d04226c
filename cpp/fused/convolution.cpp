// The convolution before a delta net or a Mamba layer, in one pass. llama.cpp transposes the inputs and appends them to
// the state, copies the last of them to the cache, convolves, and applies SiLU.
#include "cpp/common/arithmetic.h"
#include "cpp/fused/node.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int64_t kept = convolution_width - 1;
constexpr int64_t tile_tokens = 64;

// The inputs are [sequence][channel][token], as a transposed view, and the gathered state is [sequence][channel][kept].
enum ConvolutionSource : uint8_t { inputs, state, weights, cells, bias };

// Says where the new state goes within the source `cells`. The strides are in floats.
struct Store {
    size_t sequence_stride;
    size_t slot_stride;
    int64_t slots;
};

void compute_convolution(ggml_tensor * node, int thread, int threads, void * op);

const RecurrentOp & convolution_op() {
    static const RecurrentOp op = {compute_convolution, {{inputs, 0}}};
    return op;
}

void compute_convolution(ggml_tensor * node, int thread, int threads, void * op) {
    const FusedKernels & kernels = FusedOp::start(op, thread);
    const auto store = params_of<Store>(*node);
    const ggml_tensor & x = *node->src[inputs];
    const int64_t tokens = x.ne[0];
    const int64_t channels = x.ne[1];
    const int64_t columns = ceil_div(channels, max_convolution_channels);
    // The drafts fit one tile, which reads its state before it writes any. So their replay can work in place.
    const int64_t drafts = FusedOp::record_drafts(op, thread, convolution_op(), *node, [](DraftJournal::Entry & entry) {
        entry.sources[state].data = entry.sources[cells].data;
    });
    const int64_t known = tokens - drafts;
    const int64_t known_rows = ceil_div(known, tile_tokens);
    const int64_t rows = known_rows + (drafts > 0 ? 1 : 0);
    for_share(x.ne[2] * rows * columns, thread, threads, [&](int64_t task) {
        const int64_t sequence = task / columns / rows;
        const int64_t first = std::min(task / columns % rows * tile_tokens, known);
        const int64_t end = first < known ? std::min(first + tile_tokens, known) : tokens;
        const int64_t channel = task % columns * max_convolution_channels;
        float * new_state = floats_at(*node->src[cells], channel * kept) + sequence * store.sequence_stride;
        kernels.convolve({std::min(max_convolution_channels, channels - channel),
                          first,
                          end,
                          {floats_at(x, 0, channel, sequence), stride_of(x, 0)},
                          {floats_at(*node, sequence * tokens * channels + channel), static_cast<size_t>(channels)},
                          floats_at(*node->src[weights], 0, channel),
                          node->src[bias] != nullptr ? floats_at(*node->src[bias], channel) : nullptr,
                          floats_at(*node->src[state], 0, channel, sequence),
                          {{new_state, store.slot_stride}, end == known ? store.slots : 0}});
    });
}

bool has_dense_channels(const ggml_tensor * tensor, int64_t width) {
    return has_float_rows(tensor) && tensor->ne[0] == width && tensor->nb[1] == width * sizeof(float);
}

// Finds where `node`, a CPY or a SET_ROWS of a view of `joined`, puts the last inputs. Returns no slots if it does
// anything else. Without rollback slots llama.cpp copies, and with them it sets rows, the oldest window to the last
// slot.
Store store_of(const ggml_tensor & node, const ggml_tensor & joined) {
    const ggml_tensor & last = *node.src[0];
    const int64_t channels = joined.ne[1];
    const int64_t slots = node.op == GGML_OP_SET_ROWS ? last.ne[1] : 1;
    const int channel_dimension = node.op == GGML_OP_SET_ROWS ? 2 : 1;
    const bool reads_last_inputs = last.ne[0] == kept &&
                                   last.view_offs == (joined.ne[0] - kept - slots + 1) * sizeof(float) &&
                                   ggml_nelements(&last) == kept * slots * channels * joined.ne[2] &&
                                   std::equal(joined.nb + 1, joined.nb + 3, last.nb + channel_dimension);
    if (!reads_last_inputs || !has_float_rows(&node)) {
        return {};
    }
    if (node.op == GGML_OP_SET_ROWS) {
        const bool matches = last.nb[1] == sizeof(float) && node.nb[2] == kept * sizeof(float);
        return {stride_of(node, 3), stride_of(node, 1), matches ? slots : 0};
    }
    if (ggml_is_contiguous(&node)) {
        return {static_cast<size_t>(kept * channels), 0, 1};
    }
    if (node.ne[0] == kept * channels) {
        return {stride_of(node, 1), 0, 1};
    }
    return {stride_of(node, 2), 0, has_dense_channels(&node, kept) && node.ne[1] == channels ? 1 : 0};
}

} // namespace

void fuse_convolution(GraphEditor & graph, ggml_tensor & node, FusedOp & op) {
    if (node.op != GGML_OP_SSM_CONV) {
        return;
    }
    const ggml_tensor * joined = node.src[0];
    const int64_t channels = node.ne[0];
    if (!is_op(joined, GGML_OP_CONCAT) || joined->op_params[0] != 0 || graph.users(joined).size() != 2 ||
        channels % fused_multiple != 0 || !has_dense_channels(node.src[1], convolution_width) ||
        !has_dense_channels(joined->src[0], kept) || memory_of(joined->src[0])->op != GGML_OP_GET_ROWS ||
        !is_op(joined->src[1], GGML_OP_TRANSPOSE) || !has_float_rows(joined->src[1]->src[0])) {
        return;
    }

    ggml_tensor * last = graph.only_user(&node);
    ggml_tensor * added = nullptr;
    if (is_op(last, GGML_OP_ADD) && last->src[0] == &node && has_float_rows(last->src[1]) &&
        last->src[1]->op == GGML_OP_NONE && ggml_nelements(last->src[1]) == channels &&
        last->src[1]->ne[0] == channels) {
        added = last->src[1];
        last = graph.only_user(last);
    }
    if (is_op(last, GGML_OP_RESHAPE)) {
        last = graph.only_user(last);
    }
    const ggml_tensor * view = graph.users(joined)[0];
    ggml_tensor * store = is_op(view, GGML_OP_VIEW) ? graph.only_user(view) : nullptr;
    if (!is_silu(last) || last->view_src != nullptr || !(is_op(store, GGML_OP_CPY) || is_op(store, GGML_OP_SET_ROWS)) ||
        store->src[0] != view || !graph.users(store).empty()) {
        return;
    }
    // The new state is written later than before, so nothing in between may read it. Other stores do no harm.
    const GraphEditor::Nodes uses = graph.uses_between(memory_of(store), store, last);
    const auto is_store = [&](const ggml_tensor * use) {
        return use->op == store->op && memory_of(use->src[0]) != memory_of(store) && use->view_offs != store->view_offs;
    };
    const Store where = store_of(*store, *joined);
    if (where.slots == 0 || !std::all_of(uses.begin(), uses.end(), is_store)) {
        return;
    }

    ggml_tensor * target = store->src[store->op == GGML_OP_CPY ? 1 : 2];
    graph.replace(*last, {joined->src[1], joined->src[0], node.src[1], target, added}, compute_convolution, op.use());
    graph.erase(*store);
    set_params(*last, where);
    if (is_weight(last->src[weights])) {
        op.journal->add_op(convolution_op(), *last, kept * channels);
    }
}

} // namespace ggml_paged
