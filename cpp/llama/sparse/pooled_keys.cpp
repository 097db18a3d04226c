// qwen4exp's indexer groups a sequence's tokens in order, and a token attends to none that comes later. An image's
// tokens share one position, so llama.cpp orders them by cell. Blocks lie in any order, so these hooks order them by
// row and column, which is the order in which llama.cpp's programs compute them.
#include "cpp/llama/memory/cell_tables.h"

#include <algorithm>

namespace ggml_paged {

// `tokens` has an entry for each of the sequence's tokens, and the first `pooled` are in order. llama.cpp has appended
// to the list as if it were sorted by cell, so the rest is read again, from the start of the last image on.
void hooks::order_images(const CellTables & indexer, int32_t sequence, PlacedTokens & tokens, size_t pooled) {
    const CellTables & tables = *indexer.attention_tables();
    if (tokens.empty() || !tables.content().has_coordinates()) {
        return;
    }
    const int32_t position = tokens[std::max<size_t>(pooled, 1) - 1].first;
    const auto first =
        std::partition_point(tokens.begin(), tokens.end(), [&](const auto & token) { return token.first < position; });
    const auto & entries = indexer.cells().seq_pos_get(sequence);
    std::copy(entries.lower_bound({position, 0}), entries.end(), first);

    const auto comes_first = [&](const auto & a, const auto & b) {
        const KvBlocks & content = tables.content();
        return std::tie(a.first, content.coordinates(a.second), a.second) <
               std::tie(b.first, content.coordinates(b.second), b.second);
    };
    if (!std::is_sorted(first, tokens.end(), comes_first)) {
        std::sort(first, tokens.end(), comes_first);
    }
}

// Returns the token's index, or -1 if it is absent. `tokens` is sorted by position, but need not be sorted by cell.
int64_t hooks::rank_of(const PlacedTokens & tokens, int32_t position, uint32_t cell) {
    const auto first =
        std::partition_point(tokens.begin(), tokens.end(), [&](const auto & token) { return token.first < position; });
    const auto found = std::find(first, tokens.end(), std::pair(position, cell));
    return found != tokens.end() ? found - tokens.begin() : -1;
}

} // namespace ggml_paged
