// Runs one scenario of ragged sequences, copies and removals on TINY_MODEL in three ways: stock, paged, and paged with
// a wrong block table entry. Prints, as JSON, how far each run's logits lie from those of stock with f32 KV.
// test_architectures.py checks the figures.
#include "contexts.h"

#include <random>

extern "C" bool wrong_block_enabled; // see wrong_block.c

namespace {

class Scenario {
public:
    explicit Scenario(const Context & context) : context_(context) {}

    std::vector<float> run() {
        llama_memory_t memory = context_.memory();
        extend({20, 37, 29});
        extend({1, 1, 1});
        extend({45, 3, 18});
        add_image(1);
        llama_memory_seq_cp(memory, 0, 3, -1, -1);
        extend({1, 1, 1, 1});
        llama_memory_seq_rm(memory, 2, -1, -1);
        extend({22, 64, 5, 9});
        // A recurrent state may refuse these two removals.
        llama_memory_seq_rm(memory, 3, context_.end_of(3) - 6, -1);
        llama_memory_seq_rm(memory, 0, origin() + 70, origin() + 75);
        llama_memory_seq_rm(memory, 2, -1, -1);
        llama_memory_seq_cp(memory, 1, 2, -1, -1);
        extend({19, 2, 7, 40});
        extend({1, 1, 1, 1});
        extend({0, 1});
        for (llama_seq_id sequence = 0; memory != nullptr && sequence < 4; ++sequence) {
            CHECK(context_.end_of(sequence) > origin() + 100);
        }
        return logits_;
    }

private:
    void decode(const std::vector<Token> & tokens) {
        const std::vector<float> more = context_.decode(tokens);
        CHECK(!more.empty() && ggml_paged_llama_check(context_.get()) != GGML_PAGED_INTERNAL);
        logits_.insert(logits_.end(), more.begin(), more.end());
    }

    void extend(const std::vector<int> & counts) {
        std::vector<Token> tokens;
        for (llama_seq_id sequence = 0; sequence < static_cast<llama_seq_id>(counts.size()); ++sequence) {
            for (int i = 0; i < counts[sequence]; ++i) {
                const auto id = static_cast<llama_token>(random_() % vocabulary_size());
                tokens.push_back({id, context_.next_position(sequence) + i, {sequence}});
            }
        }
        decode(tokens);
    }

    // Under M-RoPE an image's patches share one position. These patches arrive column by column, which is not the order
    // in which the mask ranks them. qwen4exp ranks them by cell in stock, so there they must arrive row by row.
    void add_image(llama_seq_id sequence) {
        const llama_rope_type rope = llama_model_rope_type(model());
        if (rope != LLAMA_ROPE_TYPE_MROPE && rope != LLAMA_ROPE_TYPE_IMROPE) {
            return;
        }
        const llama_pos start = context_.end_of(sequence);
        std::vector<Token> patches;
        for (int i = 0; i < 30; ++i) {
            std::vector<float> embedding(llama_model_n_embd_inp(model()));
            std::generate(embedding.begin(), embedding.end(),
                          [&] { return std::normal_distribution<float>()(random_); });
            const auto [row, column] = architecture() == "qwen4exp" ? std::pair(i / 5, i % 5) : std::pair(i % 6, i / 6);
            patches.push_back({0, start, {sequence}, embedding, start + row, start + column});
        }
        decode(patches);
    }

    const Context & context_;
    std::mt19937 random_{1};
    std::vector<float> logits_;
};

void keep_our_line(ggml_log_level level, const char * text, void * kept) {
    if (strncmp(text, "ggml-paged: ", 12) == 0) {
        static_cast<std::string *>(kept)->assign(text + 12, strlen(text) - 13);
    } else if (level == GGML_LOG_LEVEL_ERROR) {
        fputs(text, stderr);
    }
}

} // namespace

int main() {
    std::string description;
    llama_log_set(keep_our_line, &description);
    llama_context_params params = stock_params();
    params.n_ctx = 1024;
    params.n_seq_max = 4;
    params.n_ubatch = llama_model_is_diffusion(model()) ? 128 : 48; // Without a cache, a batch cannot be split.
    params.swa_full = false;

    wrong_block_enabled = false;
    const Context paged(true, params);
    const std::vector<float> ours = Scenario(paged).run();
    wrong_block_enabled = true;
    const std::vector<float> wrong = paged.stats().op_runs > 0 ? Scenario(Context(true, params)).run() : ours;

    // These settings avoid two faults of stock's sliding-window cache, which the pool does not have: stock never reuses
    // a shared cell, and its dry run of several micro-batches loses tokens that the first micro-batch still needs.
    if (ggml_paged_llama_check(paged.get()) == GGML_PAGED_OK) {
        params.swa_full = true;
        // A hybrid model's batches are split anyway, and PLaMo 2's result depends on where they are split.
        params.n_ubatch = llama_model_is_hybrid(model()) ? params.n_ubatch : 128;
    }
    params.kv_unified = llama_n_ctx_seq(paged.get()) == params.n_ctx;
    const std::vector<float> stock = Scenario(Context(false, params)).run();
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = GGML_TYPE_F32;
    const std::vector<float> reference = Scenario(Context(false, params)).run();

    printf(R"({"stock": %g, "paged": %g, "wrong": %g, "op_runs": %lld, "description": "%s"})",
           largest_difference(stock, reference), largest_difference(ours, reference),
           largest_difference(wrong, reference), static_cast<long long>(paged.stats().op_runs), description.c_str());
}
