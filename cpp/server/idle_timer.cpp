#include "cpp/server/idle_timer.h"

#include "cpp/common/error.h"

#include <condition_variable>
#include <mutex>

namespace ggml_paged {

struct Countdown {
    using Clock = std::chrono::steady_clock;
    enum class State : uint8_t { busy, counting, expired, reported, stopping };

    void count_down() {
        std::unique_lock lock(mutex);
        while (state != State::stopping) {
            if (state != State::counting) {
                changed.wait(lock);
            } else if (const Clock::time_point end = idle_since + delay; Clock::now() < end) {
                changed.wait_until(lock, end);
            } else {
                state = State::expired;
                is_waking = true;
                lock.unlock();
                try_or_skip(wake);
                lock.lock();
                is_waking = false;
            }
        }
    }

    std::chrono::milliseconds delay{};
    std::function<void()> wake;
    std::mutex mutex;
    std::condition_variable changed;
    State state = State::busy;
    bool is_waking = false;
    Clock::time_point idle_since;
};

IdleTimer::IdleTimer(std::chrono::milliseconds delay, std::function<void()> wake)
    : shared_(std::make_shared<Countdown>()) {
    shared_->delay = delay;
    shared_->wake = std::move(wake);
    thread_ = std::thread([shared = shared_] { shared->count_down(); });
}

// A server that goes to sleep destroys the timer while it holds the lock that `wake` needs, so joining could deadlock.
IdleTimer::~IdleTimer() {
    std::unique_lock lock(shared_->mutex);
    shared_->state = Countdown::State::stopping;
    const bool is_waking = shared_->is_waking;
    lock.unlock();
    shared_->changed.notify_one();
    if (is_waking) {
        thread_.detach();
    } else {
        thread_.join();
    }
}

bool IdleTimer::has_expired(bool is_idle) {
    using State = Countdown::State;
    const std::scoped_lock lock(shared_->mutex);
    State & state = shared_->state;
    if (!is_idle) {
        state = State::busy;
    } else if (state == State::busy) {
        state = State::counting;
        shared_->idle_since = Countdown::Clock::now();
        shared_->changed.notify_one();
    } else if (state == State::expired) {
        state = State::reported;
        return true;
    }
    return false;
}

} // namespace ggml_paged
