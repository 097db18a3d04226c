#include "cpp/llama/gpu/transfers.h"

#include <algorithm>
#include <cstring>

namespace ggml_paged {
namespace {

// Moving this many bytes over PCIe takes about a millisecond, a hundred times the overhead of the launch.
constexpr size_t staging_bytes = 32 << 20;

int32_t staging_blocks(const std::vector<GpuTransfers::Tensor> & tensors, int32_t blocks, int32_t block_size) {
    size_t block_bytes = 0;
    for (const GpuTransfers::Tensor & tensor : tensors) {
        block_bytes += tensor.cells.cell_bytes * block_size;
    }
    return static_cast<int32_t>(std::clamp<size_t>(staging_bytes / std::max<size_t>(block_bytes, 1), 1, blocks));
}

std::vector<gpu::PoolTensor> cells_of_each(const std::vector<GpuTransfers::Tensor> & tensors) {
    std::vector<gpu::PoolTensor> cells(tensors.size());
    std::transform(tensors.begin(), tensors.end(), cells.begin(), [](const auto & tensor) { return tensor.cells; });
    return cells;
}

} // namespace

// The mover's blocks have one cell, so that a move can start at any cell.
GpuTransfers::GpuTransfers(int32_t device, std::vector<Tensor> tensors, int32_t blocks, int32_t block_size)
    : tensors_(std::move(tensors)), block_size_(block_size),
      staging_cells_(staging_blocks(tensors_, blocks, block_size) * block_size),
      mover_(device, cells_of_each(tensors_), 1) {}

void GpuTransfers::pin_staging() {
    if (mover_.host(0) == nullptr) {
        mover_.pin_host_blocks(int64_t{2} * staging_cells_);
    }
}

// The moves of one launch run in any order. So the queue is launched first if any of its moves reads or writes a block
// that is about to be written.
void GpuTransfers::prepare_to_write(const std::vector<Range> & ranges) {
    for (const Range & range : ranges) {
        const int32_t block = range.to_block / block_size_;
        if (sources_.count(block) + targets_.count(block) > 0) {
            launch_queued();
        }
        fetched_.erase(block);
    }
}

void GpuTransfers::copy(const std::vector<Range> & ranges) {
    prepare_to_write(ranges);
    const auto reads_a_target = [&](const Range & range) { return targets_.count(range.from_block / block_size_) > 0; };
    if (std::any_of(ranges.begin(), ranges.end(), reads_a_target)) {
        launch_queued();
    }
    for (const Range & range : ranges) {
        sources_.insert(range.from_block / block_size_);
        targets_.insert(range.to_block / block_size_);
        copies_.push_back(range);
    }
}

void GpuTransfers::write(const std::vector<Range> & ranges, size_t count, const char * from) {
    pin_staging();
    prepare_to_write(ranges);
    for (const Range & range : ranges) {
        if (staged_for_writes_ + range.tokens > staging_cells_) {
            launch_queued();
        }
        for (size_t i = 0; i < tensors_.size(); ++i) {
            const size_t bytes = tensors_[i].cells.cell_bytes;
            std::memcpy(mover_.host(i) + staged_for_writes_ * bytes,
                        from + count * tensors_[i].offset + range.from_block * bytes, range.tokens * bytes);
        }
        targets_.insert(range.to_block / block_size_);
        writes_.push_back({staged_for_writes_, range.to_block, range.tokens});
        staged_for_writes_ += range.tokens;
    }
}

void GpuTransfers::read(const std::vector<Range> & ranges, size_t count, char * to) {
    pin_staging();
    for (const Range & range : ranges) {
        const int32_t block = range.from_block / block_size_;
        if (fetched_.count(block) == 0) {
            fetch(&range, ranges.data() + ranges.size());
        }
        const int32_t staged = fetched_.at(block) + range.from_block % block_size_;
        for (size_t i = 0; i < tensors_.size(); ++i) {
            const size_t bytes = tensors_[i].cells.cell_bytes;
            std::memcpy(to + count * tensors_[i].offset + range.to_block * bytes, mover_.host(i) + staged * bytes,
                        range.tokens * bytes);
        }
    }
}

// Copies the ranges' blocks to the pinned memory, and then as many of the blocks named by `will_read` as still fit.
void GpuTransfers::fetch(const Range * first, const Range * last) {
    fetched_.clear();
    std::unordered_map<int32_t, int32_t> fetched;
    std::vector<Range> moves;
    const auto has_room = [&] { return static_cast<int32_t>(moves.size()) * block_size_ < staging_cells_; };
    const auto add = [&](int32_t block) {
        const int32_t staged = staging_cells_ + static_cast<int32_t>(moves.size()) * block_size_;
        if (fetched.emplace(block, staged).second) {
            moves.push_back({block * block_size_, staged, block_size_});
        }
        if (targets_.count(block) > 0) {
            launch_queued();
        }
    };
    for (; first != last && has_room(); ++first) {
        add(first->from_block / block_size_);
    }
    for (; !upcoming_.empty() && has_room(); upcoming_.pop_front()) {
        add(upcoming_.front());
    }
    mover_.launch(gpu::Moves::Kind::to_host, moves, nullptr);
    mover_.wait(nullptr);
    fetched_ = std::move(fetched);
}

// ggml does not expose its stream, so the moves run on the default stream, and must end before a graph starts.
void GpuTransfers::launch_queued() {
    if (targets_.empty()) {
        return;
    }
    mover_.launch(gpu::Moves::Kind::copy, copies_, nullptr);
    mover_.launch(gpu::Moves::Kind::from_host, writes_, nullptr);
    mover_.wait(nullptr);
    clear_queue();
}

void GpuTransfers::clear_queue() noexcept {
    copies_.clear();
    writes_.clear();
    staged_for_writes_ = 0;
    sources_.clear();
    targets_.clear();
}

void GpuTransfers::flush() {
    launch_queued();
    discard();
}

void GpuTransfers::discard() noexcept {
    clear_queue();
    upcoming_.clear();
    fetched_.clear();
}

} // namespace ggml_paged
