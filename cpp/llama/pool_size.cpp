#include "cpp/llama/pool_size.h"

#include "cpp/common/host/share.h"
#include "cpp/versions/library.h"

#include <llama-context.h>
#include <llama-cparams.h>
#include <llama-memory.h>
#include <llama-model.h>

#include <algorithm>
#include <map>
#include <set>
#include <string_view>
#include <thread>

namespace ggml_paged {
namespace {

// Returns the buffer type's device, or null for host memory, which includes a GPU's pinned buffers.
ggml_backend_dev_t device_of(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    const bool is_host = device == nullptr || ggml_backend_buft_is_host(type) ||
                         ggml_backend_dev_type(device) == GGML_BACKEND_DEVICE_TYPE_CPU;
    return is_host ? nullptr : device;
}

struct WeightBytes {
    int64_t mapped = 0;                              // Replicas share the weights that are memory-mapped.
    std::map<ggml_backend_dev_t, int64_t> allocated; // Each replica has its own copy of the other weights.
    bool are_loaded = true;                          // False if the model is only measured, and takes no memory yet.
};

WeightBytes weight_bytes(const std::set<const llama_model *> & models) {
    WeightBytes bytes;
    for (const llama_model * model : models) {
        bytes.are_loaded = !by_version::is_only_measured(*model);
        for (const auto & [name, tensor] : model->tensors_by_name) {
            if (tensor->buffer == nullptr) {
                continue;
            }
            const auto size = static_cast<int64_t>(ggml_nbytes(tensor));
            // A model that is only measured maps nothing. Loading it would map the weights in plain host buffers.
            if (bytes.are_loaded ? std::string_view(ggml_backend_buffer_name(tensor->buffer)) == "CPU_Mapped"
                                 : ggml_backend_buffer_is_host(tensor->buffer)) {
                bytes.mapped += size;
            } else {
                bytes.allocated[device_of(ggml_backend_buffer_get_type(tensor->buffer))] += size;
            }
        }
    }
    return bytes;
}

// Returns the host memory that the weights leave to this replica. The operating system counts mapped weights as
// available memory, though evicting them would ruin the speed.
int64_t spare_host_bytes(WeightBytes weights) {
    const int64_t own = weights.allocated[nullptr];
    return (host_memory_bytes(weights.are_loaded ? own : 0) - weights.mapped) / replica_count() - own;
}

double spare_device_bytes(WeightBytes weights, ggml_backend_dev_t device) {
    constexpr double headroom = 1 << 30;
    size_t free = 0;
    size_t total = 0;
    ggml_backend_dev_memory(device, &free, &total);
    const auto own = static_cast<double>(weights.allocated[device]);
    const double free_once_loaded = static_cast<double>(free) - (weights.are_loaded ? 0 : own);
    return (0.9 * free_once_loaded + own) / replica_count() - own - headroom;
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

    const WeightBytes weights = weight_bytes({&model});
    double tokens = INT32_MAX;
    for (const auto & [device, bytes] : token_bytes) {
        if (device == nullptr) {
            tokens = std::min(tokens, static_cast<double>(spare_host_bytes(weights)) / 2 / bytes);
        } else {
            // Each token also takes 2 * batch_tokens bytes of the f16 mask that a layer on stock attention needs.
            tokens = std::min(tokens, spare_device_bytes(weights, device) / (bytes + 2.0 * batch_tokens));
        }
    }
    return static_cast<int64_t>(std::max(tokens, 0.0));
}

// A pool's memory is committed only as it fills, so it still counts as available and must be subtracted.
int64_t room_for_swap(const std::vector<llama_context *> & contexts) {
    std::set<const llama_model *> models;
    int64_t pool_bytes = 0;
    for (const llama_context * context : contexts) {
        models.insert(&context->get_model());
        if (const llama_memory_i * memory = context->get_memory()) {
            for (const auto & [type, size] : memory->memory_breakdown()) {
                pool_bytes += device_of(type) == nullptr ? static_cast<int64_t>(size) : 0;
            }
        }
    }
    return std::max<int64_t>(spare_host_bytes(weight_bytes(models)) - pool_bytes, 0) / 2;
}

void pause_for_memory() {
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
}

} // namespace ggml_paged
