#include "cpp/common/pages.h"

#include "cpp/common/windows/api.h"

namespace ggml_paged {

size_t page_bytes() {
    SYSTEM_INFO info;
    GetSystemInfo(&info);
    return info.dwPageSize;
}

void * map_pages(size_t bytes) {
    return VirtualAlloc(nullptr, bytes, MEM_RESERVE | MEM_COMMIT, PAGE_READWRITE);
}

void unmap_pages(void * data, size_t /*bytes*/) {
    VirtualFree(data, 0, MEM_RELEASE);
}

bool discard_pages(void * data, size_t bytes) {
    return VirtualAlloc(data, bytes, MEM_RESET, PAGE_READWRITE) != nullptr;
}

} // namespace ggml_paged
