// Makes up a batch for the trial, over shuffled blocks, and describes it both for our op and for ggml's.
#pragma once

#include "cpp/llama/trial/verdict.h"
#include "ggml_paged/attention.h"

#include <ggml.h>

#include <vector>

namespace ggml_paged {

class TrialBatch {
public:
    // A sequence has up to 256 times `size` keys.
    TrialBatch(BatchKind kind, int32_t size, const ggml_paged_plan_params & layer);

    // These are the layer's parameters, with the batch's sizes, and with a window or chunk that the batch outgrows.
    const ggml_paged_plan_params & params() const { return params_; }
    int32_t sequences() const { return static_cast<int32_t>(lengths_.size()); }

    void set_in(ggml_paged_plan * plan) const;

    // Returns a list for each sequence of the cells that its queries see. -1 pads the lists to one length.
    std::vector<int32_t> cell_lists() const;

    // Returns ggml's mask, with a row for each query. `cells` is cell_lists(), or a single list of every cell.
    std::vector<ggml_fp16_t> mask(const std::vector<int32_t> & cells, int32_t lists, bool has_alibi) const;

private:
    int32_t cell_of(int32_t sequence, int32_t position) const;
    int32_t first_key(int32_t position) const;

    ggml_paged_plan_params params_;
    int32_t queries_each_;
    int32_t blocks_each_;
    std::vector<int32_t> lengths_; // [sequence]
    std::vector<int32_t> tables_;  // [sequence][blocks_each_]
};

} // namespace ggml_paged
