#include "cpp/llama/pool_size.h"

#include "cpp/common/memory.h"

#include <llama-cparams.h>
#include <llama-model.h>

#include <algorithm>
#include <map>
#include <string_view>

namespace ggml_paged {
namespace {

// The operating system counts memory-mapped weights as available memory, though evicting them would ruin the speed.
// Weights that were repacked or read without mmap are already missing from the available memory.
double mapped_weight_bytes(const llama_model & model) {
    double bytes = 0;
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (tensor->buffer != nullptr && std::string_view(ggml_backend_buffer_name(tensor->buffer)) == "CPU_Mapped") {
            bytes += static_cast<double>(ggml_nbytes(tensor));
        }
    }
    return bytes;
}

} // namespace

int64_t tokens_that_fit(const llama_model & model, ggml_type type, int32_t batch_tokens) {
    constexpr double cell_bytes = LLAMA_MAX_SEQ / 8.0 + 32;
    const double value_bytes = static_cast<double>(ggml_type_size(type)) / static_cast<double>(ggml_blck_size(type));
    std::map<ggml_backend_dev_t, double> token_bytes = {{nullptr, cell_bytes}}; // A null device is the host.
    for (int32_t layer = 0; layer < llama_model_n_layer(&model); ++layer) {
        ggml_backend_dev_t device = model.dev_layer(layer);
        token_bytes[ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU ? nullptr : device] +=
            value_bytes * (model.hparams.n_embd_k_gqa(layer) + model.hparams.n_embd_v_gqa(layer));
    }

    double tokens = INT32_MAX;
    for (const auto & [device, bytes] : token_bytes) {
        if (device == nullptr) {
            const double spare = static_cast<double>(available_host_bytes()) - mapped_weight_bytes(model);
            tokens = std::min(tokens, spare / 2 / bytes);
        } else {
            constexpr double headroom = 1 << 30;
            size_t free = 0;
            size_t total = 0;
            ggml_backend_dev_memory(device, &free, &total);
            // Each token also takes 2 * batch_tokens bytes of the f16 mask that a layer on stock attention needs.
            tokens = std::min(tokens, (0.9 * static_cast<double>(free) - headroom) / (bytes + 2.0 * batch_tokens));
        }
    }
    return static_cast<int64_t>(std::max(tokens, 0.0));
}

} // namespace ggml_paged
