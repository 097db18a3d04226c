// Times each slot's request for the latency histograms of /metrics.
#pragma once

#include "cpp/server/metrics.h"

#include <utility>
#include <vector>

namespace ggml_paged {

// All times come from now_in_seconds().
class LatencyRecorder {
public:
    explicit LatencyRecorder(int32_t slots) : requests_(slots) {}

    // Of a request's `n` answers only the first counts as queued, because the others fork from its prompt.
    void on_launch(int32_t slot, double received, bool is_fork) { requests_[slot] = {received, !is_fork, false}; }

    void on_step(int32_t slot, double now) {
        if (std::exchange(requests_[slot].is_queued, false)) {
            histograms_.queue.observe(now - requests_[slot].last_event);
        }
    }

    void on_token(int32_t slot, double now) {
        Progress & request = requests_[slot];
        Histogram & histogram = request.has_token ? histograms_.between_tokens : histograms_.first_token;
        histogram.observe(now - request.last_event);
        request = {now, false, true};
    }

    const Latencies & histograms() const { return histograms_; }

private:
    struct Progress {
        double last_event; // This is the time of the request's arrival, and then of its latest token.
        bool is_queued;
        bool has_token;
    };

    std::vector<Progress> requests_; // [slot]
    Latencies histograms_;
};

} // namespace ggml_paged
