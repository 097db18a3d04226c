// Gives access to CUDA's runtime, and wraps the current device and device memory in RAII classes.
#pragma once

#include "cpp/common/export.h"
#include "cuda/runtime.h"
#include "ggml_paged/common.h"

#include <memory>
#include <string>

namespace ggml_paged::gpu {

// Returns CUDA's runtime or its replacement. Throws if the build has no CUDA and nothing has replaced it.
GGML_PAGED_API const Runtime & runtime();

// Lets tests/cuda/emulator install its CPU build of the same runtime. Call this before anything uses the runtime.
GGML_PAGED_API void replace_runtime(const Runtime & runtime);

GGML_PAGED_API DeviceInfo describe(int32_t device);

// Makes a GPU the thread's current device until the guard is destroyed. Throws if there is no such GPU.
class GGML_PAGED_CLASS_API DeviceGuard {
public:
    explicit DeviceGuard(int32_t device);
    ~DeviceGuard();

    DeviceGuard(const DeviceGuard &) = delete;
    DeviceGuard & operator=(const DeviceGuard &) = delete;

private:
    int32_t device_;
    int32_t previous_;
};

// Owns memory on the current device, or pinned host memory. Freeing the memory waits for the GPU.
class GGML_PAGED_CLASS_API Memory {
public:
    enum class Kind : uint8_t { device, pinned };

    explicit Memory(size_t bytes = 0, Kind kind = Kind::device);

    // Grows the memory to at least `bytes`. Growing discards the contents.
    void reserve(size_t bytes);

    template <typename T>
    T * as() const {
        return static_cast<T *>(data_.get());
    }

private:
    std::unique_ptr<void, void (*)(void *)> data_{nullptr, nullptr};
    size_t bytes_ = 0;
    Kind kind_;
};

// Logs a warning through ggml's logger, but only the first time for each text.
GGML_PAGED_API void warn_once(const std::string & text) noexcept;

} // namespace ggml_paged::gpu
