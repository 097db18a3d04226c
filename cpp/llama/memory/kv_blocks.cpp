#include "cpp/llama/memory/kv_blocks.h"

#include "cpp/llama/memory/lazy_memory.h"

#include <algorithm>
#include <cstring>

namespace ggml_paged {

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

// A plane is a part of a tensor that has `stride` bytes for each cell, from the offset `start` on. This calls
// visit(tensor, start, stride) for each plane.
template <typename Visit>
void KvBlocks::for_each_plane(const Visit & visit) const {
    for (ggml_tensor * tensor : tensors_) {
        visit(tensor, 0, tensor->nb[1]);
    }
    for (ggml_tensor * tensor : transposed_) {
        for (int64_t row = 0; row < tensor->ne[0]; ++row) {
            visit(tensor, row * tensor->ne[1] * tensor->nb[0], tensor->nb[0]);
        }
    }
}

void KvBlocks::copy(const Copy & copy) const {
    std::vector<char> bytes;
    for_each_plane([&](ggml_tensor * tensor, size_t start, size_t stride) {
        bytes.resize(copy.cells * stride);
        ggml_backend_tensor_get(tensor, bytes.data(), start + copy.from * stride, bytes.size());
        ggml_backend_tensor_set(tensor, bytes.data(), start + copy.to * stride, bytes.size());
    });
    if (has_coordinates()) {
        std::copy_n(&coordinates_[copy.from], copy.cells, &coordinates_[copy.to]);
    }
}

size_t KvBlocks::cell_bytes() const {
    size_t bytes = 0;
    for_each_plane([&](ggml_tensor *, size_t, size_t stride) { bytes += stride; });
    return bytes;
}

void KvBlocks::read_cells(const std::vector<Copy> & copies, size_t count, char * to) const {
    for_each_plane([&](ggml_tensor * tensor, size_t start, size_t stride) {
        for (const Copy & copy : copies) {
            ggml_backend_tensor_get(tensor, to + copy.to * stride, start + copy.from * stride, copy.cells * stride);
        }
        to += count * stride;
    });
}

void KvBlocks::write_cells(const std::vector<Copy> & copies, size_t count, const char * from) const {
    for_each_plane([&](ggml_tensor * tensor, size_t start, size_t stride) {
        for (const Copy & copy : copies) {
            ggml_backend_tensor_set(tensor, from + copy.from * stride, start + copy.to * stride, copy.cells * stride);
        }
        from += count * stride;
    });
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
