#include "cpp/llama/trial/trial_batch.h"

#include "cpp/common/arithmetic.h"
#include "cpp/common/error.h"
#include "cpp/llama/options.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

namespace ggml_paged {
namespace {

constexpr int32_t trial_block_size = 16;

constexpr int32_t sequences_by_kind[] = {4, 1, 8, 2}; // [BatchKind]

// With the usual 4 heads to a KV head, this makes a task of 17 to 32 rows, for which the kernel has its own tiling.
constexpr int32_t queries_with_drafts = 6;

int32_t queries_of(BatchKind kind, int32_t size) {
    if (kind == BatchKind::prefill) {
        return std::min(32 * size + 8, 512);
    }
    return kind == BatchKind::drafts ? queries_with_drafts : 1;
}

} // namespace

TrialBatch::TrialBatch(BatchKind kind, int32_t size, const ggml_paged_plan_params & layer)
    : params_(layer), queries_each_(queries_of(kind, size)), blocks_each_(size * cell_padding / trial_block_size) {
    const int32_t count = sequences_by_kind[static_cast<size_t>(kind)];
    const int32_t keys = blocks_each_ * trial_block_size;
    const int32_t shared = kind == BatchKind::shared_prefix ? blocks_each_ - 4 : 0;
    params_.queries = count * queries_each_;
    params_.slots = round_up((shared + count * (blocks_each_ - shared)) * trial_block_size, cell_padding);
    params_.window = std::min(params_.window, keys * 3 / 4);
    params_.chunk = std::min<int64_t>(params_.chunk, keys / 2);
    params_.run_counter = nullptr;

    std::vector<int32_t> blocks(params_.slots / trial_block_size);
    std::iota(blocks.begin(), blocks.end(), 0);
    std::shuffle(blocks.begin(), blocks.end(), std::minstd_rand(1)); // NOLINT(bugprone-random-generator-seed)
    auto next = blocks.begin() + shared;
    for (int32_t sequence = 0; sequence < count; ++sequence, next += blocks_each_ - shared) {
        tables_.insert(tables_.end(), blocks.begin(), blocks.begin() + shared);
        tables_.insert(tables_.end(), next, next + blocks_each_ - shared);
        lengths_.push_back(keys - 3 - 7 * sequence);
    }
}

void TrialBatch::set_in(ggml_paged_plan * plan) const {
    const std::vector<int32_t> queries(lengths_.size(), queries_each_);
    require_ok(ggml_paged_plan_set_tables(plan, sequences(), tables_.data(), blocks_each_, trial_block_size,
                                          lengths_.data(), queries.data()));
}

int32_t TrialBatch::cell_of(int32_t sequence, int32_t position) const {
    return tables_[sequence * blocks_each_ + position / trial_block_size] * trial_block_size +
           position % trial_block_size;
}

int32_t TrialBatch::first_key(int32_t position) const {
    const auto chunk = static_cast<int32_t>(params_.chunk);
    return std::max(
        {0, params_.window > 0 ? position - params_.window + 1 : 0, chunk > 0 ? position / chunk * chunk : 0});
}

std::vector<int32_t> TrialBatch::cell_lists() const {
    std::vector<std::vector<int32_t>> lists(lengths_.size());
    size_t longest = 0;
    for (int32_t sequence = 0; sequence < sequences(); ++sequence) {
        for (int32_t key = first_key(lengths_[sequence] - queries_each_); key < lengths_[sequence]; ++key) {
            lists[sequence].push_back(cell_of(sequence, key));
        }
        longest = std::max(longest, lists[sequence].size());
    }
    std::vector<int32_t> all;
    for (std::vector<int32_t> & list : lists) {
        std::sort(list.begin(), list.end());
        list.resize(round_up<size_t>(longest, cell_padding), -1);
        all.insert(all.end(), list.begin(), list.end());
    }
    return all;
}

std::vector<ggml_fp16_t> TrialBatch::mask(const std::vector<int32_t> & cells, int32_t lists, bool has_alibi) const {
    const size_t columns = cells.size() / lists;
    std::vector<ggml_fp16_t> rows(params_.queries * columns, ggml_fp32_to_fp16(-INFINITY));
    std::vector<size_t> column_of(params_.slots); // [cell]
    for (int32_t sequence = 0; sequence < sequences(); ++sequence) {
        for (size_t column = 0; column < columns; ++column) {
            if (const int32_t cell = cells[sequence % lists * columns + column]; cell >= 0) {
                column_of[cell] = column;
            }
        }
        for (int32_t query = 0; query < queries_each_; ++query) {
            const int32_t position = lengths_[sequence] - queries_each_ + query;
            ggml_fp16_t * row = &rows[(sequence * queries_each_ + query) * columns];
            for (int32_t key = first_key(position); key < (params_.causal ? position + 1 : lengths_[sequence]); ++key) {
                const auto bias = static_cast<float>(-std::abs(position - key));
                row[column_of[cell_of(sequence, key)]] = has_alibi ? ggml_fp32_to_fp16(bias) : 0;
            }
        }
    }
    return rows;
}

} // namespace ggml_paged
