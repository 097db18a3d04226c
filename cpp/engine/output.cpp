#include "cpp/engine/output.h"

#include "cpp/common/arguments.h"

#include <cmath>
#include <numeric>

namespace ggml_paged {
namespace {

constexpr int32_t max_stops = 64;
constexpr int32_t max_stop_bytes = 1024;

} // namespace

void TokenReport::add_logprobs(const float * logits, int32_t vocabulary_size, int32_t top_count) {
    const float max = *std::max_element(logits, logits + vocabulary_size);
    double sum = 0;
    for (int32_t i = 0; i < vocabulary_size; ++i) {
        sum += std::exp(logits[i] - max);
    }
    const float normaliser = max + static_cast<float>(std::log(sum));
    logprob = logits[token] - normaliser;
    if (top_count == 0) {
        return;
    }
    std::vector<int32_t> all(vocabulary_size);
    std::iota(all.begin(), all.end(), 0);
    top_tokens.resize(std::min(top_count, vocabulary_size));
    std::partial_sort_copy(all.begin(), all.end(), top_tokens.begin(), top_tokens.end(),
                           [&](int32_t a, int32_t b) { return std::pair(logits[b], a) < std::pair(logits[a], b); });
    for (const int32_t top : top_tokens) {
        top_logprobs.push_back(logits[top] - normaliser);
    }
}

StopFilter::StopFilter(const ggml_paged_engine_request & request) {
    require_range(request.stop_count, 0, max_stops, "the number of stop strings");
    require_array(static_cast<const void *>(request.stops), request.stop_count, "stops");
    for (int32_t i = 0; i < request.stop_count; ++i) {
        stops_.emplace_back(&required(request.stops[i], "a stop string"));
        require_range(static_cast<int64_t>(stops_.back().size()), 1, max_stop_bytes, "a stop string's length");
    }
}

std::string StopFilter::add(const std::string & piece, bool is_last) {
    held_ += piece;
    size_t certain = held_.size();
    for (const std::string & stop : stops_) {
        certain = std::min(certain, held_.find(stop));
    }
    stopped_ = certain < held_.size();
    for (size_t at = 0; at < certain && !stopped_ && !is_last; ++at) {
        const auto starts_here = [&](const std::string & stop) {
            return stop.compare(0, held_.size() - at, held_, at) == 0;
        };
        certain = std::any_of(stops_.begin(), stops_.end(), starts_here) ? at : certain;
    }
    std::string text = held_.substr(0, certain);
    held_.erase(0, certain);
    return text;
}

} // namespace ggml_paged
