#include "cpp/engine/output.h"

#include "cpp/common/arguments.h"

namespace ggml_paged {
namespace {

constexpr int32_t max_stops = 64;
constexpr int32_t max_stop_bytes = 1024;

} // namespace

StopFilter::StopFilter(const ggml_paged_engine_request & request, std::vector<std::string> more)
    : stops_(std::move(more)) {
    require_range(request.stop_count, 0, max_stops, "the number of stop strings");
    require_array(static_cast<const void *>(request.stops), request.stop_count, "stops");
    for (int32_t i = 0; i < request.stop_count; ++i) {
        stops_.emplace_back(&required(request.stops[i], "a stop string"));
        require_range(static_cast<int64_t>(stops_.back().size()), 1, max_stop_bytes, "a stop string's length");
    }
    if (request.json_schema != nullptr) {
        stops_.clear(); // Only the end of the JSON ends such an answer.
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
