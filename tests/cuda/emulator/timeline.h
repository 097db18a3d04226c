// Emulates time on a GPU: a clock that its work advances, and graphs that are under way until the host waits for them.
#pragma once

#include <ggml.h>

namespace emulator {

// The emulator's real speed means nothing, so each piece of work is given a cost.
void spend(double seconds);
double seconds_spent();

// A graph is computed at once, but its stream holds these tensors until it is synchronised. On a GPU, any other use
// of them meanwhile would race with the graph, so `require_finished` then ends the process.
void start_using(const void * stream, const ggml_tensor & tensor);
void finish(const void * stream);
void require_finished(const void * address, const char * user);

} // namespace emulator
