// The entry points of the CPU attention kernel. The build compiles this file once for each instruction set.
#include "cpp/attention/cpu/decode.h"
#include "cpp/attention/cpu/prefill.h"

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

template <typename Kind>
size_t floats_of(const Shape & shape) {
    Arena arena(nullptr);
    const typename Kind::Buffers buffers(shape, arena);
    return arena.used();
}

size_t scratch_floats(const Shape & shape) {
    const size_t decode = floats_of<DecodeTask>(shape);
    const size_t prefill = shape.exact ? floats_of<PrefillTask<true>>(shape) : floats_of<PrefillTask<false>>(shape);
    return decode > prefill ? decode : prefill;
}

void run(const Shape & shape, const Operands & operands, const Task & task, float * scratch, float * states) {
    Arena arena(scratch);
    if (task.query_count * shape.group < prefill_task_rows) {
        DecodeTask(shape, operands, task, arena, states).run();
    } else if (shape.exact) {
        PrefillTask<true>(shape, operands, task, arena, states).run();
    } else {
        PrefillTask<false>(shape, operands, task, arena, states).run();
    }
}

} // namespace

extern const Kernel kernel = {nullptr, dim_multiple, scratch_floats, run, merge_states}; // kernels.cpp names it.

} // namespace ggml_paged::GGML_PAGED_ISA
