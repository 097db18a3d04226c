#include "cpp/server/idle_timer.h"

#include "cpp/common/error.h"

namespace ggml_paged {

IdleTimer::IdleTimer(std::chrono::milliseconds delay, std::function<void()> wake)
    : delay_(delay), wake_(std::move(wake)), thread_([this] { count_down(); }) {}

IdleTimer::~IdleTimer() {
    {
        const std::scoped_lock lock(mutex_);
        state_ = State::stopping;
    }
    changed_.notify_one();
    thread_.join();
}

bool IdleTimer::has_expired(bool is_idle) {
    const std::scoped_lock lock(mutex_);
    if (!is_idle) {
        state_ = State::busy;
    } else if (state_ == State::busy) {
        state_ = State::counting;
        deadline_ = Clock::now() + delay_;
        changed_.notify_one();
    } else if (state_ == State::expired) {
        state_ = State::reported;
        return true;
    }
    return false;
}

void IdleTimer::count_down() {
    std::unique_lock lock(mutex_);
    while (state_ != State::stopping) {
        if (state_ != State::counting) {
            changed_.wait(lock);
        } else if (Clock::now() < deadline_) {
            changed_.wait_until(lock, Clock::time_point(deadline_));
        } else {
            state_ = State::expired;
            lock.unlock();
            try_or_skip(wake_);
            lock.lock();
        }
    }
}

} // namespace ggml_paged
