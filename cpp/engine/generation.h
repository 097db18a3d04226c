// The per-request state of sampling and output.
#pragma once

#include "cpp/engine/chat/chat_request.h"
#include "cpp/engine/embedding.h"
#include "cpp/engine/output.h"
#include "cpp/engine/sampling/sampler.h"
#include "cpp/scheduler/request.h"

#include <deque>

namespace ggml_paged {

// Holds the parts of a request that the scheduler does not know: how the request's tokens are sampled, and what is
// reported about each token.
class Generation {
public:
    Generation(const Model & model, const ggml_paged_engine_request & request, Adapter adapter, ChatRequest && chat);

    const Adapter & adapter() const { return adapter_; }
    bool keeps_logits() const { return keep_logits_; }
    bool streams() const { return stream_; }
    int32_t prompt_length() const { return prompt_length_; }

    // Each of these returns null unless the request has such a part.
    ImagePrompt * images() { return images_ ? &*images_ : nullptr; }
    Embedding * embedding() { return embedding_ ? &*embedding_ : nullptr; }
    const Reply * reply() const { return reply_ ? &*reply_ : nullptr; }
    bool embeds() const { return embedding_.has_value(); }

    AnswerGrammar take_grammar_source() { return sampler_.take_grammar_source(); }

    // True if the text ended before its grammar did, because no token could continue it.
    bool is_cut_short() const { return is_cut_short_; }

    // These are the tokens that end the request's text.
    const std::vector<int32_t> & stop_tokens() const { return stop_tokens_; }

    // Returns the first position whose logits are still needed to score the prompt, or INT32_MAX.
    int32_t first_unscored() const { return next_scored_ < prompt_length_ ? next_scored_ - 1 : INT32_MAX; }

    // Takes the logits of position first_unscored(), and reports the logprob of the prompt's next token.
    void score_next(const Request & request, const float * logits, std::deque<TokenReport> & reports);

    struct Choice {
        int32_t token;
        bool is_last;
        bool stops; // True after a stop string or a grammar's dead end, which the scheduler cannot see.
    };

    // Chooses the request's new token number `index`, counted from 0. Appends to `reports` if the request streams, or
    // has logprobs, stop strings or stop tokens. `candidates` is scratch memory.
    Choice next(const Request & request, int32_t index, const float * logits,
                std::vector<llama_token_data> & candidates, std::deque<TokenReport> & reports);

private:
    const Model & model_;
    std::optional<ImagePrompt> images_;
    std::optional<Reply> reply_;
    std::optional<Embedding> embedding_;
    Sampler sampler_;
    StopFilter filter_;
    std::vector<int32_t> forced_tokens_;
    std::vector<int32_t> stop_tokens_;
    Adapter adapter_;
    int32_t logprobs_;
    int32_t prompt_logprobs_;
    int32_t prompt_length_;
    int32_t next_scored_;
    int32_t min_tokens_;
    bool keep_logits_;
    bool stream_;
    bool reports_tokens_;
    bool is_cut_short_ = false;
    size_t reported_bytes_ = 0;
};

} // namespace ggml_paged
