// Times and words the line in which a busy server logs its hit rate, its pool's use and its preemptions.
#pragma once

#include "cpp/server/metrics.h"

#include <algorithm>
#include <limits>
#include <sstream>
#include <utility>

namespace ggml_paged {

class StatusLog {
public:
    // The first line counts from `before`.
    StatusLog(double interval_seconds, const ServerStats & before) : interval_(interval_seconds), previous_(before) {}

    // Call this in every step. While the server is busy, it returns true once in each interval.
    // Short pauses, as between an agent's calls, count towards the interval. A long pause starts it again.
    bool is_due(double now, bool is_busy) {
        if (!is_busy) {
            idle_since_ = std::min(idle_since_, now);
            return false;
        }
        if (now - std::exchange(idle_since_, never) >= interval_) {
            start_ = now;
        }
        const bool is_due = now - start_ >= interval_;
        start_ = is_due ? now : start_;
        return is_due;
    }

    // The figures in brackets are those since the previous line.
    std::string line(const ServerStats & now) {
        const int64_t reused = now.cached_tokens - previous_.cached_tokens;
        const int64_t computed = now.prefilled_tokens - previous_.prefilled_tokens;
        std::ostringstream text;
        text.imbue(std::locale::classic());
        text << now.running << " running, " << now.waiting << " waiting; pool " << percent(now.used_blocks, now.blocks)
             << "% used, " << percent(now.cached_blocks(), now.blocks) << "% cached; hit rate "
             << percent(now.cached_tokens, now.cached_tokens + now.prefilled_tokens) << "% (" << reused << " of "
             << reused + computed << " new prompt tokens); preemptions " << now.preemptions << " ("
             << now.preemptions - previous_.preemptions << " new)";
        previous_ = now;
        return text.str();
    }

private:
    static constexpr double never = std::numeric_limits<double>::infinity();

    static int64_t percent(int64_t part, int64_t whole) { return whole > 0 ? (100 * part + whole / 2) / whole : 0; }

    double interval_;
    double start_ = 0;
    double idle_since_ = -never;
    ServerStats previous_;
};

} // namespace ggml_paged
