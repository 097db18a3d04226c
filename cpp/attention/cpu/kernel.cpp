// The tuned CPU kernel. The build compiles this file once for each instruction set.
#include "cpp/attention/cpu/narrow.h"
#include "cpp/attention/cpu/product.h"
#include "cpp/attention/cpu/wide.h"

#define GGML_PAGED_QUOTE(name) #name
#define GGML_PAGED_NAME_OF(isa) GGML_PAGED_QUOTE(isa)

namespace ggml_paged::GGML_PAGED_ISA {
namespace {

template <typename Kind>
size_t floats_of(const Shape & shape) {
    Arena arena(nullptr);
    const typename Kind::Buffers buffers(shape, arena);
    return arena.used();
}

size_t scratch_floats(const Shape & shape) {
    const size_t narrow = floats_of<NarrowTask>(shape);
    const size_t wide = shape.exact ? floats_of<WideTask<true>>(shape) : floats_of<WideTask<false>>(shape);
    return narrow > wide ? narrow : wide;
}

void run(const Shape & shape, const Operands & operands, const Task & task, float * scratch, float * states) {
    Arena arena(scratch);
    if (task.query_count * shape.group < wide_task_rows) {
        NarrowTask(shape, operands, task, arena, states).run();
    } else if (shape.exact) {
        WideTask<true>(shape, operands, task, arena, states).run();
    } else {
        WideTask<false>(shape, operands, task, arena, states).run();
    }
}

} // namespace

extern const Kernel kernel = {
    GGML_PAGED_NAME_OF(GGML_PAGED_ISA), dim_multiple, scratch_floats, run, fold_states, multiply};

} // namespace ggml_paged::GGML_PAGED_ISA
