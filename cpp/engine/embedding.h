// Pools the embeddings of a prompt's tokens into one vector, as the chunks of the prompt are computed.
#pragma once

#include "cpp/engine/model.h"

namespace ggml_paged {

// True if the model can embed a text only in one batch: its tokens see later tokens, or its graph pools all of them.
bool embeds_in_one_batch(const Model & model);

class Embedding {
public:
    // `pooling` is as in ggml_paged_engine_request. Throws if the model cannot pool in that way.
    Embedding(const Model & model, const std::string & pooling, int32_t prompt_length);

    // The KV of the tokens before this position may come from the prefix cache.
    int32_t max_reuse() const { return max_reuse_; }

    // Takes a token's embedding. Where the model's graph pools, the prompt's last token brings the pooled vector. A
    // position may come again after a preemption.
    void add(int32_t position, const float * values);

    const std::vector<float> & values() const { return mean_; }

private:
    // The result is the mean over the positions from `first_` to before `end_`. Those before `next_` have been added.
    int32_t first_;
    int32_t end_;
    int32_t next_;
    int32_t max_reuse_;
    std::vector<float> mean_;
};

} // namespace ggml_paged
