// All that the rest of the library asks of CUDA. It names no CUDA type, so a build without CUDA needs none.
#pragma once

#include "cuda/arguments.h"

#include <string>

namespace ggml_paged::gpu {

enum class Kernel : uint8_t { tensor, plain };

struct Card {
    std::string name;
    int32_t multiprocessors;
    bool runs_tensor_kernel; // it is sm_80 or later, and so is the code that this build has for it
};

// Failures throw. A call that names no card works on the thread's current one, and `stream` is a cudaStream_t.
class Runtime {
public:
    virtual int32_t cards() const = 0;
    virtual int32_t device_at(const char * pci_bus_id) const = 0;
    virtual int32_t current_device() const = 0;
    virtual void select_card(int32_t card) const = 0;
    virtual Card describe() const = 0;

    virtual void * allocate(size_t bytes) const = 0;
    virtual void * allocate_pinned(size_t bytes) const = 0;
    virtual void release(void * memory) const noexcept = 0;
    virtual void release_pinned(void * memory) const noexcept = 0;

    // Between any two kinds of memory. A source in ordinary host memory is free again on return.
    virtual void copy(void * to, const void * from, size_t bytes, void * stream) const = 0;
    virtual void wait(void * stream) const = 0;

    // These only launch: they neither allocate nor wait, so a CUDA graph can capture them.
    virtual void attend(Kernel kernel, const Arguments & arguments, void * stream) const = 0;
    virtual void move(const Moves & moves, void * stream) const = 0;

    // Reads the memory and nothing more, for the benchmark's ceiling. It may write to the first word.
    virtual void read(void * memory, size_t bytes, void * stream) const = 0;

protected:
    ~Runtime() = default;
};

// Defined by runtime.cu.
const Runtime & compiled_runtime();

} // namespace ggml_paged::gpu
