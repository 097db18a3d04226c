#include "cpp/llama/memory/lazy_memory.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/pages.h"
#include "cpp/llama/gpu/on_demand_buffer.h"
#include "cpp/llama/options.h"

#include <ggml-backend-impl.h>
#include <ggml-paged-hooks.h>

#include <cstring>

namespace ggml_paged {
namespace {

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    if (value != 0 || !discard_pages(buffer->context, buffer->size)) {
        std::memset(buffer->context, value, buffer->size);
    }
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
    void * data = map_pages(bytes);
    if (data == nullptr) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(data, bytes);
    buffer->buft = type;
    buffer->iface.clear = clear;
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

void drop_pages(void * data, size_t bytes) {
    const auto address = reinterpret_cast<size_t>(data);
    const size_t skipped = round_up(address, page_bytes()) - address;
    if (bytes > skipped) {
        discard_pages(static_cast<char *>(data) + skipped, (bytes - skipped) / page_bytes() * page_bytes());
    }
}

ggml_backend_buffer_type * hooks::kv_buffer_type(ggml_backend_buffer_type * stock) {
    const Options options = current_options();
    if (options.enabled && stock == ggml_backend_cpu_buffer_type()) {
        return discarded_pages_read_as_zeros ? lazy_buffer_type() : stock;
    }
    return options.enabled && options.on_demand ? on_demand_buffer_type(stock) : stock;
}

} // namespace ggml_paged
