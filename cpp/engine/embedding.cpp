#include "cpp/engine/embedding.h"

#include "cpp/common/error.h"

#include <map>

namespace ggml_paged {
namespace {

// Returns the pooling that is left for the engine to do.
enum llama_pooling_type pooling_after_the_graph(const Model & model, const std::string & name) {
    static const std::map<std::string, enum llama_pooling_type> by_name = {
        {"mean", LLAMA_POOLING_TYPE_MEAN}, {"cls", LLAMA_POOLING_TYPE_CLS}, {"last", LLAMA_POOLING_TYPE_LAST}};
    const auto named = by_name.find(name);
    if (named == by_name.end() && name != "default") {
        fail(GGML_PAGED_INVALID_ARGUMENT, "pooling is '", name, "' but must be mean, cls or last");
    }
    if (model.pooling() == LLAMA_POOLING_TYPE_NONE) {
        return named != by_name.end() ? named->second
               : model.is_causal()    ? LLAMA_POOLING_TYPE_LAST
                                      : LLAMA_POOLING_TYPE_MEAN;
    }
    if (model.pooling() == LLAMA_POOLING_TYPE_RANK) {
        fail(GGML_PAGED_UNSUPPORTED, "this model is a reranker, which gives scores and no embeddings");
    }
    if (named != by_name.end() && named->second != model.pooling()) {
        fail(GGML_PAGED_UNSUPPORTED, "this model was trained with a pooling other than ", name, ": leave pooling out");
    }
    return LLAMA_POOLING_TYPE_LAST;
}

} // namespace

bool embeds_in_one_batch(const Model & model) {
    return !model.is_causal() ||
           (model.pooling() != LLAMA_POOLING_TYPE_NONE && model.pooling() != LLAMA_POOLING_TYPE_LAST);
}

Embedding::Embedding(const Model & model, const std::string & pooling, int32_t prompt_length)
    : mean_(llama_model_n_embd_out(&model.get())) {
    const enum llama_pooling_type left = pooling_after_the_graph(model, pooling);
    next_ = first_ = left == LLAMA_POOLING_TYPE_LAST ? prompt_length - 1 : 0;
    end_ = left == LLAMA_POOLING_TYPE_CLS ? 1 : prompt_length;
    max_reuse_ = embeds_in_one_batch(model) ? 0 : first_;
}

void Embedding::add(int32_t position, const float * values) {
    if (position != next_ || position == end_) {
        return;
    }
    for (size_t i = 0; i < mean_.size(); ++i) {
        mean_[i] += values[i] / static_cast<float>(end_ - first_);
    }
    ++next_;
}

} // namespace ggml_paged
