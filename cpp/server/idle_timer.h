// Tells when llama-server has been idle for a while. An idle server takes no step, so a thread has to wake it.
#pragma once

#include "cpp/common/export.h"
#include "ggml_paged/common.h"

#include <chrono>
#include <functional>
#include <memory>
#include <thread>

namespace ggml_paged {

struct Countdown;

class GGML_PAGED_CLASS_API IdleTimer {
public:
    // The timer's own thread calls `wake` when the server has been idle for `delay`. That call may outlast the timer.
    IdleTimer(std::chrono::milliseconds delay, std::function<void()> wake);
    IdleTimer(const IdleTimer &) = delete;
    IdleTimer & operator=(const IdleTimer &) = delete;
    GGML_PAGED_API ~IdleTimer();

    // Call this in every step. It returns true once in each stretch of idleness, after the delay.
    bool has_expired(bool is_idle);

private:
    std::shared_ptr<Countdown> shared_; // The timer's thread shares this state, because it may outlive the timer.
    std::thread thread_;
};

} // namespace ggml_paged
