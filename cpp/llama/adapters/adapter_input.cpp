#include "cpp/llama/adapters/adapter_input.h"

#include "cpp/common/error.h"
#include "cpp/versions/library.h"

#include <algorithm>
#include <string_view>

namespace ggml_paged {
namespace {

// True if the rows of `x` are `count` of the micro-batch's tokens, in order. Recurrent layers group them by sequence.
bool has_a_row_for_each(const ggml_tensor & x, int64_t count, const llama_ubatch & ubatch) {
    const bool is_by_sequence = x.ne[1] == ubatch.n_seq_tokens && x.ne[2] == ubatch.n_seqs;
    return ggml_nrows(&x) == count && (x.ne[1] == count || x.ne[2] == count || is_by_sequence);
}

bool is_embedding_table(const ggml_tensor & weights) {
    constexpr std::string_view suffix = "token_embd.weight";
    const std::string_view name = weights.name;
    return name.size() >= suffix.size() && name.substr(name.size() - suffix.size()) == suffix;
}

// llama.cpp checks the other dimensions as it loads the adapter. For a table of embeddings, A is transposed.
bool has_matching_shapes(const llama_adapter_lora_weight & pair, const ggml_tensor & weights) {
    return pair.a->ne[is_embedding_table(weights) ? 0 : 1] == pair.b->ne[0] && pair.a->ne[2] == weights.ne[2] &&
           pair.b->ne[2] == weights.ne[2];
}

} // namespace

AdapterInput::AdapterInput(SequenceAdapters & sequences, const llama_ubatch & ubatch)
    : sequences_(sequences), adapters_(adapters_in(ubatch)) {}

std::vector<llama_adapter_lora *> AdapterInput::adapters_in(const llama_ubatch & ubatch) const {
    std::vector<llama_adapter_lora *> adapters;
    for (uint32_t i = 0; i < ubatch.n_seqs_unq; ++i) {
        for (const ScaledAdapter & one : sequences_.of(ubatch.seq_id_unq[i])) {
            adapters.push_back(one.adapter);
        }
    }
    std::sort(adapters.begin(), adapters.end(), std::less<>());
    adapters.erase(std::unique(adapters.begin(), adapters.end()), adapters.end());
    return adapters;
}

ggml_tensor * AdapterInput::add_to(const llm_graph_context & graph, ggml_tensor & weights, ggml_tensor * x,
                                   ggml_tensor * experts, ggml_tensor * result) {
    // A model may use its table of embeddings for the logits too. As in PEFT, the table's adapter leaves those alone.
    if (is_embedding_table(weights)) {
        return result;
    }
    const auto has_rows_for = [&](int64_t count) {
        return experts != nullptr ? x->ne[2] == count
                                  : ggml_is_matrix(&weights) && has_a_row_for_each(*x, count, graph.ubatch);
    };
    const Segments * segments = nullptr;
    if (x->type == GGML_TYPE_F32 && !by_version::may_refuse_adapters(weights.type)) {
        segments = has_rows_for(graph.n_tokens) ? &tokens_ : has_rows_for(graph.n_outputs) ? &outputs_ : nullptr;
    }
    LoraMatmul * matmul = matmul_for(weights, segments);
    return matmul != nullptr ? matmul->add_to(graph.ctx0, result, x, experts) : result;
}

ggml_tensor * AdapterInput::add_to_embeddings(const llm_graph_context & graph, ggml_tensor & table,
                                              ggml_tensor * rows) {
    LoraMatmul * matmul =
        matmul_for(table, rows->op == GGML_OP_GET_ROWS && is_embedding_table(table) ? &text_tokens_ : nullptr);
    return matmul != nullptr ? matmul->add_to_embeddings(graph.ctx0, rows, rows->src[1]) : rows;
}

// Returns null if no adapter in the graph changes `weights`. A null `segments` means that rows do not map to tokens.
LoraMatmul * AdapterInput::matmul_for(ggml_tensor & weights, const Segments * segments) {
    if (segments == nullptr) {
        sequences_.exclude(weights.name);
    }
    std::vector<LoraWeights> matrices(adapters_.size());
    bool is_adapted = false;
    for (size_t i = 0; i < adapters_.size(); ++i) {
        if (const llama_adapter_lora_weight * pair = adapters_[i]->get_weight(&weights)) {
            if (!has_matching_shapes(*pair, weights)) {
                fail(GGML_PAGED_BAD_MODEL, "an adapter's matrices for ", weights.name,
                     " do not have the shapes that it needs");
            }
            matrices[i] = {pair->a, pair->b, adapters_[i]->alpha};
            is_adapted = true;
        }
    }
    if (!is_adapted) {
        return nullptr;
    }
    if (segments == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, weights.name, " cannot have an adapter for each token of this batch: try again");
    }
    return &matmuls_.emplace_back(std::move(matrices), *segments);
}

// Returns the segments of a tensor that has a row for each token `i` for which has_row(i) is true.
//
// A sequence's adapters keep their order, because it decides the rounding. Apart from that the segments are sorted by
// adapter, so that each adapter's matrices are read from memory once.
template <typename HasRow>
AdapterInput::Segments AdapterInput::segments_of(const llama_ubatch & ubatch, const HasRow & has_row) const {
    std::map<std::pair<size_t, int32_t>, Segments> groups; // The key is (index in a sequence's list, adapter).
    int64_t row = 0;
    for (uint32_t i = 0; i < ubatch.n_tokens; ++i) {
        if (!has_row(i)) {
            continue;
        }
        const std::vector<ScaledAdapter> & own = sequences_.of(ubatch.seq_id[i][0]);
        for (size_t place = 0; place < own.size(); ++place) {
            const auto found = std::lower_bound(adapters_.begin(), adapters_.end(), own[place].adapter, std::less<>());
            const auto adapter = static_cast<int32_t>(found - adapters_.begin());
            Segments & group = groups[{place, adapter}];
            if (group.empty() || group.back().first_token + group.back().tokens != row ||
                group.back().scale != own[place].scale) {
                group.push_back({adapter, own[place].scale, row, 0});
            }
            ++group.back().tokens;
        }
        ++row;
    }
    Segments segments;
    for (const auto & [key, group] : groups) {
        segments.insert(segments.end(), group.begin(), group.end());
    }
    return segments;
}

void AdapterInput::set_input(const llama_ubatch * ubatch) {
    if (matmuls_.empty()) {
        return;
    }
    tokens_ = segments_of(*ubatch, [](uint32_t) { return true; });
    outputs_ = segments_of(*ubatch, [&](uint32_t i) { return ubatch->output[i] != 0; });
    text_tokens_ =
        segments_of(*ubatch, [&](uint32_t i) { return !by_version::is_embedding(*ubatch, i, by_version::best); });
}

} // namespace ggml_paged
