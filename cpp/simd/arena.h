// Divides a kernel's scratch memory into buffers that each start on a cache line.
#pragma once

#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// An arena whose memory is null returns null buffers, and serves to measure how many floats they need.
class Arena {
public:
    explicit Arena(float * memory) : memory_(memory) {}

    float * take(size_t floats) {
        float * buffer = memory_ != nullptr ? memory_ + used_ : nullptr;
        used_ += round_up<size_t>(floats, line_floats);
        return buffer;
    }

    Vec * take_vectors(size_t count) { return reinterpret_cast<Vec *>(take(count * lanes)); }
    Group * take_groups(size_t count) { return reinterpret_cast<Group *>(take(count * sizeof(Group) / sizeof(float))); }

    size_t used() const { return used_; }

private:
    float * memory_;
    size_t used_ = 0;
};

} // namespace ggml_paged::GGML_PAGED_ISA
