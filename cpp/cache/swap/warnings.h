// Collects the failures of swapping, the store and snapshots. Each is only a warning, because KV can be computed again.
#pragma once

#include <cstdint>
#include <deque>
#include <string>

namespace ggml_paged {

class Warnings {
public:
    int64_t count() const { return count_; }

    // A warning that repeats the one before it is counted, but not queued.
    void add(const std::string & text) {
        ++count_;
        const std::string warning = text + "; such prefixes are computed again";
        if (queue_.size() < max_queued && warning != (queue_.empty() ? taken_ : queue_.back())) {
            queue_.push_back(warning);
        }
    }

    // Returns the oldest warning, or null if there is none. The string is valid until the next call.
    const char * take() {
        if (queue_.empty()) {
            return nullptr;
        }
        taken_ = std::move(queue_.front());
        queue_.pop_front();
        return taken_.c_str();
    }

private:
    static constexpr size_t max_queued = 16;

    int64_t count_ = 0;
    std::deque<std::string> queue_;
    std::string taken_;
};

} // namespace ggml_paged
