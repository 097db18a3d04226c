// The hooks of libllama's own files under -DGGML_PAGED=OFF. No context or cache is ever given a pool.
#pragma once

#include <memory>
#include <vector>

struct ggml_backend_buffer_type;
struct ggml_tensor;

namespace ggml_paged {
class CellTables;
class PagedContext;
} // namespace ggml_paged

namespace ggml_paged::hooks {

struct Attention {
    ggml_tensor *q, *k, *v, *bias, *mask, *sinks, *v_mla;
    float scale;
    int layer;
};

constexpr auto ignore = [](auto &&...) {};
constexpr auto allow = [](auto &&...) { return true; };

constexpr auto adjust_params = ignore;
constexpr auto report = ignore;
constexpr auto cell_gains = ignore;
constexpr auto cell_loses = ignore;
constexpr auto cells_clear = ignore;
constexpr auto release_zeros_in = ignore;
constexpr auto purge_cells = ignore;
constexpr auto keep_rollback_snapshots = ignore;
constexpr auto finish_graph = ignore;
constexpr auto before_save = ignore;
constexpr auto order_images = ignore;
constexpr auto split_into_streams = ignore;
constexpr auto share_pool = [](std::initializer_list<ggml_tensor *>, auto) {};
constexpr auto map_positions = ignore;
constexpr auto unmask_positions = ignore;
constexpr auto mask_columns = allow;
constexpr auto needs_no_cell_lists = allow;
constexpr auto check_masks = allow;
constexpr auto before_seq_add = allow;
constexpr auto before_seq_div = allow;
constexpr auto place_batch = allow;
constexpr auto place_restored = allow;

constexpr auto attach = [](auto &) { return nullptr; };
constexpr auto kv_buffer_type = [](ggml_backend_buffer_type * stock) { return stock; };
constexpr auto lazy_if_on_cpu = kv_buffer_type;
constexpr auto rank_of = [](auto &&...) { return -1; };
constexpr auto view_of_streams = [](auto... arguments) { return ggml_view_3d(arguments...); };
constexpr auto shift_keys = [](auto &&...) { return false; };
constexpr auto build_attention = [](auto &, const Attention &) -> ggml_tensor * { return nullptr; };
constexpr auto add_adapters = [](auto &, auto, auto, auto, ggml_tensor * result) { return result; };
constexpr auto adapt_embeddings = [](auto &, auto, ggml_tensor * rows) { return rows; };

template <typename SlotInfo>
SlotInfo slot_info(bool) {
    return {};
}

template <typename SlotInfo>
std::vector<SlotInfo> slot_infos(bool) {
    return {};
}

} // namespace ggml_paged::hooks
