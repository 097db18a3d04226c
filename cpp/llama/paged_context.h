// The state that ggml-paged adds to a llama_context.
#pragma once

#include "cpp/cache/tables.h"
#include "cpp/common/export.h"
#include "cpp/llama/adapters/sequence_adapters.h"
#include "cpp/llama/memory/kv_blocks.h"
#include "cpp/llama/trial/verdict.h"
#include "ggml_paged/llama.h"

#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

struct llm_graph_context;

namespace ggml_paged {

class CellTables;
class ExactGraphs;
class FusedOps;
class MatmulDispatch;

// This is the reason for stock attention in a layer that attends only to the keys that an indexer selects.
constexpr const char * sparse_attention = "sparse attention";

// Holds one llama_context's pools, and records which of its layers run the paged op.
class GGML_PAGED_CLASS_API PagedContext {
public:
    // Returns null if the context is not paged.
    static const PagedContext * of(const llama_context & context);

    // `pools` has a pool for each KV cache, with the sliding window's last. The pools are valid only while the
    // llama_context lives.
    PagedContext(const llama_context & context, std::vector<std::shared_ptr<CellTables>> pools, bool exact);

    // Describes a context whose memory cannot have a pool.
    PagedContext(const llama_context & context, std::string why_no_pool);

    const llama_context & context() const { return context_; }

    // These return the tables and the KV data of the full-attention pool, whose blocks a scheduler budgets. Both return
    // null if there is no such pool.
    std::shared_ptr<Tables> tables() const;
    const KvBlocks * content() const;

    // Returns the tables of the pool that this K tensor belongs to, or null if it belongs to no pool.
    CellTables * tables_of(const ggml_tensor * keys) const;

    // Gives the memory of the pools' free blocks back to the operating system, or to the GPU.
    void release_free_memory() const;

    // Returns how much GPU memory is mapped on demand, or nothing if the context has no such memory.
    std::optional<int64_t> on_demand_bytes() const;

    bool has_pools() const { return !pools_.empty(); }
    bool has_indexer() const;
    const std::vector<std::shared_ptr<CellTables>> & pools() const { return pools_; }
    const std::string & why_no_pool() const { return why_no_pool_; }

    // Throws if a pool disagrees with llama.cpp's cells.
    void check() const;

    // Returns the reason why every layer runs stock attention over the paged cells, or null if the op may run.
    const char * why_stock_attention() const { return why_stock_attention_; }
    void keep_stock_attention(const char * reason);

    // True if each batch's masks must agree with the op's plans before the op runs. See graph/mask_check.h.
    bool checks_masks() const { return is_unknown_ && why_stock_attention_ == nullptr; }

    MatmulDispatch & matmul() const { return *matmul_; }
    FusedOps & fused_ops() const { return *fused_ops_; }
    SequenceAdapters & adapters() { return adapters_; }

    bool is_exact() const { return exact_graphs_ != nullptr; }
    ExactGraphs & exact_graphs() const { return *exact_graphs_; }

    // How a layer computes attention, as the graph builder has found.
    struct Layer {
        bool paged = false;
        std::string detail; // The name of our kernel, or the reason for stock attention.

        ggml_backend_dev_t gpu = nullptr; // The GPU on which our kernels were asked to compute the layer, if any.

        // Our GPU kernels have refused the layer, and are not asked again.
        bool is_refused = false;

        // For a layer whose KV cache is on the CPU: batches of at least this many tokens run stock attention on a GPU.
        std::optional<int32_t> min_offloaded_tokens;

        bool is_offloaded() const { return min_offloaded_tokens.value_or(INT32_MAX) < INT32_MAX; }

        // For a layer whose KV cache is on a GPU: the kinds of batch for which our kernel has won its trial.
        std::optional<Verdict> verdict;

        bool leaves_some_batches_to_stock() const { return is_offloaded() || (verdict && !verdict->wins_all()); }

        // The layer runs a stock GPU kernel that reads every cell up to the last in use, other sequences' included.
        bool reads_all_cells = false;
    };

    Layer & layer(int index) { return layers_[index]; }
    const Layer & first_layer() const { return layers_.begin()->second; }
    void record_paged(int index, const char * kernel);
    void record_stock(int index, const std::string & reason);

    // True if any graph so far has left a layer to stock attention, or a later graph may.
    bool may_use_stock_attention() const;

    // True if any layer has Layer::reads_all_cells.
    bool reads_all_cells() const;

    // True if every attention layer runs the op, on the same GPU.
    bool runs_on_one_gpu() const;

    // True if any layer has its weights on the CPU, but runs stock attention on a GPU in large batches.
    bool offloads_a_cpu_layer() const;

    // True if llama.cpp builds this graph only to reserve memory. Its batch is a dummy, and it is never computed.
    bool only_reserves(const llm_graph_context & graph) const;

    // The length of the tensors that carry a batch's tables to a GPU. It only grows, so that graphs keep their shapes.
    int64_t & gpu_tables_length() { return gpu_tables_length_; }

    int64_t * op_counter() { return &op_runs_; }

    ggml_paged_llama_stats stats() const;

    // Returns the text of the log line that says what is paged, and why any layer is not.
    std::string describe() const;

private:
    const llama_context & context_;
    std::vector<std::shared_ptr<CellTables>> pools_;
    std::string why_no_pool_;
    const char * why_stock_attention_ = nullptr;
    bool is_unknown_ = false; // The architecture is not among the known_architectures.
    std::shared_ptr<MatmulDispatch> matmul_;
    std::shared_ptr<FusedOps> fused_ops_;
    std::shared_ptr<ExactGraphs> exact_graphs_;
    SequenceAdapters adapters_;

    std::map<int, Layer> layers_; // The layers of the latest graph that was built.
    bool has_used_stock_attention_ = false;
    int64_t gpu_tables_length_ = 0;
    int64_t op_runs_ = 0;
};

// True if no token attends to a later token.
bool is_causal(const llama_context & context);

// Returns the size of the context's KV cache, together with any recurrent state.
GGML_PAGED_API int64_t memory_bytes(const llama_context & context);

} // namespace ggml_paged
