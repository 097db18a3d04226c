// An aligned scratch buffer of floats.
#pragma once

#include "cpp/common/arithmetic.h"

#include <memory>

namespace ggml_paged {

// The floats start on a cache line. They are left uninitialised, so that a page costs nothing until it is used.
//
// The buffer aligns them itself. Before version 2.38, glibc does not reuse a freed aligned allocation for another of
// the same size, so a buffer for each new graph would make the heap grow without bound.
class FloatBuffer {
public:
    // The contents are lost if the buffer has to grow.
    void reserve(size_t floats) {
        const size_t bytes = round_up(floats * sizeof(float), line_bytes);
        if (bytes > bytes_) {
            storage_.reset(new float[(bytes + line_bytes) / sizeof(float)]);
            bytes_ = bytes;
        }
    }

    float * data() const {
        const auto address = reinterpret_cast<size_t>(storage_.get());
        return storage_.get() + (round_up(address, line_bytes) - address) / sizeof(float);
    }

private:
    static constexpr size_t line_bytes = 64;

    std::unique_ptr<float[]> storage_;
    size_t bytes_ = 0;
};

} // namespace ggml_paged
