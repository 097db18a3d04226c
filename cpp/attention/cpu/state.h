#pragma once

#include "cpp/attention/task.h"

namespace ggml_paged {

// Writes one query's result for the heads of one KV head. `states` is [parts][head of the group], and the parts are
// summed in order, whichever thread computed them.
void write_result(const Shape & shape, const Operands & operands, const Query & query, int32_t kv_head,
                  const float * states, int32_t parts);

} // namespace ggml_paged
