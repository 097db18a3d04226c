// Defines a ggml buffer on a CUDA GPU that reserves addresses, and has memory only behind the pages that are mapped.
#pragma once

#include "cpp/attention/gpu/device.h"

#include <ggml-backend.h>

#include <memory>
#include <mutex>
#include <vector>

namespace ggml_paged {

// Returns the CUDA device whose own memory this buffer type allocates, or -1 if there is none.
int32_t cuda_device_of(ggml_backend_buffer_type_t type);

// Returns a buffer type that allocates OnDemandBuffers, or `stock` itself unless its device is a CUDA GPU with virtual
// memory. The buffers report `stock` as their type, so that ggml-cuda computes on them.
ggml_backend_buffer_type_t on_demand_buffer_type(ggml_backend_buffer_type_t stock);

// Undoes on_demand_buffer_type, whose type shows only on the empty buffers of a context that is just being measured.
ggml_backend_buffer_type_t stock_buffer_type(ggml_backend_buffer_type_t type);

// To ggml's tensor reads and writes, an unmapped page is zeros and ignores writes, but a kernel that touches it faults.
// A page is zeroed as it is mapped, because stock attention reads unused cells. All methods are thread-safe.
class OnDemandBuffer {
public:
    struct Span {
        size_t offset;
        size_t bytes;
    };

    // Returns the buffers that this thread has allocated since the last call, and that still exist.
    static std::vector<std::shared_ptr<OnDemandBuffer>> take_new();

    OnDemandBuffer(int32_t device, size_t bytes);
    OnDemandBuffer(const OnDemandBuffer &) = delete;
    OnDemandBuffer & operator=(const OnDemandBuffer &) = delete;
    ~OnDemandBuffer();

    char * data() const { return data_; }
    bool contains(const void * address) const { return address >= data_ && address < data_ + reserved_bytes(); }
    size_t mapped_bytes() const;

    // Throws unless the GPU could map the rest of the buffer now.
    void require_room() const;

    // Returns false if the GPU has too little memory. The pages that were mapped by then stay mapped.
    bool try_map(const std::vector<Span> & spans);
    void map_all();

    // Unmaps every page outside `spans`. No kernel may be using those pages.
    void unmap_all_but(const std::vector<Span> & spans);

    void read(const char * from, char * to, size_t bytes) const;
    void write(char * to, const char * from, size_t bytes);
    void fill(char * to, uint8_t value, size_t bytes);

private:
    enum class PageState : uint8_t { unmapped, mapped };

    size_t reserved_bytes() const { return pages_.size() * page_bytes_; }
    char * address_of(size_t page) const { return data_ + page * page_bytes_; }
    std::vector<size_t> pages_in(const std::vector<Span> & spans, PageState state) const;
    bool try_map_page(size_t page);

    template <typename Visit>
    void for_each_mapped(const char * first, size_t bytes, const Visit & visit) const;

    int32_t device_;
    const gpu::VirtualMemory * memory_;
    size_t page_bytes_;
    char * data_;

    mutable std::mutex mutex_;
    std::vector<PageState> pages_;
};

} // namespace ggml_paged
