// Spreads the prefetches for later strips evenly over the work on this one.
#pragma once

#include "cpp/matmul/cpu/kernel.h"
#include "cpp/simd/vector.h"

namespace ggml_paged::GGML_PAGED_ISA {

// Prefetches a strip's lookahead in `parts` equal parts, of a cache line or less in each stream.
class WeightPrefetcher {
public:
    WeightPrefetcher(const Strip & strip, size_t vectors, size_t parts)
        : at_(strip.lookahead.from), stride_(strip.lookahead.stream_stride),
          step_(ceil_div(vectors * lanes * strip.row_bytes / prefetch_streams, parts)) {}

    GGML_PAGED_INLINE void next_part() {
        GGML_PAGED_UNROLL
        for (size_t i = 0; i < prefetch_streams; ++i) {
            GGML_PAGED_PREFETCH_TO_L2(at_ + i * stride_);
        }
        at_ += step_;
    }

    // Unpacking a vector of rows takes this many parts for each 32 values, or for each block if it has fewer.
    template <typename F>
    static constexpr size_t unpacking_parts =
        ceil_div(lanes * F::bytes / (F::blocks * F::Scheme::prefetch_points), prefetch_streams * line_bytes);

    // Prefetches the parts that are due when this group of a block has been unpacked.
    template <typename F>
    GGML_PAGED_INLINE void unpacked(size_t group) {
        if (group % (F::Scheme::groups / F::Scheme::prefetch_points) == 0) {
            GGML_PAGED_UNROLL
            for (size_t i = 0; i < unpacking_parts<F>; ++i) {
                next_part();
            }
        }
    }

private:
    const char * at_;
    size_t stride_;
    size_t step_;
};

} // namespace ggml_paged::GGML_PAGED_ISA
