// Asks ggml-cpu which of its extra buffer types, such as the one that repacks, would take some weights.
#pragma once

#include <ggml-backend.h>
#include <ggml-cpp.h>

#include <vector>

namespace ggml_paged {

// Returns the buffer types in which the CPU supports a matmul of such weights, in llama.cpp's order of preference. With
// `experts`, the matmul is a MUL_MAT_ID.
//
// ggml_backend_dev_supports_op looks at the buffer that the weights are in, so the question is asked of a dummy tensor
// in an empty buffer.
inline std::vector<ggml_backend_buffer_type_t> extra_buffer_types_for(ggml_type type, int64_t dim, int64_t rows,
                                                                      int64_t experts = 0) {
    constexpr int64_t tokens = 512;
    const ggml_context_ptr context(ggml_init({4 * ggml_tensor_overhead(), nullptr, true}));
    ggml_context * ctx = context.get();
    ggml_tensor * weights = ggml_new_tensor_3d(ctx, type, dim, rows, experts > 0 ? experts : 1);
    const ggml_tensor * node =
        experts > 0 ? ggml_mul_mat_id(ctx, weights, ggml_new_tensor_3d(ctx, GGML_TYPE_F32, dim, 1, tokens),
                                      ggml_new_tensor_2d(ctx, GGML_TYPE_I32, 1, tokens))
                    : ggml_mul_mat(ctx, weights, ggml_new_tensor_2d(ctx, GGML_TYPE_F32, dim, tokens));

    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    const auto extra_types = reinterpret_cast<ggml_backend_dev_get_extra_bufts_t>(
        ggml_backend_reg_get_proc_address(ggml_backend_dev_backend_reg(cpu), "ggml_backend_dev_get_extra_bufts"));
    std::vector<ggml_backend_buffer_type_t> supported;
    for (ggml_backend_buffer_type_t * buffer_type = extra_types(cpu); *buffer_type != nullptr; ++buffer_type) {
        const ggml_backend_buffer_ptr empty(ggml_backend_buft_alloc_buffer(*buffer_type, 0));
        weights->buffer = empty.get();
        if (ggml_backend_dev_supports_op(cpu, node)) {
            supported.push_back(*buffer_type);
        }
    }
    return supported;
}

} // namespace ggml_paged
