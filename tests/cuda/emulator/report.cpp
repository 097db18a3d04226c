#include "report.h"

#include <cstdio>
#include <cstdlib>
#include <map>
#include <mutex>

namespace emulator {
namespace {

struct Counts {
    std::mutex mutex;
    std::map<std::string, int64_t> totals;
};

Counts & counts() {
    static auto * all = new Counts; // This is never freed, because a GPU may be used during exit.
    return *all;
}

[[gnu::destructor]] void report_counts() {
    for (const auto & [event, total] : counts().totals) {
        std::fprintf(stderr, "emulator: %s: %s\n", event.c_str(), std::to_string(total).c_str());
    }
}

} // namespace

thread_local bool is_in_trial = false;

void count(const std::string & event, int64_t times) {
    static const bool reports = std::getenv("EMULATOR_REPORT") != nullptr;
    if (reports) {
        const std::scoped_lock lock(counts().mutex);
        counts().totals[is_in_trial ? "events of the trial" : event] += times;
    }
}

} // namespace emulator
