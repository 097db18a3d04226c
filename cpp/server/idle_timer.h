// Tells when llama-server has been idle for a while. An idle server takes no step, so a thread has to wake it.
#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>

namespace ggml_paged {

class IdleTimer {
public:
    // The timer's own thread calls `wake` when the server has been idle for `delay`.
    IdleTimer(std::chrono::milliseconds delay, std::function<void()> wake);
    IdleTimer(const IdleTimer &) = delete;
    IdleTimer & operator=(const IdleTimer &) = delete;
    ~IdleTimer();

    // Call this in every step. It returns true once in each stretch of idleness, after the delay.
    bool has_expired(bool is_idle);

private:
    using Clock = std::chrono::steady_clock;
    enum class State : uint8_t { busy, counting, expired, reported, stopping };

    void count_down();

    std::chrono::milliseconds delay_;
    std::function<void()> wake_;
    std::mutex mutex_;
    std::condition_variable changed_;
    State state_ = State::busy;
    Clock::time_point deadline_;
    std::thread thread_;
};

} // namespace ggml_paged
