// MiniMax-M3's graph selects keys for one sequence in each stream of a split cache, and attends to every key if the
// cache is unified. So it is told that the cache is split, and these hooks make each of its streams the whole pool. The
// graph finds a sequence's keys through a map from positions to cells, so they may lie anywhere.
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/versions/library.h"

#include <llama-batch.h>

#include <algorithm>

namespace ggml_paged {

// Splits the batch again, so that each micro-batch has as many tokens of each of its sequences. A token that belongs to
// several sequences fits no stream. llama.cpp's sequential split refuses such a batch, as it does for a split cache.
void hooks::split_into_streams(llama_batch_allocr & batch, std::vector<llama_ubatch> & ubatches, uint32_t max_tokens) {
    const bool shares_tokens = std::any_of(ubatches.begin(), ubatches.end(), [](const llama_ubatch & ubatch) {
        return std::any_of(ubatch.n_seq_id, ubatch.n_seq_id + ubatch.n_tokens, [](int32_t n) { return n > 1; });
    });
    ubatches.clear();
    batch.split_reset();
    for (llama_ubatch next; (next = by_version::split_equal(batch, max_tokens, shares_tokens, 0)).n_tokens > 0;) {
        ubatches.push_back(std::move(next));
    }
}

// The views of a cache that really is split have their streams already, and stay as they are.
void hooks::share_pool(std::initializer_list<ggml_tensor *> views, int64_t streams) {
    for (ggml_tensor * view : views) {
        if (view->ne[3] < streams) {
            view->ne[3] = streams;
            view->nb[3] = 0;
        }
    }
}

// This is ggml_view_3d, which would refuse streams that overlap, because together they exceed their tensor.
ggml_tensor * hooks::view_of_streams(ggml_context * ctx, ggml_tensor * source, int64_t width, int64_t rows,
                                     int64_t streams, size_t row_bytes, size_t stream_bytes, size_t offset) {
    ggml_tensor * view =
        ggml_view_3d(ctx, source, width, rows, stream_bytes > 0 ? streams : 1, row_bytes, stream_bytes, offset);
    view->ne[2] = streams;
    return view;
}

// llama.cpp fills these two inputs by visiting every cell of a stream, which here would be the whole pool.
void hooks::map_positions(const CellTables & tables, int32_t sequence, std::vector<int32_t> & cells) {
    std::vector<ggml_paged_run> runs;
    tables.runs(sequence, runs);
    for (const ggml_paged_run & run : runs) {
        const int32_t end = std::min(run.position + run.length, static_cast<int32_t>(cells.size()));
        for (int32_t position = run.position; position < end; ++position) {
            cells[position] = run.slot + position - run.position;
        }
    }
}

void hooks::unmask_positions(const CellTables & tables, int32_t sequence, int32_t last, float * row) {
    std::vector<ggml_paged_run> runs;
    tables.runs(sequence, runs);
    for (const ggml_paged_run & run : runs) {
        std::fill_n(row + run.position, std::clamp(last + 1 - run.position, 0, run.length), 0.0F);
    }
}

} // namespace ggml_paged
