// The attention benchmark's block tables, and the result that they should give.
#pragma once

#include "cpp/bench/attention_settings.h"

#include <algorithm>
#include <memory>
#include <numeric>
#include <random>

namespace ggml_paged {

using PlanPointer = std::unique_ptr<ggml_paged_plan, void (*)(ggml_paged_plan *)>;

inline PlanPointer create_plan(const ggml_paged_plan_params & params) {
    ggml_paged_plan * plan = nullptr;
    require_ok(ggml_paged_plan_create(&params, &plan));
    return {plan, ggml_paged_plan_free};
}

class AttentionBatch {
public:
    enum class Order : bool { in_order, shuffled };

    explicit AttentionBatch(const Settings & settings)
        : s_(settings), table_blocks_(std::max(s_.context, s_.idle) / block_size),
          places_(s_.pool_cells() / block_size) {
        std::iota(places_.begin(), places_.end(), 0);
        std::shuffle(places_.begin(), places_.end(), std::mt19937(1)); // NOLINT(bugprone-random-generator-seed)
        for (int32_t sequence = 0; sequence < s_.sequences + (s_.idle > 0 ? 1 : 0); ++sequence) {
            const bool idle = sequence == s_.sequences;
            for (int32_t key = 0; key < (idle ? s_.idle : s_.context); key += block_size) {
                const int64_t block = (idle ? s_.cells() + key : s_.stock_cell(sequence, key)) / block_size;
                ordered_tables_.push_back(static_cast<int32_t>(block));
                shuffled_tables_.push_back(places_[block]);
            }
            ordered_tables_.resize(static_cast<size_t>(sequence + 1) * table_blocks_);
            shuffled_tables_.resize(ordered_tables_.size());
        }
    }

    // Returns where each block of stock attention's KV lies in the shuffled pool.
    const std::vector<int32_t> & places() const { return places_; }

    void set(ggml_paged_plan & plan, Order order) const {
        set(plan, order, std::vector<int32_t>(s_.sequences, s_.queries));
    }

    // Returns the results of the last few queries, computed by the reference kernel, which sums in f64.
    std::vector<float> last_results(const float * q, const void * k, const void * v) const {
        constexpr int32_t checked_queries = 4;
        ggml_paged_plan_params params = s_.plan_params();
        const int64_t skipped = std::max(0, params.queries - checked_queries);
        params.queries -= static_cast<int32_t>(skipped);
        params.kernel = "reference";
        const PlanPointer plan = create_plan(params);
        std::vector<int32_t> q_lens(s_.sequences);
        for (int64_t query = skipped; query < skipped + params.queries; ++query) {
            ++q_lens[query / s_.queries];
        }
        set(*plan, Order::shuffled, q_lens);

        ggml_paged_arrays arrays;
        ggml_paged_arrays_defaults(&arrays, sizeof(arrays));
        arrays.q = q + skipped * s_.heads * s_.dim;
        arrays.k = k;
        arrays.v = v;
        arrays.k_type = arrays.v_type = s_.type.c_str();
        std::vector<float> results(static_cast<size_t>(params.queries) * s_.heads * s_.dim);
        require_ok(ggml_paged_attention_compute(plan.get(), &arrays, results.data()));
        return results;
    }

private:
    void set(ggml_paged_plan & plan, Order order, std::vector<int32_t> q_lens) const {
        std::vector<int32_t> kv_lens(s_.sequences, s_.context);
        if (s_.idle > 0) {
            kv_lens.push_back(s_.idle);
            q_lens.push_back(0);
        }
        const std::vector<int32_t> & tables = order == Order::shuffled ? shuffled_tables_ : ordered_tables_;
        require_ok(ggml_paged_plan_set_tables(&plan, static_cast<int32_t>(kv_lens.size()), tables.data(), table_blocks_,
                                              block_size, kv_lens.data(), q_lens.data()));
    }

    const Settings & s_;
    int32_t table_blocks_;
    std::vector<int32_t> places_;
    std::vector<int32_t> shuffled_tables_;
    std::vector<int32_t> ordered_tables_;
};

} // namespace ggml_paged
