#include "timeline.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>
#include <vector>

namespace emulator {
namespace {

struct Timeline {
    std::recursive_mutex mutex; // A stream's work runs under this lock, and calls the other functions.
    double seconds = 0;
    std::map<const void *, std::vector<std::function<void()>>> queues; // [stream]
    std::map<const void *, std::map<const char *, size_t>> in_use; // [stream][first byte] This is the number of bytes.
};

Timeline & timeline() {
    static auto * one = new Timeline; // This is never freed, because a GPU may be used during exit.
    return *one;
}

} // namespace

void spend(double seconds) {
    const std::scoped_lock lock(timeline().mutex);
    static const bool is_fast = std::getenv("EMULATOR_FAST") != nullptr;
    timeline().seconds += is_fast ? seconds / 1000 : seconds;
}

double seconds_spent() {
    const std::scoped_lock lock(timeline().mutex);
    return timeline().seconds;
}

void start_using(const void * stream, const ggml_tensor & tensor) {
    const std::scoped_lock lock(timeline().mutex);
    timeline().in_use[stream][static_cast<const char *>(tensor.data)] = ggml_nbytes(&tensor);
}

void enqueue(const void * stream, std::function<void()> work) {
    const std::scoped_lock lock(timeline().mutex);
    timeline().queues[stream].push_back(std::move(work));
}

void finish(const void * stream) {
    const std::scoped_lock lock(timeline().mutex);
    if (const auto queue = timeline().queues.extract(stream)) {
        for (const auto & work : queue.mapped()) {
            work();
        }
    }
    timeline().in_use.erase(stream);
}

void finish_all() {
    const std::scoped_lock lock(timeline().mutex);
    while (!timeline().queues.empty()) {
        finish(timeline().queues.begin()->first);
    }
}

void require_finished(const void * address, const char * user) {
    const std::scoped_lock lock(timeline().mutex);
    for (const auto & [stream, tensors] : timeline().in_use) {
        for (const auto & [first, bytes] : tensors) {
            if (address >= first && address < first + bytes) {
                std::fprintf(stderr, "emulator: %s races with a graph that nobody has waited for\n", user);
                std::abort();
            }
        }
    }
}

} // namespace emulator
