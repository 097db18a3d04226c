// The C API of ggml_paged/attention.h for plans and graphs. arrays.cpp has the calls on plain arrays, and
// cpu/kernels.cpp lists the kernels.
#include "cpp/attention/op.h"
#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"
#include "ggml_paged/attention.h"

#include <cmath>

using namespace ggml_paged;

namespace {

// Converts the block tables of ggml_paged_plan_set_tables into the runs of cells that a back end plans from.
class TableBatch {
public:
    TableBatch(const Shape & shape, int32_t max_blocks, int32_t block_size)
        : shape_(shape), max_blocks_(max_blocks), block_size_(block_size) {
        require_at_least(max_blocks, 0, "max_blocks");
        require_range(block_size, 1, shape.cells, "block_size");
    }

    void add_sequence(const int32_t * table, int32_t kv_len, int32_t q_len) {
        const auto sequence = static_cast<int32_t>(run_counts_.size());
        if (kv_len < 0 || ceil_div(kv_len, block_size_) > max_blocks_) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "kv_lens[", sequence, "] is ", kv_len, " but a table of ", max_blocks_,
                 " blocks holds from 0 to ", int64_t{max_blocks_} * block_size_, " tokens");
        }
        add_runs(sequence, table, kv_len, q_len);
        add_queries(sequence, kv_len, q_len);
    }

    Batch batch() const {
        return {static_cast<int32_t>(run_counts_.size()), run_counts_.data(), runs_.data(),
                static_cast<int32_t>(positions_.size()),  sequences_.data(),  positions_.data()};
    }

private:
    void add_runs(int32_t sequence, const int32_t * table, int32_t kv_len, int32_t q_len) {
        const int32_t pool_blocks = shape_.cells / block_size_;
        const int64_t first_seen = visible_positions(shape_, int64_t{kv_len} - q_len).first;
        const auto first = static_cast<int32_t>(std::clamp<int64_t>(first_seen, 0, kv_len)) / block_size_;
        const int32_t end = q_len > 0 ? ceil_div(kv_len, block_size_) : first;
        run_counts_.push_back(end - first);
        for (int32_t i = first; i < end; ++i) {
            if (table[i] < 0 || table[i] >= pool_blocks) {
                fail(GGML_PAGED_INVALID_ARGUMENT, "block_tables[", sequence, "][", i, "] is block ", table[i],
                     ", outside the pool of ", pool_blocks, " blocks");
            }
            const int32_t position = i * block_size_;
            runs_.push_back({table[i] * block_size_, std::min(block_size_, kv_len - position), position});
        }
    }

    // The queries of an empty sequence are padding.
    void add_queries(int32_t sequence, int32_t kv_len, int32_t q_len) {
        if (q_len < 0 || (q_len > kv_len && kv_len > 0)) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "q_lens[", sequence, "] is ", q_len,
                 " but the queries must be among the sequence's ", kv_len, " tokens");
        }
        require_range(static_cast<int64_t>(positions_.size()) + q_len, 0, shape_.queries, "the sum of q_lens");
        for (int32_t i = 0; i < q_len; ++i) {
            sequences_.push_back(sequence);
            positions_.push_back(std::max(0, kv_len - q_len + i));
        }
    }

    const Shape & shape_;
    int32_t max_blocks_;
    int32_t block_size_;
    std::vector<int32_t> run_counts_;
    std::vector<ggml_paged_run> runs_;
    std::vector<int32_t> sequences_;
    std::vector<int32_t> positions_;
};

} // namespace

void ggml_paged_plan_defaults(ggml_paged_plan_params * params, size_t size) {
    ggml_paged_plan_params defaults{};
    defaults.causal = true;
    defaults.cuda_device = -1;
    write_defaults(defaults, params, size);
}

ggml_paged_status ggml_paged_plan_create(const ggml_paged_plan_params * params, ggml_paged_plan ** plan) {
    return guard([&] {
        auto & out = required(plan, "plan");
        out = create_backend(read_params(params, ggml_paged_plan_defaults)).release();
    });
}

void ggml_paged_plan_free(ggml_paged_plan * plan) {
    delete plan;
}

ggml_paged_status ggml_paged_plan_set_tables(ggml_paged_plan * plan, int32_t sequences, const int32_t * block_tables,
                                             int32_t max_blocks, int32_t block_size, const int32_t * kv_lens,
                                             const int32_t * q_lens) {
    return guard([&] {
        TableBatch tables(required(plan, "plan").shape(), max_blocks, block_size);
        require_array(kv_lens, sequences, "kv_lens");
        require_array(block_tables, int64_t{sequences} * max_blocks, "block_tables");
        for (int64_t i = 0; i < sequences; ++i) {
            tables.add_sequence(block_tables + i * max_blocks, kv_lens[i], q_lens != nullptr ? q_lens[i] : 1);
        }
        plan->set(tables.batch());
    });
}

ggml_paged_status ggml_paged_plan_set_runs(ggml_paged_plan * plan, int32_t sequences, const int32_t * run_counts,
                                           const ggml_paged_run * runs, int32_t queries,
                                           const int32_t * query_sequences, const int32_t * query_positions) {
    return guard(
        [&] { required(plan, "plan").set({sequences, run_counts, runs, queries, query_sequences, query_positions}); });
}

const char * ggml_paged_plan_kernel(const ggml_paged_plan * plan) {
    return plan != nullptr ? plan->kernel_name() : nullptr;
}

void ggml_paged_attention_defaults(ggml_paged_attention_params * params, size_t size) {
    ggml_paged_attention_params defaults{};
    defaults.scale = NAN;
    write_defaults(defaults, params, size);
}

ggml_tensor * ggml_paged_attention(ggml_context * ctx, ggml_tensor * q, ggml_tensor * k, ggml_tensor * v,
                                   ggml_paged_plan * plan, const ggml_paged_attention_params * params) {
    ggml_tensor * node = nullptr;
    guard([&] {
        const Shape & shape = required(plan, "plan").shape();
        const Node checked = checked_node(q, k, v, shape, read_params(params, ggml_paged_attention_defaults));
        require_array(ctx, 1, "ctx");
        node = plan->add_node(ctx, checked);
    });
    return node;
}
