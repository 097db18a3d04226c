#pragma once

#include "cpp/attention/task.h"

namespace ggml_paged {

// Merges the softmax states of a task's `parts`, which lie `part_floats` apart, and writes its rows of the result.
// The parts are summed in order, whichever thread computed them.
void write_result(const Shape & shape, const Operands & operands, const Task & task, const float * states,
                  int32_t parts, size_t part_floats);

} // namespace ggml_paged
