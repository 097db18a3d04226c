// Measures the roofline of this machine: the peak arithmetic and memory bandwidth that a kernel is compared with.
#pragma once

#include "cpp/bench/peak.h"

#include <ggml-backend.h>

#include <functional>
#include <vector>

namespace ggml_paged {

// Measures on the threads of a ggml CPU back end, with the widest vectors that the CPU has.
class Machine {
public:
    Machine(ggml_backend_t backend, int32_t threads);

    // Empties the CPU's caches.
    void flush() const;

    // Measures f32 multiply-adds, and counts each as two operations.
    double flops_per_second() const;

    // Measures multiply-adds of 8-bit integers. Returns 0 on a CPU for which we have no matmul kernel.
    double byte_operations_per_second() const;

    // Measures one read of these tensors from memory, with each thread reading 1, 2, 4 or 8 `streams` at once.
    double bytes_per_second(const std::vector<ggml_tensor *> & tensors, size_t streams) const;

private:
    using Job = std::function<float(size_t thread)>;

    double operations_per_second(const MultiplyLoop & loop) const;
    double seconds_on_all_threads(Job job) const;

    // Returns how many of the `bytes` each thread reads.
    size_t share_of(size_t bytes) const;

    ggml_backend_t backend_;
    size_t threads_;
    const Peak & peak_;
    std::vector<char> filler_;
};

} // namespace ggml_paged
