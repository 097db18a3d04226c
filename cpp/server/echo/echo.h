// Implements the `echo` of /v1/completions, which returns the prompt and, with `logprobs`, the log-probabilities of its
// tokens. echo.cpp is compiled into llama-server.
#pragma once

#include "cpp/server/options.h"

#include <cstdint>
#include <optional>
#include <string>
#include <utility>
#include <vector>

struct llama_context;

namespace ggml_paged {

// A request's HTTP thread creates an Echo, the server's main thread fills in the scores, and the HTTP thread reads them
// once it has the result.
struct Echo {
    struct Token {
        std::string text;
        std::optional<float> logprob; // The prompt's first token has no log-probability.
        std::vector<std::pair<std::string, float>> top;
    };

    // Scores the prompt's token at `index`, whose id is `token`, by the logits of the batch's `row`.
    void score(size_t index, int32_t token, llama_context & context, int32_t row);

    std::vector<Token> prompt;
    std::optional<int32_t> top_count; // The count is empty if the request wants no log-probabilities.

    // Counts the characters sent for each answer of a stream. A count is empty until the prompt has been sent.
    std::vector<std::optional<int64_t>> streamed;
};

inline bool scores_prompt(const RequestOptions & options) {
    return options.echo != nullptr && options.echo->top_count.has_value();
}

// Calls visit(slot, index, row) for each row of the server's batch whose logits score the token at `index` of a prompt.
// A slot's rows are consecutive, and end with the last token that the slot holds.
template <typename Batch, typename Slots, typename IsPrefill, typename Visit>
void for_each_scored_row(const Batch & batch, const Slots & slots, const IsPrefill & is_prefill, const Visit & visit) {
    for (int32_t end = batch.size(), first = end; end > 0; end = first) {
        const auto & slot = slots[batch.tokens[end - 1].id_slot];
        while (first > 0 && batch.tokens[first - 1].id_slot == slot.id) {
            --first;
        }
        for (int32_t row = first; row < end && is_prefill(slot) && scores_prompt(slot.task->params.paged); ++row) {
            if (const int32_t index = slot.prompt.n_tokens() - (end - row) + 1; index < slot.task->n_tokens()) {
                visit(slot, index, row);
            }
        }
    }
}

} // namespace ggml_paged
