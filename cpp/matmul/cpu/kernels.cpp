#include "cpp/matmul/cpu/kernels.h"

#include "cpp/matmul/tagging.h"

#include <string_view>

namespace ggml_paged {

// kernel.cpp defines `strip_kernels` for each instruction set.
GGML_PAGED_DISPATCH_INT8(KernelTable, strip_kernels)

namespace {

std::optional<WeightFormat> plain_format_of(ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q8_0: return WeightFormat::q8_0;
        case GGML_TYPE_Q4_0: return WeightFormat::q4_0;
        case GGML_TYPE_Q5_0: return WeightFormat::q5_0;
        case GGML_TYPE_IQ4_NL: return WeightFormat::iq4_nl;
        case GGML_TYPE_MXFP4: return WeightFormat::mxfp4;
        case GGML_TYPE_Q4_K: return WeightFormat::q4_k;
        case GGML_TYPE_Q5_K: return WeightFormat::q5_k;
        case GGML_TYPE_Q6_K: return WeightFormat::q6_k;
        case GGML_TYPE_IQ4_XS: return WeightFormat::iq4_xs;
        case GGML_TYPE_F16: return WeightFormat::f16;
        case GGML_TYPE_BF16: return WeightFormat::bf16;
        default: return std::nullopt;
    }
}

std::optional<WeightFormat> repacked_format_of(ggml_type type) {
    switch (type) {
        case GGML_TYPE_Q4_0: return WeightFormat::q4_0_x8;
        case GGML_TYPE_IQ4_NL: return WeightFormat::iq4_nl_x8;
        case GGML_TYPE_MXFP4: return WeightFormat::mxfp4_x8;
        case GGML_TYPE_Q4_K: return WeightFormat::q4_k_x8;
        default: return std::nullopt;
    }
}

} // namespace

KernelTable kernel_table(Int8Isa isa) {
    return strip_kernels_for(isa);
}

std::optional<WeightFormat> format_of(const ggml_tensor & weights) {
    ggml_backend_buffer_t buffer = buffer_of(weights);
    if (buffer == nullptr || weights.data == nullptr ||
        ggml_backend_buffer_get_usage(buffer) != GGML_BACKEND_BUFFER_USAGE_WEIGHTS || weights.ne[1] < min_weight_rows ||
        weights.ne[0] % min_block_values != 0 || weights.nb[0] != ggml_type_size(weights.type) ||
        weights.nb[1] != ggml_row_size(weights.type, weights.ne[0])) {
        return std::nullopt;
    }
    if (ggml_backend_buffer_is_host(buffer)) {
        return plain_format_of(weights.type);
    }
    const bool is_repacked = ggml_backend_buffer_name(buffer) == std::string_view("CPU_REPACK");
    return is_repacked && weights.view_src == nullptr && weights.ne[1] % 8 == 0 ? repacked_format_of(weights.type)
                                                                                : std::nullopt;
}

} // namespace ggml_paged
