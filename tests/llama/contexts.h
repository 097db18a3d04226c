// Test helpers that create and drive paged and stock llama.cpp contexts of the model that TINY_MODEL names.
#pragma once

#include "ggml_paged/llama.h"
#include "tests/c/check.h"

#include <llama-cpp.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string>
#include <vector>

inline llama_model * model() {
    static const llama_model_ptr loaded(llama_model_load_from_file(getenv("TINY_MODEL"), llama_model_default_params()));
    CHECK(loaded != nullptr);
    return loaded.get();
}

inline int errors_logged = 0;

// Counts and prints the errors that llama.cpp logs, and silences the rest of its log.
inline void count_errors() {
    const auto count = [](ggml_log_level level, const char * text, void *) {
        errors_logged += level == GGML_LOG_LEVEL_ERROR && fputs(text, stderr) >= 0 ? 1 : 0;
    };
    llama_log_set(count, nullptr);
}

inline int vocabulary_size() {
    return llama_vocab_n_tokens(llama_model_get_vocab(model()));
}

inline std::string architecture() {
    std::array<char, 64> name{};
    llama_model_meta_val_str(model(), "general.architecture", name.data(), name.size());
    return name.data();
}

// Returns the position at which sequences start. Llama 4's attention chunks are 8,192 tokens long whatever its file
// says, so its sequences start near the end of a chunk.
inline llama_pos origin() {
    return architecture() == "llama4" ? 8192 - 50 : 0;
}

// Returns infinity if the sizes differ or a value is NaN.
inline float largest_difference(const std::vector<float> & a, const std::vector<float> & b) {
    float largest = a.size() == b.size() ? 0 : INFINITY;
    for (size_t i = 0; i < a.size() && largest < INFINITY; ++i) {
        const float difference = a[i] == b[i] ? 0 : std::abs(a[i] - b[i]);
        largest = std::isnan(difference) ? INFINITY : std::max(largest, difference);
    }
    return largest;
}

struct Token {
    llama_token id;
    llama_pos position;
    std::vector<llama_seq_id> owners;

    // A patch of an image has these fields in place of the id.
    std::vector<float> embedding = {};
    llama_pos row = 0;
    llama_pos column = 0;
};

inline llama_context_params stock_params() {
    llama_context_params params = llama_context_default_params();
    params.n_ctx = 256;
    params.n_ubatch = 32; // so that a batch is placed in several steps
    params.n_seq_max = 6;
    params.n_threads = params.n_threads_batch = 1;
    params.kv_unified = true;
    return params;
}

using State = std::vector<uint8_t>;

class Context {
public:
    explicit Context(bool paged, llama_context_params params = stock_params()) {
        if (paged) { // The paged path must turn both of these back on.
            params.kv_unified = false;
            params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
        }
        ggml_paged_llama_params options;
        ggml_paged_llama_defaults(&options, sizeof(options));
        options.enabled = paged;
        context_.reset(ggml_paged_llama_init(model(), params, &options));
        CHECK(context_ != nullptr);
    }

    explicit Context(llama_context * context) : context_(context) {}

    llama_context * get() const { return context_.get(); }
    llama_memory_t memory() const { return llama_get_memory(get()); }
    llama_pos end_of(llama_seq_id sequence) const { return llama_memory_seq_pos_max(memory(), sequence) + 1; }
    llama_pos next_position(llama_seq_id sequence) const { return end_of(sequence) > 0 ? end_of(sequence) : origin(); }

    ggml_paged_llama_stats stats() const {
        ggml_paged_llama_stats stats;
        CHECK_OK(ggml_paged_llama_get_stats(get(), &stats, sizeof(stats)));
        return stats;
    }

    // Returns every token's logits, or an empty list if the batch does not fit. A context that pools embeddings has no
    // logits, and returns {0}.
    std::vector<float> decode(const std::vector<Token> & tokens) const {
        llama_batch_ext * batch = llama_batch_ext_init(get());
        for (const Token & token : tokens) {
            add(batch, token);
        }
        const int32_t result = llama_process(get(), LLAMA_PROCESS_TYPE_DECODE, batch);
        llama_batch_ext_free(batch);
        CHECK(result == 0 || result == 1);
        std::vector<float> logits;
        for (int32_t i = 0; result == 0 && i < static_cast<int32_t>(tokens.size()); ++i) {
            if (llama_pooling_type(get()) != LLAMA_POOLING_TYPE_NONE) {
                return {0};
            }
            const float * row = llama_get_logits_ith(get(), i);
            logits.insert(logits.end(), row, row + vocabulary_size());
        }
        return logits;
    }

    State save() const {
        State state(llama_state_get_size(get()));
        CHECK(llama_state_get_data(get(), state.data(), state.size()) == state.size());
        return state;
    }

    State save(llama_seq_id sequence) const {
        State state(llama_state_seq_get_size(get(), sequence));
        CHECK(llama_state_seq_get_data(get(), state.data(), state.size(), sequence) == state.size());
        return state;
    }

    bool load(const State & state) const { return llama_state_set_data(get(), state.data(), state.size()) > 0; }

    bool load(const State & state, llama_seq_id sequence) const {
        return llama_state_seq_set_data(get(), state.data(), state.size(), sequence) > 0;
    }

private:
    static void add(llama_batch_ext * batch, const Token & token) {
        const llama_embd embedding{token.embedding.data(), 1, token.embedding.size()};
        const int32_t row = token.embedding.empty() ? llama_batch_ext_add_token(batch, token.owners[0], token.id)
                                                    : llama_batch_ext_add_embd(batch, token.owners[0], embedding);
        CHECK(row >= 0);
        for (size_t i = 1; i < token.owners.size(); ++i) {
            llama_batch_ext_add_seq(batch, row, token.owners[i]);
        }
        const std::array<llama_pos, 4> place = {token.position, token.row, token.column, 0};
        llama_batch_ext_set_pos(batch, row, place.data());
        llama_batch_ext_set_output_logits(batch, row, true);
    }

    llama_context_ptr context_;
};
