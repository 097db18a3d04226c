#include "cpp/llama/memory/lazy_memory.h"

#include "cpp/common/pages.h"
#include "cpp/llama/gpu/on_demand_buffer.h"
#include "cpp/llama/options.h"

#include <ggml-backend-impl.h>
#include <ggml-paged-hooks.h>

#include <cstring>

namespace ggml_paged {
namespace {

// Does what memset does, but zeroes whole pages by discarding them.
void fill(void * data, uint8_t value, size_t bytes) {
    const PageRange pages = whole_pages_in(data, bytes);
    if (value != 0 || pages.bytes == 0 || !discard_pages(pages.data, pages.bytes)) {
        std::memset(data, value, bytes);
        return;
    }
    const size_t head = pages.data - static_cast<char *>(data);
    std::memset(data, 0, head);
    std::memset(pages.data + pages.bytes, 0, bytes - head - pages.bytes);
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
    void * data = map_pages(bytes);
    if (data == nullptr) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(data, bytes);
    buffer->buft = type;
    buffer->iface.clear = [](ggml_backend_buffer_t self, uint8_t value) { fill(self->context, value, self->size); };
    buffer->iface.memset_tensor = [](ggml_backend_buffer_t, ggml_tensor * tensor, uint8_t value, size_t offset,
                                     size_t size) { fill(static_cast<char *>(tensor->data) + offset, value, size); };
    buffer->iface.free_buffer = [](ggml_backend_buffer_t self) { unmap_pages(self->context, self->size); };
    return buffer;
}

} // namespace

ggml_backend_buffer_type_t lazy_buffer_type() {
    static ggml_backend_buffer_type type = [] {
        ggml_backend_buffer_type lazy = *ggml_backend_cpu_buffer_type();
        lazy.iface.alloc_buffer = allocate;
        return lazy;
    }();
    return &type;
}

ggml_backend_buffer_type * hooks::lazy_if_on_cpu(ggml_backend_buffer_type * stock) {
    const bool is_on_cpu = stock == ggml_backend_cpu_buffer_type();
    return discarded_pages_read_as_zeros && is_on_cpu && current_options().enabled ? lazy_buffer_type() : stock;
}

ggml_backend_buffer_type * hooks::kv_buffer_type(ggml_backend_buffer_type * stock) {
    if (stock == ggml_backend_cpu_buffer_type()) {
        return lazy_if_on_cpu(stock);
    }
    const Options options = current_options();
    return options.enabled && options.on_demand ? on_demand_buffer_type(stock) : stock;
}

// A small range is left alone, because llama.cpp also resets the short-lived copy that it makes of a batch's cells.
void hooks::release_zeros(void * data, size_t bytes) {
    constexpr size_t min_bytes = size_t{32} << 10;
    if (bytes >= min_bytes && current_options().enabled) {
        drop_pages(data, bytes);
    }
}

} // namespace ggml_paged
