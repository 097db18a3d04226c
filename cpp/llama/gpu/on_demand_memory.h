// Maps a pool's GPU memory on demand, as vAttention does (Prabhu et al., 2024).
#pragma once

#include "cpp/cache/backing.h"
#include "cpp/llama/gpu/on_demand_buffer.h"

#include <atomic>
#include <condition_variable>
#include <thread>

namespace ggml_paged {

// Maps the pages behind the first cells of every tensor, on every GPU. A background thread maps ahead of what has been
// asked for, so that a step seldom waits, and retries after a failure. Call all methods from one thread.
class OnDemandMemory final : public Backing {
public:
    using Buffers = std::vector<std::shared_ptr<OnDemandBuffer>>;

    // Takes from `buffers` those that hold any of `tensors`, which have a row for each cell. Returns null if none does.
    static std::shared_ptr<OnDemandMemory> claim(Buffers & buffers, const std::vector<ggml_tensor *> & tensors,
                                                 int32_t cells_ahead);

    OnDemandMemory(Buffers buffers, const std::vector<ggml_tensor *> & tensors, int32_t cells_ahead);
    ~OnDemandMemory() override;

    bool try_commit(int32_t cells) noexcept override;
    int32_t committed_cells() const noexcept override { return committed_; }
    bool is_short() const noexcept override { return committed_ < refused_; }

    int64_t mapped_bytes() const;
    void require_room() const;

    // Gives back the memory of all but the first `cells`. No graph may be computing.
    void shrink_to(int32_t cells);

private:
    struct Rows {
        const char * data;
        size_t cell_bytes;
        size_t padding_bytes;
    };

    static Rows rows_in(const ggml_tensor * tensor);
    static std::vector<OnDemandBuffer::Span> spans_of(const OnDemandBuffer & buffer, const std::vector<Rows> & tensors,
                                                      int32_t cells);
    bool try_grow() noexcept;
    void map_ahead();

    Buffers buffers_;
    std::vector<Rows> tensors_;
    int32_t cells_;
    int32_t cells_ahead_;
    int32_t refused_ = 0; // The latest try_commit that failed asked for this many cells.

    std::mutex mapping_; // This lock is held while pages are mapped or unmapped.
    std::atomic<int32_t> committed_{0};

    std::mutex wishes_; // This lock guards changes to `wanted_` and `stops_`.
    std::atomic<int32_t> wanted_{0};
    bool stops_ = false;
    std::condition_variable wishes_changed_;
    std::thread thread_;
};

} // namespace ggml_paged
