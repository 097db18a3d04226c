#include "cpp/fused/draft_journal.h"

#include "cpp/common/ggml_cpu.h"
#include "cpp/fused/node.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// Returns how many floats one token of one sequence spans.
int64_t floats_of_a_token(const ggml_tensor & node, RecurrentOp::Input input) {
    ggml_tensor token = *node.src[input.source];
    token.ne[input.dimension] = token.ne[std::max(input.dimension + 1, 2)] = 1;
    return static_cast<int64_t>(ggml_nbytes(&token) / sizeof(float));
}

int64_t floats_of_a_token(const RecurrentOp & op, const ggml_tensor & node) {
    int64_t floats = floats_of_a_token(node, op.inputs[0]); // This is the result.
    for (const RecurrentOp::Input input : op.inputs) {
        floats += floats_of_a_token(node, input);
    }
    return floats;
}

struct Replay {
    std::vector<DraftJournal::Entry> & entries;
    const FusedKernels & kernels;
};

// The entries depend on nothing but their own inputs, so no barrier lies between them.
void replay(ggml_tensor * /*node*/, int thread, int threads, void * data) {
    const Replay & given = *static_cast<Replay *>(data);
    FusedOp op{&given.kernels};
    for (DraftJournal::Entry & entry : given.entries) {
        entry.op->compute(&entry.node, thread, threads, &op);
    }
}

} // namespace

void DraftJournal::add_op(const RecurrentOp & op, const ggml_tensor & node, int64_t state_floats) {
    ++ops_;
    state_floats_ += state_floats;
    token_floats_ += floats_of_a_token(op, node);
}

// All memory is allocated here, because a node's function cannot fail.
void DraftJournal::expect(int32_t drafts) {
    drafts_ = 0;
    records_ = 0;
    entries_.clear();
    if (drafts > 0) {
        entries_.reserve(ops_);
        values_.reserve(drafts * token_floats_);
        unused_ = values_.data();
        end_ = unused_ + drafts * token_floats_;
        drafts_ = drafts;
    }
}

DraftJournal::Entry * DraftJournal::record(const RecurrentOp & op, const ggml_tensor & node) {
    ++records_;
    if (entries_.size() == entries_.capacity() || drafts_ * floats_of_a_token(op, node) > end_ - unused_) {
        records_ = ops_ + 1;
        return nullptr;
    }
    Entry & entry = entries_.emplace_back(Entry{&op, node, {}, 0});
    for (size_t i = 0; i < entry.sources.size(); ++i) {
        if (node.src[i] != nullptr) {
            entry.node.src[i] = &(entry.sources[i] = *node.src[i]);
        }
    }
    entry.node.data = std::exchange(unused_, unused_ + drafts_ * floats_of_a_token(node, op.inputs[0]));
    for (const auto [source, dimension] : op.inputs) {
        const ggml_tensor & from = *node.src[source];
        const int64_t floats = floats_of_a_token(node, {source, dimension});
        entry.sources[source].data = unused_;
        entry.sources[source].nb[dimension] = floats * sizeof(float);
        for (int64_t token = from.ne[dimension] - drafts_; token < from.ne[dimension]; ++token) {
            unused_ = std::copy_n(floats_at(from, 0) + token * stride_of(from, dimension), floats, unused_);
        }
    }
    return &entry;
}

void DraftJournal::accept(int32_t accepted, const FusedKernels & kernels, int32_t threads) {
    drafts_ = 0;
    if (accepted == 0) {
        return;
    }
    for (Entry & entry : entries_) {
        for (const auto [source, dimension] : entry.op->inputs) {
            entry.sources[source].ne[dimension] = accepted;
        }
    }
    const ggml_context_ptr context(
        ggml_init({2 * ggml_tensor_overhead() + ggml_graph_overhead_custom(1, false), nullptr, false}));
    Replay data{entries_, kernels};
    ggml_cgraph * graph = ggml_new_graph_custom(context.get(), 1, false);
    ggml_build_forward_expand(
        graph, ggml_custom_4d(context.get(), GGML_TYPE_F32, 1, 1, 1, 1, nullptr, 0, replay, GGML_N_TASKS_MAX, &data));
    GgmlCpu().compute(graph, threads);
}

} // namespace ggml_paged
