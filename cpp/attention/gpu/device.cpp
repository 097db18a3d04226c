#include "cpp/attention/gpu/device.h"

#include "cpp/common/error.h"

#include <ggml.h>

#include <map>
#include <mutex>
#include <set>

namespace ggml_paged::gpu {
namespace {

const Runtime * replacement = nullptr;

} // namespace

const Runtime & runtime() {
    if (replacement != nullptr) {
        return *replacement;
    }
#ifdef GGML_PAGED_HAS_CUDA
    return compiled_runtime();
#else
    fail(GGML_PAGED_UNSUPPORTED, "this build of ggml-paged has no CUDA: build it with -DGGML_CUDA=ON");
#endif
}

void replace_runtime(const Runtime & runtime) {
    replacement = &runtime;
}

// Caches each GPU's description, because asking CUDA takes a millisecond and llama.cpp makes a plan with each graph.
DeviceInfo describe(int32_t device) {
    static std::mutex mutex;
    static std::map<int32_t, DeviceInfo> known;
    const std::scoped_lock lock(mutex);
    if (known.count(device) == 0) {
        const DeviceGuard device_guard(device);
        known.emplace(device, runtime().describe());
    }
    return known.at(device);
}

DeviceGuard::DeviceGuard(int32_t device) : device_(device) {
    if (const int32_t count = runtime().device_count(); device < 0 || device >= count) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the CUDA device is ", device, " but must be from 0 to ", count - 1);
    }
    previous_ = runtime().current_device();
    runtime().set_device(device);
}

DeviceGuard::~DeviceGuard() {
    if (previous_ != device_) {
        try_or_skip([&] { runtime().set_device(previous_); });
    }
}

Memory::Memory(size_t bytes, Kind kind) : kind_(kind) {
    reserve(bytes);
}

void Memory::reserve(size_t bytes) {
    if (bytes <= bytes_) {
        return;
    }
    if (kind_ == Kind::device) {
        data_ = {runtime().allocate(bytes), [](void * data) { runtime().release(data); }};
    } else {
        data_ = {runtime().allocate_pinned(bytes), [](void * data) { runtime().release_pinned(data); }};
    }
    bytes_ = bytes;
}

void warn_once(const std::string & text) noexcept {
    try_or_skip([&] {
        static std::mutex mutex;
        static std::set<std::string> logged;
        if (const std::scoped_lock lock(mutex); !logged.insert(text).second) {
            return;
        }
        ggml_log_callback log = nullptr;
        void * data = nullptr;
        ggml_log_get(&log, &data);
        log(GGML_LOG_LEVEL_WARN, ("ggml-paged: " + text + "\n").c_str(), data);
    });
}

} // namespace ggml_paged::gpu
