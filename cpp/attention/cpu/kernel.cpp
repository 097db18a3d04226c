// The tuned CPU kernel. The build compiles this file once for each instruction set.
#include "cpp/attention/cpu/narrow.h"
#include "cpp/attention/cpu/wide.h"

#define GGML_PAGED_QUOTE(name) #name
#define GGML_PAGED_NAME_OF(isa) GGML_PAGED_QUOTE(isa)

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

size_t scratch_floats(const Shape & shape) {
    Arena narrow(nullptr);
    Arena wide(nullptr);
    const NarrowTask::Buffers narrow_buffers(shape, narrow);
    const WideTask::Buffers wide_buffers(shape, wide);
    return narrow.used() > wide.used() ? narrow.used() : wide.used();
}

void run(const Shape & shape, const Operands & operands, const Task & task, float * scratch, float * states) {
    Arena arena(scratch);
    if (task.query_count * shape.group < wide_task_rows) {
        NarrowTask(shape, operands, task, arena, states).run();
    } else {
        WideTask(shape, operands, task, arena, states).run();
    }
}

} // namespace

extern const Kernel kernel = {GGML_PAGED_NAME_OF(GGML_PAGED_ISA), dim_multiple, scratch_floats, run};

} // namespace ggml_paged::GGML_PAGED_ISA
