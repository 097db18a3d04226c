// Runs a test for each row of the matmul's table of formats, and prints the names of the instruction sets that it ran.
// With EMULATED_ISA defined, it runs only that set, which is linked in.
#pragma once

#include "../c/check.h"
#include "reference.h"

#include <functional>
#include <iostream>

#ifdef EMULATED_ISA
namespace ggml_paged::EMULATED_ISA {
extern const WeightFormats weight_formats;
}
#endif

namespace ggml_paged::testing {

struct Case {
    const WeightFormats * kernels;
    ggml_type type;
    ggml_backend_buffer_type_t buffer_type;

    bool is_repacked() const { return buffer_type != ggml_backend_cpu_buffer_type(); }

    // ggml repacks only whole groups of 8 rows.
    Weights weights(int64_t blocks, int64_t rows, int64_t matrices = 1) const {
        const int64_t block = std::max(ggml_blck_size(type), min_block_values);
        return {type, buffer_type, blocks * block, is_repacked() ? round_up<int64_t>(rows, 8) : rows, matrices};
    }

    void check(const Weights & weights, const Floats & x, int32_t threads = 1) const {
        const Floats result = multiply(weights, x, kernels, threads);
        const size_t dim = weights.tensor->ne[0];
        const size_t rows = weights.tensor->ne[1];
        CHECK(result.size() == x.size() / dim * rows);
        for (size_t token = 0; token < x.size() / dim; ++token) {
            CHECK(is_product(weights, 0, &x[token * dim], &result[token * rows]));
        }
    }
};

inline void for_each_case(const std::function<void(const Case &)> & visit) {
#ifdef EMULATED_ISA
    const IsaBuild<WeightFormats> builds[] = {{Isa::EMULATED_ISA, &EMULATED_ISA::weight_formats}};
#else
    const auto builds = weight_formats_builds();
#endif
    for (const auto & [isa, formats] : builds) {
        for (const WeightFormat & format : *formats) {
            if (format.type == GGML_TYPE_COUNT) {
                continue;
            }
            if (ggml_backend_buffer_type_t buffer_type =
                    format.is_repacked ? repacking_buffer_type(format.type) : ggml_backend_cpu_buffer_type()) {
                std::cerr << name_of(isa) << " " << ggml_type_name(format.type) << " "
                          << ggml_backend_buft_name(buffer_type) << "\n";
                visit({formats, format.type, buffer_type});
            }
        }
        std::cout << name_of(isa) << "\n";
    }
}

} // namespace ggml_paged::testing
