#pragma once

#include "cpp/cache/block_tables.h"
#include "cpp/engine/model.h"
#include "cpp/llama/memory/kv_blocks.h"
#include "ggml_paged/engine.h"

#include <algorithm>

namespace ggml_paged {

// A llama.cpp context, paged or stock, and the tables through which a scheduler sees its cache.
class Context {
public:
    Context(const Model & model, const ggml_paged_engine_params & params);

    const std::shared_ptr<Tables> & tables() const { return tables_; }
    int32_t batch_tokens() const {
        return std::min(batch_tokens_, static_cast<int32_t>(llama_n_batch(context_.get())));
    }
    int32_t sequence_tokens() const { return static_cast<int32_t>(llama_n_ctx_seq(context_.get())); }

    void start_batch(const Adapter & adapter);

    // Its last `outputs` tokens get logits. Rows count the batch's tokens from 0.
    void add(const ggml_paged_chunk & chunk, int32_t outputs);
    void compute();

    const float * logits(int32_t row) const;

    // Call it after a sequence has overflowed, once no sequence runs, so that its NaN reaches no later one.
    void erase_overflow();

    // Null if there is none. Valid until the next call.
    const char * take_warning();

    void trim(bool evict);

    // Throws if a pool differs from what its sequences hold.
    void check() const;

    // Fills in the fields that concern the cache and the op.
    void describe(ggml_paged_engine_info & info) const;

private:
    void set_up_swap(const ggml_paged_engine_params & params);

    std::string size_warning_;
    bool has_warned_ = false;
    int32_t batch_tokens_;
    int32_t kv_tokens_;
    llama_context_ptr context_;
    std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)> batch_;
    int32_t rows_ = 0;
    std::shared_ptr<Tables> tables_;
    BlockTables * ledger_ = nullptr; // `tables_`, if the context has no pool of its own
    const KvBlocks * content_ = nullptr;
    Adapter adapter_;
    bool shares_ = false;
    std::string description_;
};

} // namespace ggml_paged
