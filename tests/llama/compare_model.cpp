// Runs one story of ragged sequences, copies and removals on TINY_MODEL: stock, paged, and paged with a wrong table
// entry. Prints how far each one's logits lie from stock's with f32 KV, as JSON. test_architectures.py judges.
#include "contexts.h"

#include <random>

extern "C" bool wrong_block_enabled; // see wrong_block.c

namespace {

class Story {
public:
    explicit Story(const Context & context) : context_(context) {}

    std::vector<float> tell() {
        llama_memory_t memory = context_.memory();
        extend({20, 37, 29});
        extend({1, 1, 1});
        extend({45, 3, 18});
        show_image(1);
        llama_memory_seq_cp(memory, 0, 3, -1, -1);
        extend({1, 1, 1, 1});
        llama_memory_seq_rm(memory, 2, -1, -1);
        extend({22, 64, 5, 9});
        // A recurrent state may refuse these two.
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

    // Under M-RoPE its patches share one position. They come column by column, which is not the order of their mask.
    void show_image(llama_seq_id sequence) {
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
            patches.push_back({0, start, {sequence}, embedding, start + i % 6, start + i / 6});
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
    params.n_ubatch = llama_model_is_diffusion(model()) ? 128 : 48; // with no cache, a batch cannot be split
    params.swa_full = false;

    wrong_block_enabled = false;
    const Context paged(true, params);
    const std::vector<float> ours = Story(paged).tell();
    wrong_block_enabled = true;
    const std::vector<float> wrong = paged.stats().op_runs > 0 ? Story(Context(true, params)).tell() : ours;

    // Stock is spared two faults of its own window cache, which the pool has not: it never reuses a shared cell, and
    // its dry run of several micro-batches loses tokens that the first still needs.
    if (ggml_paged_llama_check(paged.get()) == GGML_PAGED_OK) {
        params.swa_full = true;
        // A hybrid's batches are split anyway, and PLaMo 2's result depends on where.
        params.n_ubatch = llama_model_is_hybrid(model()) ? params.n_ubatch : 128;
    }
    params.kv_unified = llama_n_ctx_seq(paged.get()) == params.n_ctx;
    const std::vector<float> stock = Story(Context(false, params)).tell();
    params.flash_attn_type = LLAMA_FLASH_ATTN_TYPE_DISABLED;
    params.type_k = params.type_v = GGML_TYPE_F32;
    const std::vector<float> exact = Story(Context(false, params)).tell();

    printf(R"({"stock": %g, "paged": %g, "wrong": %g, "op_runs": %lld, "description": "%s"})",
           largest_difference(stock, exact), largest_difference(ours, exact), largest_difference(wrong, exact),
           static_cast<long long>(paged.stats().op_runs), description.c_str());
}
