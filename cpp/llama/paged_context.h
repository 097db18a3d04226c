#pragma once

#include "cpp/cache/tables.h"
#include "cpp/llama/kv_blocks.h"
#include "ggml_paged/llama.h"

#include <map>
#include <memory>
#include <set>
#include <string>

namespace ggml_paged {

// The paged side of one llama_context: its pool, and which of its layers run the op.
class GGML_PAGED_API PagedContext {
public:
    // Null for a context that is not paged.
    static const PagedContext * of(const llama_context & context);

    // `key_tensors` are those whose cells `tables` describes.
    PagedContext(std::shared_ptr<Tables> tables, std::shared_ptr<const KvBlocks> content,
                 std::set<const ggml_tensor *> key_tensors)
        : tables_(std::move(tables)), content_(std::move(content)), key_tensors_(std::move(key_tensors)) {}

    // For a model whose cache cannot take a pool.
    explicit PagedContext(std::string why_no_pool) : why_no_pool_(std::move(why_no_pool)) {}

    // Null without a pool. Valid only while the llama_context lives.
    const std::shared_ptr<Tables> & tables() const { return tables_; }
    const KvBlocks * content() const { return content_.get(); }
    bool in_pool(const ggml_tensor * keys) const { return key_tensors_.count(keys) > 0; }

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
    std::shared_ptr<Tables> tables_;
    std::shared_ptr<const KvBlocks> content_;
    std::set<const ggml_tensor *> key_tensors_;
    std::string why_no_pool_;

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
