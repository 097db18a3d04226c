// Runs a CUDA launch on one thread of the CPU, with a fiber for each of a block's threads.
//
// It is as unkind as the rules allow, so that a kernel which leans on luck gives a wrong result: blocks, warps and
// lanes take their turns in random order, a warp runs as far ahead as the barriers let it, shared memory starts as NaN,
// and an asynchronous copy spoils its target at once but lands only at its wait.
#pragma once

#include <array>
#include <cstddef>
#include <functional>
#include <string>

namespace twin {

constexpr int warp_size = 32;

// Where a barrier or a wait stands. If EMULATOR_OMIT is "FILE:LINE", that one does nothing.
struct Site {
    const char * file;
    int line;
};

// Returns the fault, such as lanes that wait in different places, or else nothing.
std::string run_launch(const std::function<void()> & kernel, int blocks, int threads, size_t shared_bytes);

// The rest is for the running fiber.

struct Position {
    int thread;
    int block;
    int blocks;
    char * shared;
};

extern Position position;

// Once all 32 lanes have come, `operation` runs once, on what each of them passed.
using Lanes = std::array<void *, warp_size>;
void meet_warp(void (*operation)(const Lanes & operands), void * operands);

bool is_omitted(Site site);

void warp_barrier(Site site);
void block_barrier(Site site);

void start_copy(void * to, const void * from, size_t bytes, bool present);
void commit_copies();
void wait_for_copies(size_t pending, Site site);

// Faults unless the bytes are in shared memory, and aligned to their number.
void check_shared(const void * address, size_t bytes);

} // namespace twin
