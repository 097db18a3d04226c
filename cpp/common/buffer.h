// An aligned scratch buffer of floats.
#pragma once

#include "cpp/common/arithmetic.h"

#include <memory>

namespace ggml_paged {

// The floats start on a cache line. They are left uninitialised, so that a page costs nothing until it is used.
class FloatBuffer {
public:
    // The contents are lost if the buffer has to grow.
    void reserve(size_t floats) {
        const size_t lines = ceil_div(floats * sizeof(float), sizeof(Line));
        if (lines > line_count_) {
            lines_.reset(new Line[lines]);
            line_count_ = lines;
        }
    }

    float * data() const { return reinterpret_cast<float *>(lines_.get()); }

private:
    struct alignas(64) Line {
        float floats[16];
    };

    std::unique_ptr<Line[]> lines_;
    size_t line_count_ = 0;
};

} // namespace ggml_paged
