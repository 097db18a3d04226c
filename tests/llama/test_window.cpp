// Rolls back drafts in a sliding window's cache that is short of free blocks. It prints how many rollbacks it made, and
// after how many of them keys of the window were missing. With an argument, it makes one batch that is too large for
// such keys to be kept, and prints what decoding gives with and without a rollback after it.
#include "contexts.h"

#include <random>

namespace {

void roll_back_past_the_room(const llama_context_params & params) {
    for (const bool rolls_back : {true, false}) {
        const Context context(true, params);
        std::vector<Token> tokens(600);
        for (int i = 0; i < 600; ++i) {
            tokens[i] = {i % 256, i, {0}};
        }
        CHECK(!context.decode(tokens).empty());
        const llama_pos next = rolls_back ? llama_memory_seq_pos_min(context.memory(), 0) + 2 : 600;
        CHECK(llama_memory_seq_rm(context.memory(), 0, next, -1));
        puts(context.decode({{1, next, {0}}}).empty() ? "refused" : "computed");
    }
}

} // namespace

int main(int argc, char **) {
    count_errors();
    llama_context_params params = stock_params();
    params.n_ctx = 4096;
    params.swa_full = false;
    if (argc > 1) {
        roll_back_past_the_room(params);
        return 0;
    }
    const Context context(true, params);
    const int window = llama_model_n_swa(model());
    constexpr int drafts = 3;

    std::mt19937 random(1);
    int rollbacks = 0;
    int incomplete = 0;
    for (int step = 0; step < 60; ++step) {
        // As in llama-server, the drafts come first, and a prompt fills later micro-batches of the same batch.
        std::vector<Token> tokens;
        const llama_seq_id prefilling = step % 6;
        for (llama_seq_id turn = 1; turn <= 6; ++turn) {
            const llama_seq_id sequence = (prefilling + turn) % 6;
            const int count = sequence == prefilling ? 30 + static_cast<int>(random() % 20) : 1 + drafts;
            for (int i = 0; i < count; ++i) {
                tokens.push_back({i, context.end_of(sequence) + i, {sequence}});
            }
        }
        CHECK(!context.decode(tokens).empty());
        for (llama_seq_id sequence = 0; sequence < 6; ++sequence) {
            if (sequence != prefilling) {
                const llama_pos next = context.end_of(sequence) - drafts;
                CHECK(llama_memory_seq_rm(context.memory(), sequence, next, -1));
                ++rollbacks;
                incomplete += llama_memory_seq_pos_min(context.memory(), sequence) > std::max(0, next - window + 1);
            }
        }
        CHECK_OK(ggml_paged_llama_check(context.get()));
    }
    CHECK(context.stats().op_runs > 0);
    printf("%d %d\n", rollbacks, incomplete);
}
