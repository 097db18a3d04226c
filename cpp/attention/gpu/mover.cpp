#include "cpp/attention/gpu/mover.h"

#include "cpp/common/arithmetic.h"

#include <algorithm>

namespace ggml_paged::gpu {

Mover::Mover(int32_t device, std::vector<PoolTensor> tensors, int32_t block_size)
    : device_(device), tensors_(std::move(tensors)) {
    upload(tensors_);
    launch_.tensors = uploaded_tensors_.as<PoolTensor>();
    launch_.tensor_count = static_cast<int32_t>(tensors_.size());
    launch_.block_size = block_size;
}

void Mover::upload(const std::vector<PoolTensor> & tensors) {
    const DeviceGuard device_guard(device_);
    uploaded_tensors_.reserve(sizeof(PoolTensor) * tensors.size());
    runtime().copy(uploaded_tensors_.as<void>(), tensors.data(), sizeof(PoolTensor) * tensors.size(), nullptr);
    runtime().wait(nullptr);
}

void Mover::pin_host_blocks(int64_t blocks) {
    const auto bytes_of = [&](const PoolTensor & tensor) {
        return round_up<size_t>(tensor.cell_bytes * block_size() * blocks, 16);
    };
    size_t bytes = 0;
    for (const PoolTensor & tensor : tensors_) {
        bytes += bytes_of(tensor);
    }
    const DeviceGuard device_guard(device_);
    host_.reserve(bytes);
    std::vector<PoolTensor> tensors = tensors_;
    char * next = host_.as<char>();
    for (PoolTensor & tensor : tensors) {
        tensor.host = next;
        next += bytes_of(tensor);
    }
    upload(tensors);
    tensors_ = std::move(tensors);
}

void Mover::launch(Moves::Kind kind, const std::vector<Moves::Move> & moves, void * stream) {
    const DeviceGuard device_guard(device_);
    launch_.kind = kind;
    for (size_t first = 0; first < moves.size(); first += Moves::capacity) {
        launch_.count = static_cast<int32_t>(std::min<size_t>(Moves::capacity, moves.size() - first));
        std::copy_n(&moves[first], launch_.count, launch_.list);
        runtime().move(launch_, stream);
    }
}

void Mover::wait(void * stream) const {
    const DeviceGuard device_guard(device_);
    runtime().wait(stream);
}

} // namespace ggml_paged::gpu
