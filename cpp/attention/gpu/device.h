// Access to CUDA, and ownership of its memory.
#pragma once

#include "cuda/runtime.h"
#include "ggml_paged/common.h"

#include <memory>
#include <string>

namespace ggml_paged::gpu {

// Throws in a build without CUDA.
GGML_PAGED_API const Runtime & runtime();

// For tests/cuda/emulator, which compiles the same runtime for the CPU. Call it before any other use.
GGML_PAGED_API void replace_runtime(const Runtime & runtime);

// Makes a card the thread's current one, while it lives. Throws if there is no such card.
class GGML_PAGED_API OnCard {
public:
    explicit OnCard(int32_t card);
    ~OnCard();

    OnCard(const OnCard &) = delete;
    OnCard & operator=(const OnCard &) = delete;

private:
    int32_t card_;
    int32_t previous_;
};

// Memory on the current card, or pinned on the host. Freeing it waits for the card.
class GGML_PAGED_API Memory {
public:
    enum class Kind : uint8_t { card, pinned };

    explicit Memory(size_t bytes = 0, Kind kind = Kind::card);

    // Does not keep the content.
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

// Through ggml's logger, and only the first time for each text.
void warn_once(const std::string & text) noexcept;

} // namespace ggml_paged::gpu
