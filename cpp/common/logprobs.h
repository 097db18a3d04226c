// Turns a row of logits into log-probabilities.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <numeric>
#include <utility>
#include <vector>

namespace ggml_paged {

struct Logprobs {
    float chosen = 0;
    std::vector<int32_t> top_tokens; // The likeliest token comes first. Ties go to the lower id.
    std::vector<float> top;
};

inline Logprobs logprobs_of(const float * logits, int32_t vocabulary_size, int32_t chosen, int32_t top_count) {
    const float max = *std::max_element(logits, logits + vocabulary_size);
    double sum = 0;
    for (int32_t i = 0; i < vocabulary_size; ++i) {
        sum += std::exp(logits[i] - max);
    }
    const float normaliser = max + static_cast<float>(std::log(sum));
    Logprobs result{logits[chosen] - normaliser, std::vector<int32_t>(std::min(top_count, vocabulary_size)), {}};
    std::vector<int32_t> all(top_count > 0 ? vocabulary_size : 0);
    std::iota(all.begin(), all.end(), 0);
    std::partial_sort_copy(all.begin(), all.end(), result.top_tokens.begin(), result.top_tokens.end(),
                           [&](int32_t a, int32_t b) { return std::pair(logits[b], a) < std::pair(logits[a], b); });
    for (const int32_t token : result.top_tokens) {
        result.top.push_back(logits[token] - normaliser);
    }
    return result;
}

} // namespace ggml_paged
