#include "cpp/llama/memory/kv_blocks.h"

#include "cpp/llama/memory/lazy_memory.h"

#include <algorithm>

namespace ggml_paged {

void KvBlocks::add_copy(std::vector<Copy> & copies, int32_t from, int32_t to) {
    Copy * last = copies.empty() ? nullptr : &copies.back();
    if (last != nullptr && last->from + last->cells == from && last->to + last->cells == to) {
        ++last->cells;
    } else {
        copies.push_back({from, to, 1});
    }
}

bool KvBlocks::contains(const ggml_tensor * tensor) const {
    return std::find(tensors_.begin(), tensors_.end(), tensor) != tensors_.end();
}

void KvBlocks::copy(const Copy & copy) const {
    std::vector<char> bytes;
    const auto copy_within = [&](ggml_tensor * tensor, size_t start, size_t stride) {
        bytes.resize(copy.cells * stride);
        ggml_backend_tensor_get(tensor, bytes.data(), start + copy.from * stride, bytes.size());
        ggml_backend_tensor_set(tensor, bytes.data(), start + copy.to * stride, bytes.size());
    };
    for (ggml_tensor * tensor : tensors_) {
        copy_within(tensor, 0, tensor->nb[1]);
    }
    for (ggml_tensor * tensor : transposed_) {
        for (int64_t row = 0; row < tensor->ne[0]; ++row) {
            copy_within(tensor, row * tensor->ne[1] * tensor->nb[0], tensor->nb[0]);
        }
    }
}

size_t KvBlocks::block_bytes() const {
    size_t bytes = 0;
    for (const ggml_tensor * tensor : tensors_) {
        bytes += block_size_ * tensor->nb[1];
    }
    return bytes;
}

void KvBlocks::read(int32_t block, void * to) const {
    for (const ggml_tensor * tensor : tensors_) {
        const size_t bytes = block_size_ * tensor->nb[1];
        ggml_backend_tensor_get(tensor, to, block * bytes, bytes);
        to = static_cast<char *>(to) + bytes;
    }
}

void KvBlocks::write(int32_t block, const void * from) const {
    for (ggml_tensor * tensor : tensors_) {
        const size_t bytes = block_size_ * tensor->nb[1];
        ggml_backend_tensor_set(tensor, from, block * bytes, bytes);
        from = static_cast<const char *>(from) + bytes;
    }
}

ggml_paged_swap_params KvBlocks::swap_params() const {
    ggml_paged_swap_params swap;
    ggml_paged_swap_defaults(&swap, sizeof(swap));
    swap.block_bytes = block_bytes();
    swap.user = const_cast<KvBlocks *>(this);
    swap.read = [](void * content, int32_t block, void * to) {
        static_cast<KvBlocks *>(content)->read(block, to);
        return true;
    };
    swap.write = [](void * content, int32_t block, const void * from) {
        static_cast<KvBlocks *>(content)->write(block, from);
        return true;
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
