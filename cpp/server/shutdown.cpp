#include "cpp/server/shutdown.h"

#include "cpp/common/event.h"

#include <atomic>
#include <chrono>
#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <mutex>
#include <thread>

namespace ggml_paged {
namespace {

enum class Stage : uint8_t { serving, finishing, finished };

constexpr std::chrono::milliseconds poll_interval{50};

// Once the store is written, clients have this long to read their last answers.
constexpr std::chrono::seconds grace{5};

std::atomic<const Event *> signalled{nullptr};
std::atomic<const std::function<void(int)> *> stop_main_loop{nullptr};
std::atomic<Stage> stage{Stage::serving};
std::mutex leaving_main_loop; // This lock keeps the main loop's stop function alive while it is called.

[[noreturn]] void act_on_signal() {
    signalled.load()->wait();
    for (; stage == Stage::serving; std::this_thread::sleep_for(poll_interval)) {
        if (const std::scoped_lock lock(leaving_main_loop); stage == Stage::serving) {
            (*stop_main_loop)(SIGTERM);
        }
    }
    while (stage != Stage::finished) {
        std::this_thread::sleep_for(poll_interval);
    }
    std::this_thread::sleep_for(grace);
    std::fputs("ggml-paged: exiting without waiting for the clients that are still connected\n", stderr);
    std::_Exit(0);
}

} // namespace

void take_over_signals() {
    stage = Stage::serving;
    if (signalled == nullptr) {
        static const Event event;
        signalled = &event;
        std::thread(act_on_signal).detach();
    }
}

// A second Ctrl-C ends the process at once, as in stock. A second SIGTERM does not, because a signal to a whole process
// group often arrives twice.
bool defer_signal(int signal, const std::function<void(int)> & stop) {
    static std::atomic<bool> was_interrupted{false};
    if (signalled == nullptr) {
        return false;
    }
    if (signal == SIGINT && was_interrupted.exchange(true)) {
        std::_Exit(1);
    }
    if (stop_main_loop.exchange(&stop) == nullptr) {
        signalled.load()->set();
    }
    return true;
}

void after_main_loop(const std::function<void()> & finish) {
    {
        const std::scoped_lock lock(leaving_main_loop);
        stage = Stage::finishing;
    }
    finish();
    stage = Stage::finished;
}

bool has_stopped() {
    return signalled != nullptr && stage != Stage::serving;
}

} // namespace ggml_paged
