#pragma once

#include "cpp/cache/tables.h"
#include "cpp/llama/memory/kv_blocks.h"
#include "ggml_paged/llama.h"

#include <map>
#include <memory>
#include <string>
#include <vector>

namespace ggml_paged {

class CellTables;
class ExactGraphs;

// The paged side of one llama_context: its pools, and which of its layers run the op.
class GGML_PAGED_API PagedContext {
public:
    // Null for a context that is not paged.
    static const PagedContext * of(const llama_context & context);

    // One for each KV cache, that of the sliding window last. They are valid only while the llama_context lives.
    PagedContext(std::vector<std::shared_ptr<CellTables>> pools, bool exact);

    // For a model whose cache cannot take a pool.
    explicit PagedContext(std::string why_no_pool) : why_no_pool_(std::move(why_no_pool)) {}

    // Of the pool that holds whole sequences, by which a scheduler counts. Null if there is none.
    std::shared_ptr<Tables> tables() const;
    const KvBlocks * content() const;

    // The same pool, if sequences can share its blocks.
    CellTables * shareable_tables() const;

    // Null for a tensor of no pool.
    const CellTables * tables_of(const ggml_tensor * keys) const;

    bool has_pools() const { return !pools_.empty(); }

    // Throws if a pool differs from its cells.
    void check() const;

    // Whether GGML_PAGED_KERNEL=stock has asked for what a back end with no kernel of ours gets.
    bool keeps_stock_attention() const { return keeps_stock_attention_; }

    bool is_exact() const { return exact_graphs_ != nullptr; }
    ExactGraphs & exact_graphs() { return *exact_graphs_; }

    // What a stored prefix's model_id must add, if it is to be exact mode's own bits. Empty outside that mode.
    std::string arithmetic() const;

    struct Card {
        int32_t device = -1; // CUDA's number
        std::string why_not;
    };

    // Remembered, because ggml takes a millisecond to say where a device is.
    const Card & card_of(ggml_backend_dev_t device);

    void record_paged(int layer, const char * kernel);
    void record_stock(int layer, const std::string & reason);
    int64_t * op_counter() { return &op_runs_; }

    ggml_paged_llama_stats stats() const;
    std::string describe() const;

private:
    std::vector<std::shared_ptr<CellTables>> pools_;
    std::string why_no_pool_;
    bool keeps_stock_attention_ = false;
    std::shared_ptr<ExactGraphs> exact_graphs_;

    struct Layer {
        bool paged;
        std::string detail; // our kernel, or the reason for stock's
    };

    std::map<int, Layer> layers_; // as of the latest graph built
    std::map<ggml_backend_dev_t, Card> cards_;
    int64_t op_runs_ = 0;
};

// What the context's KV cache, or any other memory that it has, takes.
GGML_PAGED_API int64_t memory_bytes(const llama_context & context);

} // namespace ggml_paged
