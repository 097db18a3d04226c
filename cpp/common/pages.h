// Virtual memory straight from the operating system, whose pages take no physical memory until they are written.
#pragma once

#include "cpp/common/arithmetic.h"
#include "ggml_paged/common.h"

#include <algorithm>

namespace ggml_paged {

// Only Linux promises that a page reads as zeros after discard_pages.
#ifdef __linux__
constexpr bool discarded_pages_read_as_zeros = true;
#else
constexpr bool discarded_pages_read_as_zeros = false;
#endif

GGML_PAGED_API size_t page_bytes();

// Returns zeroed memory that starts on a page, or null on failure.
GGML_PAGED_API void * map_pages(size_t bytes);
GGML_PAGED_API void unmap_pages(void * data, size_t bytes);

// Gives the physical memory behind mapped pages back to the system, and leaves them mapped. `data` must start on a
// page. Returns false on failure.
GGML_PAGED_API bool discard_pages(void * data, size_t bytes);

struct PageRange {
    char * data;
    size_t bytes;
};

inline PageRange whole_pages_in(void * data, size_t bytes) {
    const auto address = reinterpret_cast<size_t>(data);
    const size_t skipped = std::min(bytes, round_up(address, page_bytes()) - address);
    return {static_cast<char *>(data) + skipped, (bytes - skipped) / page_bytes() * page_bytes()};
}

// Discards the whole pages within a range, if they then read as zeros on this system.
inline void drop_pages(void * data, size_t bytes) {
    if (const PageRange pages = whole_pages_in(data, bytes); discarded_pages_read_as_zeros && pages.bytes > 0) {
        discard_pages(pages.data, pages.bytes);
    }
}

} // namespace ggml_paged
