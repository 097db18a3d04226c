#include "cpp/llama/memory/kv_blocks.h"

#include "cpp/common/error.h"
#include "cpp/common/pages.h"
#include "cpp/llama/gpu/on_demand_buffer.h"
#include "cpp/llama/gpu/transfers.h"
#include "cpp/llama/memory/lazy_memory.h"

#include <ggml-cpp.h>

#include <algorithm>
#include <cstring>
#include <map>

namespace ggml_paged {
namespace {

// Splits the copies so that neither the source nor the target of any range crosses a block boundary.
std::vector<GpuTransfers::Range> within_blocks(const std::vector<KvBlocks::Copy> & copies, int32_t block_size) {
    std::vector<GpuTransfers::Range> ranges;
    for (KvBlocks::Copy left : copies) {
        while (left.cells > 0) {
            const int32_t cells =
                std::min(left.cells, block_size - std::max(left.from % block_size, left.to % block_size));
            ranges.push_back({left.from, left.to, cells});
            left = {left.from + cells, left.to + cells, left.cells - cells};
        }
    }
    return ranges;
}

ggml_tensor * view_of(ggml_context * context, ggml_tensor * tensor, size_t offset, size_t bytes) {
    const auto values = static_cast<int64_t>(bytes / ggml_type_size(tensor->type)) * ggml_blck_size(tensor->type);
    ggml_tensor * view = ggml_view_1d(context, tensor, values, offset);
    if (ggml_backend_view_init(view) != GGML_STATUS_SUCCESS) {
        fail(GGML_PAGED_OUT_OF_MEMORY, "ggml could not make a view of ", tensor->name);
    }
    return view;
}

} // namespace

KvBlocks::KvBlocks(std::vector<ggml_tensor *> tensors, const std::vector<ggml_tensor *> & transposed,
                   int32_t block_size, size_t coordinate_cells, std::function<void()> wait_for_graphs)
    : tensors_(std::move(tensors)), wait_for_graphs_(std::move(wait_for_graphs)), block_size_(block_size),
      coordinates_(coordinate_cells) {
    std::map<ggml_backend_buffer_t, int32_t> devices;
    std::map<int32_t, std::vector<GpuTransfers::Tensor>> by_device;
    for (ggml_tensor * tensor : tensors_) {
        if (devices.count(tensor->buffer) == 0) { // A context that is only being measured has tensors without data.
            devices[tensor->buffer] =
                tensor->data != nullptr ? cuda_device_of(ggml_backend_buffer_get_type(tensor->buffer)) : -1;
        }
        if (const int32_t device = devices[tensor->buffer]; device >= 0) {
            by_device[device].push_back({{static_cast<char *>(tensor->data), nullptr, tensor->nb[1]}, cell_bytes_});
        } else {
            planes_.push_back({tensor, 0, tensor->nb[1], cell_bytes_});
        }
        cell_bytes_ += tensor->nb[1];
    }
    for (auto & [device, own] : by_device) {
        const auto blocks = static_cast<int32_t>(tensors_[0]->ne[1] / block_size);
        gpus_.push_back(std::make_shared<GpuTransfers>(device, std::move(own), blocks, block_size));
    }
    for (ggml_tensor * tensor : transposed) {
        for (int64_t row = 0; row < tensor->ne[0]; ++row, cell_bytes_ += tensor->nb[0]) {
            planes_.push_back({tensor, row * tensor->ne[1] * tensor->nb[0], tensor->nb[0], cell_bytes_});
        }
    }
}

void KvBlocks::add_copy(std::vector<Copy> & copies, int32_t from, int32_t to) {
    Copy * last = copies.empty() ? nullptr : &copies.back();
    if (last != nullptr && last->from + last->cells == from && last->to + last->cells == to) {
        ++last->cells;
    } else {
        copies.push_back({from, to, 1});
    }
}

const KvBlocks & KvBlocks::none() {
    static const KvBlocks empty({}, {}, 1);
    return empty;
}

bool KvBlocks::contains(const ggml_tensor * tensor) const {
    return std::find(tensors_.begin(), tensors_.end(), tensor) != tensors_.end();
}

std::string KvBlocks::types() const {
    std::string names;
    for (const ggml_tensor * tensor : tensors_) {
        names.append(" ").append(ggml_type_name(tensor->type));
    }
    return names;
}

void KvBlocks::copy(const std::vector<Copy> & copies) const {
    wait_for_graphs_();
    for (const auto & gpu : gpus_) {
        gpu->copy(within_blocks(copies, block_size()));
    }
    const ggml_context_ptr views(ggml_init({2 * ggml_tensor_overhead(), nullptr, true}));
    for (const Copy & copy : copies) {
        for (const auto & [tensor, start, stride, offset] : planes_) {
            ggml_reset(views.get());
            ggml_backend_tensor_copy(view_of(views.get(), tensor, start + copy.from * stride, copy.cells * stride),
                                     view_of(views.get(), tensor, start + copy.to * stride, copy.cells * stride));
        }
        if (has_coordinates()) {
            std::copy_n(&coordinates_[copy.from], copy.cells, &coordinates_[copy.to]);
        }
    }
}

void KvBlocks::read_cells(const std::vector<Copy> & copies, size_t count, char * to) const {
    wait_for_graphs_();
    for (const auto & gpu : gpus_) {
        gpu->read(within_blocks(copies, block_size()), count, to);
    }
    for (const auto & [tensor, start, stride, offset] : planes_) {
        for (const Copy & copy : copies) {
            ggml_backend_tensor_get(tensor, to + count * offset + copy.to * stride, start + copy.from * stride,
                                    copy.cells * stride);
        }
    }
}

void KvBlocks::write_cells(const std::vector<Copy> & copies, size_t count, const char * from) const {
    wait_for_graphs_();
    for (const auto & gpu : gpus_) {
        gpu->write(within_blocks(copies, block_size()), count, from);
    }
    for (const auto & [tensor, start, stride, offset] : planes_) {
        for (const Copy & copy : copies) {
            ggml_backend_tensor_set(tensor, from + count * offset + copy.from * stride, start + copy.to * stride,
                                    copy.cells * stride);
        }
    }
}

void KvBlocks::will_read(const std::vector<int32_t> & blocks) const {
    for (const auto & gpu : gpus_) {
        gpu->will_read(blocks);
    }
}

void KvBlocks::flush() const {
    for (const auto & gpu : gpus_) {
        gpu->flush();
    }
}

void KvBlocks::discard_queued() const noexcept {
    for (const auto & gpu : gpus_) {
        gpu->discard();
    }
}

size_t KvBlocks::block_bytes() const {
    return std::max<size_t>(1, block_size_ * (cell_bytes() + (has_coordinates() ? sizeof(Coordinates) : 0)));
}

void KvBlocks::read(int32_t block, void * to) const {
    const int32_t first = block * block_size();
    read_cells({{first, 0, block_size()}}, block_size_, static_cast<char *>(to));
    if (has_coordinates()) {
        std::memcpy(static_cast<char *>(to) + block_size_ * cell_bytes(), &coordinates_[first],
                    block_size_ * sizeof(Coordinates));
    }
}

void KvBlocks::write(int32_t block, const void * from) const {
    const int32_t first = block * block_size();
    write_cells({{0, first, block_size()}}, block_size_, static_cast<const char *>(from));
    if (has_coordinates()) {
        std::memcpy(&coordinates_[first], static_cast<const char *>(from) + block_size_ * cell_bytes(),
                    block_size_ * sizeof(Coordinates));
    }
}

ggml_paged_swap_params KvBlocks::swap_params() const {
    ggml_paged_swap_params swap;
    ggml_paged_swap_defaults(&swap, sizeof(swap));
    swap.block_bytes = block_bytes();
    swap.user = const_cast<KvBlocks *>(this);
    swap.read = [](void * content, int32_t block, void * to) {
        return try_or_skip([&] { static_cast<KvBlocks *>(content)->read(block, to); });
    };
    swap.write = [](void * content, int32_t block, const void * from) {
        return try_or_skip([&] { static_cast<KvBlocks *>(content)->write(block, from); });
    };
    return swap;
}

void KvBlocks::release_free_pages(const Pool & pool) const {
    for (int32_t first = 0, last = 0; first < pool.blocks(); first = ++last) {
        while (last < pool.blocks() && pool.fill(last) == 0 && !pool.is_pinned(last)) {
            ++last;
        }
        for (const ggml_tensor * tensor : tensors_) {
            if (last > first && ggml_backend_buffer_get_type(tensor->buffer) == lazy_buffer_type()) {
                const size_t bytes = block_size_ * tensor->nb[1];
                drop_pages(static_cast<char *>(tensor->data) + first * bytes, (last - first) * bytes);
            }
        }
    }
}

} // namespace ggml_paged
