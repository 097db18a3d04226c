#include "cpp/common/pages.h"

#include <sys/mman.h>
#include <unistd.h>

namespace ggml_paged {

size_t page_bytes() {
    static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
    return bytes;
}

void * map_pages(size_t bytes) {
    void * data = mmap(nullptr, bytes, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    return data != MAP_FAILED ? data : nullptr;
}

void unmap_pages(void * data, size_t bytes) {
    munmap(data, bytes);
}

bool discard_pages(void * data, size_t bytes) {
    return madvise(data, bytes, MADV_DONTNEED) == 0;
}

} // namespace ggml_paged
