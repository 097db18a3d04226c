#include "cpp/attention/gpu/device.h"

#include "cpp/common/error.h"

#include <ggml.h>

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

OnCard::OnCard(int32_t card) : card_(card) {
    if (const int32_t cards = runtime().cards(); card < 0 || card >= cards) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the CUDA device is ", card, " but must be from 0 to ", cards - 1);
    }
    previous_ = runtime().current_device();
    runtime().select_card(card);
}

OnCard::~OnCard() {
    if (previous_ != card_) {
        try_or_skip([&] { runtime().select_card(previous_); });
    }
}

Memory::Memory(size_t bytes, Kind kind) : kind_(kind) {
    reserve(bytes);
}

void Memory::reserve(size_t bytes) {
    if (bytes <= bytes_) {
        return;
    }
    if (kind_ == Kind::card) {
        data_ = {runtime().allocate(bytes), [](void * data) { runtime().release(data); }};
    } else {
        data_ = {runtime().allocate_pinned(bytes), [](void * data) { runtime().release_pinned(data); }};
    }
    bytes_ = bytes;
}

void warn_once(const std::string & text) noexcept {
    try_or_skip([&] {
        static std::mutex mutex;
        static std::set<std::string> said;
        if (const std::scoped_lock lock(mutex); !said.insert(text).second) {
            return;
        }
        ggml_log_callback log = nullptr;
        void * data = nullptr;
        ggml_log_get(&log, &data);
        log(GGML_LOG_LEVEL_WARN, ("ggml-paged: " + text + "\n").c_str(), data);
    });
}

} // namespace ggml_paged::gpu
