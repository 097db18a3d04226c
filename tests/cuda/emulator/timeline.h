// Emulates time on a GPU: a clock that its work advances, and graphs that are under way until the host waits for them.
#pragma once

#include <ggml.h>

#include <functional>

namespace emulator {

// The emulator's real speed means nothing, so each piece of work is given a cost. The costs are so high that the
// trial keeps to its smallest batches, unless EMULATOR_FAST is set.
void spend(double seconds);
double seconds_spent();

// A stream's work is put off as long as CUDA allows: until the host waits for that stream, or frees memory.
void enqueue(const void * stream, std::function<void()> work);
void finish(const void * stream);
void finish_all();

// A stream holds these tensors until it has finished. Any other use of them meanwhile would race with its work, perhaps
// with no effect on the result, so `require_finished` then ends the process.
void start_using(const void * stream, const ggml_tensor & tensor);
void require_finished(const void * address, const char * user);

} // namespace emulator
