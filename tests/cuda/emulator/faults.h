// Runs the kernels' launches on the timeline, and gives them the faults that EMULATOR_FAULT names:
//
//   wrong           the last result is wrong, but only with more than the 2 heads of the self-check
//   wrong merge     the last result is always wrong, with either kernel
//   crash           the process ends, likewise only with more than 2 heads
//   slow FROM TO    a launch for this many queries takes longer than stock attention
#pragma once

#include "cuda/arguments.h"
#include "timeline.h"

#include <csignal>
#include <cstdlib>
#include <sstream>
#include <string>

namespace emulator {

template <typename Argument>
void after_kernel(const Argument &) {}

inline void after_kernel(const ggml_paged::gpu::Moves & moves) {
    for (int i = 0; i < moves.tensor_count; ++i) {
        require_finished(moves.tensors[i].data, "a copy or a swap");
    }
}

inline void after_kernel(const ggml_paged::gpu::Arguments & a) {
    static const std::string fault = std::getenv("EMULATOR_FAULT") != nullptr ? std::getenv("EMULATOR_FAULT") : "";
    if (fault == "crash" && a.grid.heads > 2) {
        std::raise(SIGKILL);
    }
    if (fault == "wrong merge" || (fault == "wrong" && a.grid.heads > 2)) {
        a.result[a.grid.queries * a.grid.heads * a.v.dim - 1] = 9;
    }
    std::string word;
    int from = 0;
    int to = -1;
    std::istringstream(fault) >> word >> from >> to;
    spend(word == "slow" && a.grid.queries >= from && a.grid.queries <= to ? 0.1 : 0.001);
}

} // namespace emulator
