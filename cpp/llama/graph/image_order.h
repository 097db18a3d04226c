// Causal order for images under M-RoPE. An image's tokens share one position, and each token attends to those that come
// before it by row and column.
#pragma once

#include "ggml_paged/common.h"

#include <array>
#include <vector>

class llama_kv_cells;

namespace ggml_paged {

// Sorts one sequence's keys by position, row and column. The op is given their ranks in place of positions.
class ImageOrder {
public:
    using Coordinates = std::array<int32_t, 3>; // position, row, column

    // True if two keys of these runs share a position. Otherwise the positions alone give the order.
    static bool is_needed(const ggml_paged_run * first, const ggml_paged_run * last);

    ImageOrder(const llama_kv_cells & cells, int32_t sequence);

    // Appends the sequence's runs to `out`, with ranks as their positions.
    void add_runs(std::vector<ggml_paged_run> & out) const;

    // Returns the rank of the last key that a token at these coordinates attends to.
    int32_t rank_of(const Coordinates & coordinates) const;

private:
    std::vector<std::pair<Coordinates, int32_t>> keys_; // (coordinates, cell), ascending
};

} // namespace ggml_paged
