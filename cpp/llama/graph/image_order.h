// Under M-RoPE an image's tokens share one position, and each sees those before it by row and column.
#pragma once

#include "ggml_paged/common.h"

#include <array>
#include <vector>

class llama_kv_cells;

namespace ggml_paged {

// One sequence's keys in that order. The op takes their ranks for positions.
class ImageOrder {
public:
    using Place = std::array<int32_t, 3>; // position, row, column

    // Whether keys of these runs share a position. If none do, positions alone give the order.
    static bool is_needed(const ggml_paged_run * first, const ggml_paged_run * last);

    ImageOrder(const llama_kv_cells & cells, int32_t sequence);

    void add_runs(std::vector<ggml_paged_run> & out) const;

    // The rank of the last key that a token there sees.
    int32_t rank_of(const Place & place) const;

private:
    std::vector<std::pair<Place, int32_t>> keys_; // with their cells
};

} // namespace ggml_paged
