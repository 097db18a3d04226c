#include "cpp/llama/gpu/on_demand_memory.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"

#include <algorithm>
#include <chrono>

namespace ggml_paged {
namespace {

// Memory grows by this many cells, because stock attention reads the cells in use rounded up to such a multiple.
constexpr int32_t growth_cells = 256;

// ggml-cuda's matmul may read this many values past the last row of a quantised tensor.
constexpr int64_t matmul_padding = 512;

constexpr std::chrono::milliseconds retry_interval{50};

} // namespace

std::shared_ptr<OnDemandMemory> OnDemandMemory::claim(Buffers & buffers, const std::vector<ggml_tensor *> & tensors,
                                                      int32_t cells_ahead) {
    const auto first_ours = std::partition(buffers.begin(), buffers.end(), [&](const auto & buffer) {
        return std::none_of(tensors.begin(), tensors.end(),
                            [&](const ggml_tensor * tensor) { return buffer->contains(tensor->data); });
    });
    Buffers ours(first_ours, buffers.end());
    buffers.erase(first_ours, buffers.end());
    return ours.empty() ? nullptr : std::make_shared<OnDemandMemory>(std::move(ours), tensors, cells_ahead);
}

OnDemandMemory::OnDemandMemory(Buffers buffers, const std::vector<ggml_tensor *> & tensors, int32_t cells_ahead)
    : buffers_(std::move(buffers)), tensors_(tensors.size()), cells_(static_cast<int32_t>(tensors[0]->ne[1])),
      cells_ahead_(cells_ahead) {
    std::transform(tensors.begin(), tensors.end(), tensors_.begin(), rows_in);
    thread_ = std::thread([this] { map_ahead(); });
}

OnDemandMemory::~OnDemandMemory() {
    {
        const std::scoped_lock lock(wishes_);
        stops_ = true;
    }
    wishes_changed_.notify_one();
    thread_.join();
}

OnDemandMemory::Rows OnDemandMemory::rows_in(const ggml_tensor * tensor) {
    const size_t padding = ggml_is_quantized(tensor->type) ? ggml_row_size(tensor->type, matmul_padding) : 0;
    return {static_cast<const char *>(tensor->data), tensor->nb[1], padding};
}

// Returns where the first `cells` of each tensor lie in the buffer.
std::vector<OnDemandBuffer::Span> OnDemandMemory::spans_of(const OnDemandBuffer & buffer,
                                                           const std::vector<Rows> & tensors, int32_t cells) {
    std::vector<OnDemandBuffer::Span> spans;
    for (const Rows & rows : tensors) {
        if (cells > 0 && buffer.contains(rows.data)) {
            spans.push_back(
                {static_cast<size_t>(rows.data - buffer.data()), cells * rows.cell_bytes + rows.padding_bytes});
        }
    }
    return spans;
}

// Maps the next growth_cells cells. The caller must hold `mapping_`.
bool OnDemandMemory::try_grow() noexcept {
    const int32_t cells = std::min(committed_ + growth_cells, cells_);
    const auto maps = [&](const auto & buffer) { return buffer->try_map(spans_of(*buffer, tensors_, cells)); };
    try_or_skip([&] {
        if (std::all_of(buffers_.begin(), buffers_.end(), maps)) {
            committed_ = cells;
        }
    });
    return committed_ == cells;
}

bool OnDemandMemory::try_commit(int32_t cells) noexcept {
    if (const int32_t ahead = std::min(cells + cells_ahead_, cells_); ahead > wanted_) {
        const std::scoped_lock lock(wishes_);
        wanted_ = ahead;
        wishes_changed_.notify_one();
    }
    while (committed_ < cells) {
        const std::scoped_lock lock(mapping_);
        if (committed_ < cells && !try_grow()) {
            refused_ = cells;
            gpu::warn_once("the GPU's memory is full, so the KV pool cannot grow. Requests may wait until another "
                           "program frees some");
            return false;
        }
    }
    return true;
}

void OnDemandMemory::map_ahead() {
    std::unique_lock wishes(wishes_);
    while (true) {
        wishes_changed_.wait(wishes, [&] { return stops_ || committed_ < wanted_; });
        if (stops_) {
            return;
        }
        wishes.unlock();
        std::unique_lock mapping(mapping_);
        const bool has_failed = committed_ < wanted_ && !try_grow();
        mapping.unlock();
        wishes.lock();
        if (has_failed) {
            wishes_changed_.wait_for(wishes, retry_interval, [&] { return stops_; });
        }
    }
}

int64_t OnDemandMemory::mapped_bytes() const {
    size_t bytes = 0;
    for (const auto & buffer : buffers_) {
        bytes += buffer->mapped_bytes();
    }
    return static_cast<int64_t>(bytes);
}

void OnDemandMemory::require_room() const {
    for (const auto & buffer : buffers_) {
        buffer->require_room();
    }
}

void OnDemandMemory::shrink_to(int32_t cells) {
    const std::scoped_lock lock(wishes_, mapping_);
    wanted_ = refused_ = 0;
    committed_ = std::min(round_up(cells, growth_cells), committed_.load());
    for (const auto & buffer : buffers_) {
        buffer->unmap_all_but(spans_of(*buffer, tensors_, committed_));
    }
}

} // namespace ggml_paged
