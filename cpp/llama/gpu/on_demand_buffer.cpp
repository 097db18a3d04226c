#include "cpp/llama/gpu/on_demand_buffer.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "ggml_paged/cuda.h"

#include <ggml-backend-impl.h>

#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

namespace ggml_paged {
namespace {

// ggml-cuda allocates scratch memory as it computes, and aborts if it gets none. So mapping leaves this much free.
constexpr size_t headroom_bytes = 256 << 20;

thread_local std::vector<std::weak_ptr<OnDemandBuffer>> new_buffers;

OnDemandBuffer & pages_of(ggml_backend_buffer_t buffer) {
    return **static_cast<std::shared_ptr<OnDemandBuffer> *>(buffer->context);
}

char * address_in(const ggml_tensor * tensor, size_t offset) {
    return static_cast<char *>(tensor->data) + offset;
}

ggml_backend_buffer_i buffer_calls() {
    ggml_backend_buffer_i calls{};
    calls.free_buffer = [](ggml_backend_buffer_t b) {
        delete static_cast<std::shared_ptr<OnDemandBuffer> *>(b->context);
    };
    calls.get_base = [](ggml_backend_buffer_t b) -> void * { return pages_of(b).data(); };
    calls.clear = [](ggml_backend_buffer_t b, uint8_t value) { pages_of(b).fill(pages_of(b).data(), value, b->size); };
    calls.memset_tensor = [](ggml_backend_buffer_t b, ggml_tensor * to, uint8_t value, size_t offset, size_t bytes) {
        pages_of(b).fill(address_in(to, offset), value, bytes);
    };
    calls.set_tensor = [](ggml_backend_buffer_t b, ggml_tensor * to, const void * from, size_t offset, size_t bytes) {
        pages_of(b).write(address_in(to, offset), static_cast<const char *>(from), bytes);
    };
    calls.get_tensor = [](ggml_backend_buffer_t b, const ggml_tensor * from, void * to, size_t offset, size_t bytes) {
        pages_of(b).read(address_in(from, offset), static_cast<char *>(to), bytes);
    };
    return calls;
}

struct OnDemandType : ggml_backend_buffer_type {
    ggml_backend_buffer_type_t stock;
    int32_t cuda_device;
};

ggml_backend_buffer_t reserve_buffer(ggml_backend_buffer_type_t given, size_t bytes) {
    const auto & type = static_cast<const OnDemandType &>(*given);
    ggml_backend_buffer_t buffer = nullptr;
    const ggml_paged_status status = guard([&] {
        const auto pages = std::make_shared<OnDemandBuffer>(type.cuda_device, bytes);
        new_buffers.push_back(pages);
        buffer = ggml_backend_buffer_init(type.stock, buffer_calls(), new std::shared_ptr(pages), bytes);
    });
    if (status != GGML_PAGED_OK) {
        gpu::warn_once(ggml_paged_last_error());
    }
    return buffer;
}

} // namespace

int32_t cuda_device_of(ggml_backend_buffer_type_t type) {
    ggml_backend_dev_t device = ggml_backend_buft_get_device(type);
    int32_t number = -1;
    if (device != nullptr && !ggml_backend_buft_is_host(type) && ggml_backend_dev_buffer_type(device) == type) {
        ggml_paged_cuda_device_of(device, &number);
    }
    return number;
}

ggml_backend_buffer_type_t on_demand_buffer_type(ggml_backend_buffer_type_t stock) {
    static std::mutex mutex;
    static std::map<ggml_backend_buffer_type_t, OnDemandType> types;
    const std::scoped_lock lock(mutex);
    if (types.count(stock) == 0) {
        const int32_t device = cuda_device_of(stock);
        const auto require_support = [&] {
            const gpu::DeviceGuard device_guard(device);
            gpu::runtime().virtual_memory();
        };
        if (device < 0 || !try_or_skip(require_support)) {
            return stock;
        }
        types.emplace(stock, OnDemandType{*stock, stock, device}).first->second.iface.alloc_buffer = reserve_buffer;
    }
    return &types.at(stock);
}

ggml_backend_buffer_type_t stock_buffer_type(ggml_backend_buffer_type_t type) {
    return type->iface.alloc_buffer == reserve_buffer ? static_cast<OnDemandType *>(type)->stock : type;
}

std::vector<std::shared_ptr<OnDemandBuffer>> OnDemandBuffer::take_new() {
    std::vector<std::shared_ptr<OnDemandBuffer>> buffers;
    for (const std::weak_ptr<OnDemandBuffer> & entry : std::exchange(new_buffers, {})) {
        if (std::shared_ptr<OnDemandBuffer> buffer = entry.lock()) {
            buffers.push_back(std::move(buffer));
        }
    }
    return buffers;
}

OnDemandBuffer::OnDemandBuffer(int32_t device, size_t bytes) : device_(device) {
    const gpu::DeviceGuard device_guard(device);
    memory_ = &gpu::runtime().virtual_memory();
    page_bytes_ = memory_->page_bytes();
    pages_.resize(ceil_div(bytes, page_bytes_), PageState::unmapped);
    data_ = memory_->reserve_addresses(reserved_bytes());
}

OnDemandBuffer::~OnDemandBuffer() {
    try_or_skip([&] {
        const gpu::DeviceGuard device_guard(device_);
        unmap_all_but({});
        memory_->release_addresses(data_, reserved_bytes());
    });
}

size_t OnDemandBuffer::mapped_bytes() const {
    const std::scoped_lock lock(mutex_);
    return std::count(pages_.begin(), pages_.end(), PageState::mapped) * page_bytes_;
}

// Without this check, a request that needs the whole pool could wait for ever, even with no other program on the GPU.
void OnDemandBuffer::require_room() const {
    const gpu::DeviceGuard device_guard(device_);
    const size_t needed = reserved_bytes() + headroom_bytes - mapped_bytes();
    if (const size_t free = gpu::runtime().free_bytes(); needed > free) {
        fail(GGML_PAGED_OUT_OF_MEMORY, "the full KV cache needs ", needed >> 20, " MiB on CUDA device ", device_,
             ", which has ", free >> 20, " free: make the context smaller");
    }
}

// Returns the pages that overlap `spans` and are in `state`, sorted and without repeats.
std::vector<size_t> OnDemandBuffer::pages_in(const std::vector<Span> & spans, PageState state) const {
    std::vector<size_t> found;
    for (const Span & span : spans) {
        const size_t end = std::min(ceil_div(span.offset + span.bytes, page_bytes_), pages_.size());
        for (size_t page = span.offset / page_bytes_; span.bytes > 0 && page < end; ++page) {
            if (pages_[page] == state) {
                found.push_back(page);
            }
        }
    }
    std::sort(found.begin(), found.end());
    found.erase(std::unique(found.begin(), found.end()), found.end());
    return found;
}

bool OnDemandBuffer::try_map(const std::vector<Span> & spans) {
    const std::scoped_lock lock(mutex_);
    const std::vector<size_t> missing = pages_in(spans, PageState::unmapped);
    if (missing.empty()) {
        return true;
    }
    const gpu::DeviceGuard device_guard(device_);
    if (gpu::runtime().free_bytes() < missing.size() * page_bytes_ + headroom_bytes) {
        return false;
    }
    const bool has_all = std::all_of(missing.begin(), missing.end(), [&](size_t page) { return try_map_page(page); });
    gpu::runtime().wait(nullptr);
    return has_all;
}

bool OnDemandBuffer::try_map_page(size_t page) {
    const std::optional<gpu::VirtualMemory::Page> physical = memory_->create_page(page_bytes_);
    if (!physical) {
        return false;
    }
    const bool is_mapped = try_or_skip([&] { memory_->map(address_of(page), page_bytes_, *physical); });
    memory_->release_page(*physical);
    if (is_mapped) {
        pages_[page] = PageState::mapped;
        gpu::runtime().fill(address_of(page), 0, page_bytes_, nullptr);
    }
    return is_mapped;
}

void OnDemandBuffer::map_all() {
    if (!try_map({{0, reserved_bytes()}})) {
        fail(GGML_PAGED_OUT_OF_MEMORY, "CUDA device ", device_, " lacks ", reserved_bytes() >> 20,
             " MiB for the KV cache");
    }
}

void OnDemandBuffer::unmap_all_but(const std::vector<Span> & spans) {
    const std::scoped_lock lock(mutex_);
    const gpu::DeviceGuard device_guard(device_);
    const std::vector<size_t> kept = pages_in(spans, PageState::mapped);
    for (size_t page = 0; page < pages_.size(); ++page) {
        if (pages_[page] == PageState::mapped && !std::binary_search(kept.begin(), kept.end(), page)) {
            memory_->unmap(address_of(page), page_bytes_);
            pages_[page] = PageState::unmapped;
        }
    }
}

// Calls visit(offset, bytes) for each part of the range that lies in a mapped page, and then waits for the GPU. The
// offset counts from `first`.
template <typename Visit>
void OnDemandBuffer::for_each_mapped(const char * first, size_t bytes, const Visit & visit) const {
    const std::scoped_lock lock(mutex_);
    const gpu::DeviceGuard device_guard(device_);
    const auto begin = static_cast<size_t>(first - data_);
    for (const size_t page : pages_in({{begin, bytes}}, PageState::mapped)) {
        const size_t from = std::max(begin, page * page_bytes_);
        visit(from - begin, std::min(begin + bytes, (page + 1) * page_bytes_) - from);
    }
    gpu::runtime().wait(nullptr);
}

void OnDemandBuffer::read(const char * from, char * to, size_t bytes) const {
    std::memset(to, 0, bytes);
    for_each_mapped(from, bytes,
                    [&](size_t at, size_t size) { gpu::runtime().copy(to + at, from + at, size, nullptr); });
}

void OnDemandBuffer::write(char * to, const char * from, size_t bytes) {
    for_each_mapped(to, bytes, [&](size_t at, size_t size) { gpu::runtime().copy(to + at, from + at, size, nullptr); });
}

void OnDemandBuffer::fill(char * to, uint8_t value, size_t bytes) {
    for_each_mapped(to, bytes, [&](size_t at, size_t size) { gpu::runtime().fill(to + at, value, size, nullptr); });
}

} // namespace ggml_paged
