// Counts what the emulator does. With EMULATOR_REPORT set, the totals are printed when the process exits.
#pragma once

#include <cstdint>
#include <string>

namespace emulator {

void count(const std::string & event, int64_t times = 1);

// While this is set, all events count as one kind, so that the other totals are the same with a trial as without.
extern thread_local bool is_in_trial;

} // namespace emulator
