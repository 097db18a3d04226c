#pragma once

#include "cpp/cache/block_tables.h"
#include "cpp/llama/engine/model.h"
#include "ggml_paged/engine.h"

namespace ggml_paged {

// A llama.cpp context, paged or stock, and the tables through which a scheduler sees its cache.
class Context {
public:
    Context(const Model & model, const ggml_paged_engine_params & params);

    const std::shared_ptr<Tables> & tables() const { return tables_; }
    int32_t batch_tokens() const { return static_cast<int32_t>(llama_n_batch(context_.get())); }
    int32_t sequence_tokens() const { return static_cast<int32_t>(llama_n_ctx_seq(context_.get())); }

    void start_batch();

    // Returns the row of the chunk's first token. Its last gets logits if it samples, and all do with `all_logits`.
    int32_t add(const ggml_paged_chunk & chunk, bool all_logits);

    void compute();
    const float * logits(int32_t row) const { return llama_get_logits_ith(context_.get(), row); }
    int32_t sample(llama_sampler & sampler, int32_t row) { return llama_sampler_sample(&sampler, context_.get(), row); }

    // Fills in the fields that concern the cache and the op.
    void describe(ggml_paged_engine_info & info) const;

private:
    llama_context_ptr context_;
    std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)> batch_;
    int32_t rows_ = 0;
    std::shared_ptr<Tables> tables_;
    BlockTables * ledger_ = nullptr; // `tables_`, if the context has no pool of its own
    std::string description_;
};

} // namespace ggml_paged
