// Runs a CUDA launch on one CPU thread, with a fiber for each thread of a thread block.
//
// The schedule is as hostile as CUDA's rules allow, so that a kernel with a race gives a wrong result. Thread blocks,
// warps and lanes run in random order, and a warp runs as far ahead as the barriers let it. Shared memory starts as
// NaN. An asynchronous copy fills its target with NaN at once, and delivers the data only at its wait.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <string>

namespace emulator {

constexpr int warp_size = 32;

// Names the source line of a barrier or a wait. If EMULATOR_OMIT is "FILE:LINE", the call on that line does nothing.
struct Site {
    const char * file;
    int line;
};

// Runs the kernel. Returns a description of the first fault, such as lanes that wait in different places, or else an
// empty string.
std::string run_launch(const std::function<void()> & kernel, int blocks, int threads, size_t shared_bytes);

// The rest of this header is for calls from the running fiber.

struct Position {
    int thread;
    int block;
    int blocks;
    char * shared;
};

extern Position position;

// Waits for all 32 lanes of the warp, and then runs `operation` once on the operands that they passed.
using Lanes = std::array<void *, warp_size>;
void run_in_warp(void (*operation)(const Lanes & operands), void * operands);

bool is_omitted(Site site);

void warp_barrier(Site site);
void block_barrier(Site site);

void start_copy(void * to, const void * from, size_t bytes, bool present);
void commit_copies();
void wait_for_copies(size_t pending, Site site);

// Records a fault unless the range is in shared memory and its address is a multiple of `bytes`.
void check_shared(const void * address, size_t bytes);

enum class Work : uint8_t { mma, mma_in_f16, block_barrier };

// Adds one instruction of this thread's warp to the totals of EMULATOR_REPORT.
void count_in_warp(Work work);

} // namespace emulator
