#include "cpp/llama/memory/lazy_memory.h"

#include "cpp/common/arithmetic.h"
#include "cpp/llama/options.h"

#include <ggml-backend-impl.h>
#include <ggml-paged-hooks.h>

#include <sys/mman.h>
#include <unistd.h>

#include <cstring>

namespace ggml_paged {
namespace {

size_t page_bytes() {
    static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    return bytes;
}

void clear(ggml_backend_buffer_t buffer, uint8_t value) {
    if (value != 0 || madvise(buffer->context, buffer->size, MADV_DONTNEED) != 0) {
        std::memset(buffer->context, value, buffer->size);
    }
}

ggml_backend_buffer_t allocate(ggml_backend_buffer_type_t type, size_t bytes) {
    void * data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (data == MAP_FAILED) {
        return nullptr;
    }
    ggml_backend_buffer_t buffer = ggml_backend_cpu_buffer_from_ptr(data, bytes);
    buffer->buft = type;
    buffer->iface.clear = clear;
    buffer->iface.free_buffer = [](ggml_backend_buffer_t self) { munmap(self->context, self->size); };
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
        madvise(static_cast<char *>(data) + skipped, (bytes - skipped) / page_bytes() * page_bytes(), MADV_DONTNEED);
    }
}

// Only Linux promises zeros after MADV_DONTNEED.
ggml_backend_buffer_type * hooks::kv_buffer_type(ggml_backend_buffer_type * stock) {
#ifdef __linux__
    if (stock == ggml_backend_cpu_buffer_type() && current_options().enabled) {
        return lazy_buffer_type();
    }
#endif
    return stock;
}

} // namespace ggml_paged
