// The engine's llama_context: sizes and creates it, and runs batches on it.
#pragma once

#include "cpp/cache/block_tables.h"
#include "cpp/cache/prefix/prefix.h"
#include "cpp/engine/model.h"
#include "ggml_paged/engine.h"

#include <algorithm>
#include <set>

namespace ggml_paged {

// Returns the size of the pool that a Context would have, and sets `warning` if it would warn that memory is short.
// `model` need not have its weights.
int32_t measure_kv_tokens(const Model & model, const ggml_paged_engine_params & params, std::string & warning);

// Owns a llama.cpp context, paged or stock, and the tables through which the scheduler sees the context's KV cache.
class Context {
public:
    Context(const Model & model, const ggml_paged_engine_params & params);

    const std::shared_ptr<Tables> & tables() const { return tables_; }
    int32_t batch_tokens() const {
        return std::min(batch_tokens_, static_cast<int32_t>(llama_n_batch(context_.get())));
    }
    // One batch holds this many tokens. That is more than a step's budget where a whole text must fit in a batch.
    int32_t batch_capacity() const { return static_cast<int32_t>(llama_n_ubatch(context_.get())); }
    bool keeps_a_cache() const { return llama_get_memory(context_.get()) != nullptr; }
    const llama_context & get() const { return *context_; }
    llama_context & get() { return *context_; }
    int32_t sequence_tokens() const { return static_cast<int32_t>(llama_n_ctx_seq(context_.get())); }

    bool runs_on_one_gpu() const;
    bool takes_drafts() const { return takes_drafts_; }

    // Gives the sequence an adapter of its own. Returns false if the adapter can only be set for a whole batch.
    // Repeating the call with the sequence's present adapter costs nothing.
    bool try_set_adapter(int32_t sequence, const Adapter & adapter);

    // Starts an empty batch, all of whose tokens will run under this adapter, and give embeddings or else logits.
    void start_batch(const Adapter & adapter, bool embeds);

    // Adds a chunk's tokens to the batch, and asks for the outputs of the last `outputs` of them. It leaves out the
    // images that the chunk starts with, which the caller computes. `prefix` gives each token's position.
    void add(const ggml_paged_chunk & chunk, const Prefix & prefix, int32_t outputs);
    void compute();

    // Returns the logits or the embedding of the computed batch's token number `row`, counted from 0. Where the model
    // pools embeddings, each token has the pooled vector of its sequence.
    const float * output(int32_t row, int32_t sequence) const;
    int32_t output_size() const;

    // Keeps the NaN in an overflowed sequence's KV from reaching later sequences. This may clear the whole cache, so
    // call it only when no sequence is running.
    void erase_overflow();

    // Returns the next warning, or null if there is none. The text is valid until the next call.
    const char * take_warning();

    // Gives the memory of free blocks back to the operating system. With `evict`, first evicts all cached blocks.
    void trim(bool evict);

    // Gives back the GPU memory that was mapped on demand and holds no block. Call this when no request is left.
    void on_idle();

    // Throws if a pool's reference counts disagree with its sequences.
    void check() const;

    // Fills in the fields that concern the cache and the op.
    void describe(ggml_paged_engine_info & info) const;

private:
    struct SequenceAdapter {
        Adapter adapter;
        bool is_per_sequence = true; // The result of try_set_adapter.
    };

    void set_up_snapshots(const ggml_paged_engine_params & params);
    void set_up_swap(const ggml_paged_engine_params & params);
    void set_for_context(const Adapter & adapter);

    std::string size_warning_;
    bool has_warned_ = false;
    int32_t batch_tokens_;
    int32_t kv_tokens_;
    llama_context_ptr context_;
    std::unique_ptr<llama_batch_ext, void (*)(llama_batch_ext *)> batch_;
    int32_t rows_ = 0;
    bool embeds_ = false;
    std::shared_ptr<Tables> tables_;
    BlockTables * stock_tables_ = nullptr; // Points to `tables_` if the context has no pool to schedule by.
    std::set<const Lora *> reserved_for_;  // The graph has room for the nodes of these adapters.
    std::vector<SequenceAdapter> sequence_adapters_;
    bool shares_prefixes_ = false;
    bool takes_drafts_ = false;
    std::string description_;
};

} // namespace ggml_paged
