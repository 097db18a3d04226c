// Rotates the keys whose positions have been shifted, and no others.
//
// Stock rotates every key in the cache, most of them by an angle of zero, and applies RoPE's attention factor again as
// it does. That would scale or round the keys of other sequences and of cached blocks, and touch the memory of the
// whole pool. So llama.cpp's K-shift graph is built here for each run of shifted cells, without that factor.
#include "cpp/llama/memory/cell_tables.h"
#include "cpp/llama/paged_context.h"

#include <ggml-cpp.h>
#include <llama-context.h>
#include <llama-impl.h>
#include <llama-model.h>

#include <algorithm>
#include <cmath>
#include <cstring>

namespace ggml_paged {
namespace {

using Access = ggml_paged_cache_access;

// While this object lives, the cache looks as if it had only `count` of its cells, from `first` on.
class NarrowedCache {
public:
    NarrowedCache(llama_kv_cache & cache, ggml_context * views, uint32_t first, uint32_t count) : cache_(cache) {
        cells_.resize(count);
        for (uint32_t i = 0; i < count; ++i) {
            const llama_pos shift = Access::cells(cache).get_shift(first + i);
            cells_.pos_set(i, std::max(0, -shift));
            cells_.pos_add(i, shift);
        }
        for (const auto & layer : Access::layers(cache)) {
            const size_t row_bytes = layer.k->nb[1];
            keys_.push_back(ggml_view_2d(views, layer.k, layer.k->ne[0], count, row_bytes, first * row_bytes));
        }
        exchange();
    }

    NarrowedCache(const NarrowedCache &) = delete;
    NarrowedCache & operator=(const NarrowedCache &) = delete;
    ~NarrowedCache() { exchange(); }

private:
    void exchange() noexcept {
        std::swap(cells_, Access::cells(cache_));
        for (size_t i = 0; i < keys_.size(); ++i) {
            std::swap(keys_[i], Access::layers(cache_)[i].k);
        }
    }

    llama_kv_cache & cache_;
    llama_kv_cells cells_;
    std::vector<ggml_tensor *> keys_; // [layer]
};

// Keeps a RoPE node from scaling keys a second time. Under YaRN that means cancelling a factor that ggml applies.
void remove_attention_factor(ggml_tensor & rope) {
    struct {
        float frequency_scale, extrapolation, attention_factor;
    } params{};
    constexpr int first_param = 6;
    std::memcpy(&params, &rope.op_params[first_param], sizeof(params));
    params.attention_factor = params.extrapolation != 0 ? 1 / (1 + 0.1F * std::log(1 / params.frequency_scale)) : 1;
    std::memcpy(&rope.op_params[first_param], &params, sizeof(params));
}

// Runs llama.cpp's K-shift on all the keys of `cache`, which may be narrowed. Returns false if the back end fails.
bool rotate(llama_context & context, const llama_kv_cache & cache) {
    ggml_backend_sched_reset(context.get_sched());
    llm_graph_result * result = context.get_gf_res_reserve();
    result->reset();
    ggml_cgraph * graph = Access::shift_graph(cache, result, context);
    if (ggml_graph_n_nodes(graph) == 0) {
        return true;
    }
    for (int i = 0; i < ggml_graph_n_nodes(graph); ++i) {
        if (ggml_tensor * node = ggml_graph_node(graph, i); node->op == GGML_OP_ROPE) {
            remove_attention_factor(*node);
        }
    }
    if (!ggml_backend_sched_alloc_graph(context.get_sched(), graph)) {
        return false;
    }
    result->set_inputs(nullptr);
    const ggml_status status = context.graph_compute(graph, false);
    ggml_backend_sched_synchronize(context.get_sched());
    return status == GGML_STATUS_SUCCESS;
}

bool rotate_runs(llama_context & context, llama_kv_cache & cache) {
    llama_kv_cells & cells = Access::cells(cache);
    std::vector<KvBlocks::Copy> runs;
    for (uint32_t cell = cells.used_min(); cell < cells.used_max_p1(); ++cell) {
        if (!cells.is_empty(cell) && cells.get_shift(cell) != 0) {
            KvBlocks::add_copy(runs, static_cast<int32_t>(cell), static_cast<int32_t>(cell));
        }
    }
    const ggml_context_ptr views(ggml_init({Access::layers(cache).size() * ggml_tensor_overhead(), nullptr, true}));
    for (const KvBlocks::Copy & run : runs) {
        ggml_reset(views.get());
        if (const NarrowedCache narrowed(cache, views.get(), run.from, run.cells); !rotate(context, cache)) {
            return false;
        }
        Access::clear_shifts(cells, run.from, run.cells);
    }
    return true;
}

} // namespace

// A cache that is split by sequence is rotated whole, because llama.cpp's graph must span all its streams. That harms
// no shared KV, since such a cache shares no cell and caches no block.
bool hooks::shift_keys(llama_context & context, llama_kv_cache & cache) {
    if (PagedContext::of(context) == nullptr || !cache.get_can_shift() ||
        context.get_model().hparams.rope_type == LLAMA_ROPE_TYPE_NONE) {
        return false;
    }
    if (const auto & tables = Access::cells(cache).paged) {
        tables->content().flush();
    }
    if (cache.get_n_stream() > 1 ? rotate(context, cache) : rotate_runs(context, cache)) {
        Access::reset_shifts(cache);
    } else {
        LLAMA_LOG_ERROR("ggml-paged: the back end could not compute a K-shift\n");
    }
    return true;
}

} // namespace ggml_paged
