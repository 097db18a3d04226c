#pragma once

#include "cpp/bench/peak.h"

#include <ggml-backend.h>

#include <functional>
#include <vector>

namespace ggml_paged {

// What the threads of a CPU back end can do at best, in the widest vectors that the processor has.
class Machine {
public:
    Machine(ggml_backend_t backend, int32_t threads);

    // Empties the processor's caches.
    void flush() const;

    // In f32 multiply-adds, each counted as two.
    double flops_per_second() const;

    // Of reading these tensors once from memory, with each thread in 1, 2, 4 or 8 `streams`.
    double bytes_per_second(const std::vector<ggml_tensor *> & tensors, size_t streams) const;

private:
    using Job = std::function<float(size_t thread)>;

    double seconds_on_all_threads(Job job) const;

    // Each thread's share of so many bytes.
    size_t share_of(size_t bytes) const;

    ggml_backend_t backend_;
    size_t threads_;
    const Peak & peak_;
    std::vector<char> filler_;
};

} // namespace ggml_paged
