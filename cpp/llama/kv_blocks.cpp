#include "cpp/llama/kv_blocks.h"

#include "cpp/llama/lazy_memory.h"

namespace ggml_paged {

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

void KvBlocks::copy(int32_t from_block, int32_t to_block) const {
    std::vector<char> content(block_bytes());
    read(from_block, content.data());
    write(to_block, content.data());
}

void KvBlocks::give_back(const Pool & pool) const {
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
