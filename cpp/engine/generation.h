#pragma once

#include "cpp/engine/context.h"
#include "cpp/engine/output.h"
#include "cpp/engine/sampler.h"
#include "cpp/scheduler/request.h"

#include <deque>

namespace ggml_paged {

// What the scheduler does not know of a request: how its tokens are chosen, and what is told of them.
class Generation {
public:
    Generation(const Model & model, const ggml_paged_engine_request & request, Adapter adapter);

    const Adapter & adapter() const { return adapter_; }
    bool keeps_logits() const { return keep_logits_; }
    bool streams() const { return stream_; }
    int32_t draft_tokens() const { return draft_tokens_; }

    struct Choice {
        int32_t token;
        bool is_last;
        bool stops; // for a reason that the scheduler cannot see
    };

    // The request's new token number `index`, from 0. `candidates` is scratch.
    Choice next(const Request & request, int32_t index, const float * logits,
                std::vector<llama_token_data> & candidates, std::deque<TokenReport> & reports);

private:
    const Model & model_;
    Sampler sampler_;
    StopFilter filter_;
    std::vector<int32_t> forced_tokens_;
    Adapter adapter_;
    int32_t logprobs_;
    int32_t draft_tokens_;
    bool keep_logits_;
    bool stream_;
};

} // namespace ggml_paged
