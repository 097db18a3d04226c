#include "cpp/bench/machine.h"

#include "cpp/common/error.h"
#include "cpp/common/stopwatch.h"
#include "cpp/simd/isa.h"

#include <ggml-cpp.h>

namespace ggml_paged {

GGML_PAGED_DISPATCH(GGML_PAGED_FLOAT_ISAS, Peak, peak)
GGML_PAGED_DISPATCH(GGML_PAGED_INT8_ISAS, MultiplyLoop, byte_peak)

Machine::Machine(ggml_backend_t backend, int32_t threads)
    : backend_(backend), threads_(threads), peak_(*peak_builds().front().code), filler_(size_t{512} << 20, 1) {}

void Machine::flush() const {
    const size_t share = share_of(filler_.size());
    seconds_on_all_threads([&](size_t thread) { return peak_.read(filler_.data() + thread * share, share, 4); });
}

double Machine::flops_per_second() const {
    return operations_per_second(peak_.multiply);
}

double Machine::byte_operations_per_second() const {
    const auto loops = byte_peak_builds();
    return loops.empty() ? 0 : operations_per_second(*loops.front().code);
}

double Machine::operations_per_second(const MultiplyLoop & loop) const {
    constexpr int64_t repeats = 1 << 22;
    const double seconds = seconds_on_all_threads([&](size_t) { return loop.run(repeats, 0.9F); });
    return static_cast<double>(threads_ * repeats * loop.operations_per_repeat) / seconds;
}

double Machine::bytes_per_second(const std::vector<ggml_tensor *> & tensors, size_t streams) const {
    size_t bytes = 0;
    for (const ggml_tensor * tensor : tensors) {
        bytes += threads_ * share_of(ggml_nbytes(tensor));
    }
    flush();
    return static_cast<double>(bytes) / seconds_on_all_threads([&](size_t thread) {
               float all = 0;
               for (const ggml_tensor * tensor : tensors) {
                   const size_t share = share_of(ggml_nbytes(tensor));
                   all += peak_.read(static_cast<const char *>(tensor->data) + thread * share, share, streams);
               }
               return all;
           });
}

size_t Machine::share_of(size_t bytes) const {
    constexpr size_t eight_lines = 512;
    return bytes / threads_ / eight_lines * eight_lines;
}

// The job runs as a node of a graph, so that it gets the same threads as the kernels do.
double Machine::seconds_on_all_threads(Job job) const {
    const size_t bytes = ggml_tensor_overhead() + threads_ * sizeof(float) + GGML_MEM_ALIGN + ggml_graph_overhead();
    const ggml_context_ptr ctx(ggml_init({bytes, nullptr, false}));
    const auto run = [](ggml_tensor * node, int thread, int /*threads*/, void * work) {
        static_cast<float *>(node->data)[thread] = (*static_cast<Job *>(work))(thread);
    };
    ggml_cgraph * graph = ggml_new_graph(ctx.get());
    ggml_build_forward_expand(graph, ggml_custom_4d(ctx.get(), GGML_TYPE_F32, static_cast<int64_t>(threads_), 1, 1, 1,
                                                    nullptr, 0, run, GGML_N_TASKS_MAX, &job));
    const double start = now_in_seconds();
    if (ggml_backend_graph_compute(backend_, graph) != GGML_STATUS_SUCCESS) {
        fail(GGML_PAGED_INTERNAL, "ggml could not run its threads");
    }
    return now_in_seconds() - start;
}

} // namespace ggml_paged
