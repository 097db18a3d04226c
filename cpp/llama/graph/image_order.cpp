#include "cpp/llama/graph/image_order.h"

#include <llama-kv-cells.h>

#include <algorithm>

namespace ggml_paged {

bool ImageOrder::is_needed(const ggml_paged_run * first, const ggml_paged_run * last) {
    const auto share_a_position = [](const ggml_paged_run & a, const ggml_paged_run & b) {
        return a.position + a.length - 1 == b.position;
    };
    return std::adjacent_find(first, last, share_a_position) != last;
}

ImageOrder::ImageOrder(const llama_kv_cells & cells, int32_t sequence) {
    for (const auto & [position, cell] : cells.seq_pos_get(sequence)) {
        keys_.emplace_back(Coordinates{position, cells.ext_get(cell).y, cells.ext_get(cell).x}, cell);
    }
    if (!std::is_sorted(keys_.begin(), keys_.end())) {
        std::sort(keys_.begin(), keys_.end());
    }
}

void ImageOrder::add_runs(std::vector<ggml_paged_run> & out) const {
    for (size_t rank = 0; rank < keys_.size(); ++rank) {
        if (rank > 0 && keys_[rank].second == keys_[rank - 1].second + 1) {
            ++out.back().length;
        } else {
            out.push_back({keys_[rank].second, 1, static_cast<int32_t>(rank)});
        }
    }
}

int32_t ImageOrder::rank_of(const Coordinates & coordinates) const {
    const auto after = std::upper_bound(keys_.begin(), keys_.end(), std::pair(coordinates, INT32_MAX));
    return static_cast<int32_t>(after - keys_.begin()) - 1;
}

} // namespace ggml_paged
