// Holds the figures that the server's page shows. The main loop writes them, and the HTTP threads read them.
#pragma once

#include "cpp/server/metrics.h"

#include <algorithm>
#include <deque>
#include <mutex>
#include <optional>

namespace ggml_paged {

// All times come from now_in_seconds().
class Activity {
public:
    static constexpr size_t max_requests = 12;

    // A salted or private request is secret, and leaves nothing here but its task's id.
    struct Request {
        int task = -1;
        bool is_secret = true;
        int32_t prompt_tokens = 0;
        CacheReport cache = {};
        double received = 0;
        std::optional<double> first_token = std::nullopt;
        int32_t new_tokens = 0;
    };

    struct Figures {
        ServerStats stats;
        std::deque<Request> requests; // The latest comes first.
    };

    void on_step(const ServerStats & stats) {
        const std::scoped_lock lock(mutex_);
        figures_.stats = stats;
    }

    void on_prompt(const Request & request) {
        const std::scoped_lock lock(mutex_);
        figures_.requests.push_front(request.is_secret ? Request{request.task} : request);
        if (figures_.requests.size() > max_requests) {
            figures_.requests.pop_back();
        }
    }

    void on_token(int task, double now) {
        const std::scoped_lock lock(mutex_);
        const auto request = std::find_if(figures_.requests.begin(), figures_.requests.end(),
                                          [&](const Request & listed) { return listed.task == task; });
        if (request != figures_.requests.end() && !request->is_secret) {
            request->first_token = request->first_token.value_or(now);
            ++request->new_tokens;
        }
    }

    Figures figures() const {
        const std::scoped_lock lock(mutex_);
        return figures_;
    }

private:
    mutable std::mutex mutex_;
    Figures figures_;
};

} // namespace ggml_paged
