// Scatters, shares, restores and shifts sequences in a paged context of a sparse-attention model. The oracle is a
// separate stock context for each sequence. Prints how far each token's logits lie from the oracle's, as a fraction of
// the largest, in a line for each step. test_sparse.py checks the figures.
#include "contexts.h"

#include <random>

namespace {

constexpr int sequences = 4;

class SparseTrial {
public:
    SparseTrial() : paged_(true, params_for(sequences)) {
        for (int i = 0; i < sequences; ++i) {
            oracles_.emplace_back(false, params_for(1));
        }
    }

    void run() {
        extend("ragged", {70, 41, 9});
        extend("decoded", {1, 1, 1}, 12);
        remove(0);
        add_image(1); // Its first patches fill a high block, and the others take the low blocks that are now free.
        extend("scattered", {5, 30, 50});

        llama_memory_seq_cp(paged_.memory(), 1, 3, -1, -1);
        CHECK(oracles_[3].load(oracles_[1].save(0), 0));
        extend("shared", {0, 1, 0, 1}, 12);
        if (llama_memory_can_shift(paged_.memory())) {
            shift(3, 18, 13);
            extend("shifted", {0, 10, 0, 20});
        }

        remove(0);
        CHECK(paged_.load(paged_.save(1), 0) && oracles_[0].load(oracles_[1].save(0), 0));
        extend("restored", {20, 3});

        const State ours = paged_.save(2);
        remove(1);
        CHECK(paged_.load(oracles_[2].save(0), 2) && oracles_[1].load(ours, 0) && paged_.load(ours, 1));
        extend("exchanged", {0, 15, 15});

        CHECK(paged_.load(paged_.save()));
        extend("reloaded", {1, 1, 1, 1}, 6);

        if (architecture() == "minimax-m3") {
            load_split_context();
            extend("split", {2, 2, 2, 2}, 3);
        }
    }

private:
    // In f16, stock's attention rounds its sums, so their order would change which keys a later layer selects.
    static llama_context_params params_for(int count) {
        llama_context_params params = stock_params();
        params.n_ctx = 1024;
        params.n_seq_max = count;
        params.n_threads = params.n_threads_batch = count > 1 ? 2 : 1;
        params.type_k = params.type_v = GGML_TYPE_BF16;
        return params;
    }

    // Version 0.2.0 kept this model's cache split, and its users may have saved whole contexts.
    void load_split_context() {
        llama_context_params params = params_for(sequences);
        params.kv_unified = false;
        const Context split(false, params);
        for (int sequence = 0; sequence < sequences; ++sequence) {
            remove(sequence);
            std::vector<Token> tokens;
            for (int i = 0; i < 25 * sequence; ++i) {
                tokens.push_back({static_cast<llama_token>(random_() % vocabulary_size()), i, {0}});
                oracles_[sequence].decode({tokens.back()});
                tokens.back().owners = {sequence};
            }
            CHECK(tokens.empty() || !split.decode(tokens).empty());
        }
        paged_.decode({{1, 0, {0}}}); // The load must drop this token.
        CHECK(paged_.load(split.save()) && paged_.end_of(0) == 0 && paged_.end_of(3) == 75);
    }

    void remove(int sequence) {
        CHECK(llama_memory_seq_rm(paged_.memory(), sequence, -1, -1));
        llama_memory_clear(oracles_[sequence].memory(), false);
    }

    // Drops `count` tokens after the first `kept`, as a context shift does.
    void shift(int sequence, int kept, int count) {
        for (const auto & [memory, id] : {std::pair(paged_.memory(), sequence), {oracles_[sequence].memory(), 0}}) {
            CHECK(llama_memory_seq_rm(memory, id, kept, kept + count));
            llama_memory_seq_add(memory, id, kept + count, -1, -count);
        }
    }

    void extend(const char * step, const std::vector<int> & counts, int times = 1) {
        printf("\n%s", step);
        for (int time = 0; time < times; ++time) {
            std::vector<Token> batch;
            for (int sequence = 0; sequence < static_cast<int>(counts.size()); ++sequence) {
                for (int i = 0; i < counts[sequence]; ++i) {
                    const auto id = static_cast<llama_token>(random_() % vocabulary_size());
                    batch.push_back({id, paged_.end_of(sequence) + i, {sequence}});
                }
            }
            compare(batch);
        }
    }

    void add_image(int sequence) {
        if (llama_model_rope_type(model()) != LLAMA_ROPE_TYPE_IMROPE) {
            return;
        }
        printf("\nimage");
        const llama_pos start = paged_.end_of(sequence);
        std::vector<Token> patches;
        for (int i = 0; i < 49; ++i) {
            std::vector<float> embedding(llama_model_n_embd_inp(model()));
            std::generate(embedding.begin(), embedding.end(),
                          [&] { return std::normal_distribution<float>()(random_); });
            patches.push_back({0, start, {sequence}, embedding, start + i / 7, start + i % 7});
        }
        compare(patches);
    }

    // The batch must be sorted by sequence.
    void compare(const std::vector<Token> & batch) {
        const std::vector<float> actual = paged_.decode(batch);
        CHECK(!actual.empty());
        CHECK_OK(ggml_paged_llama_check(paged_.get()));
        auto row = actual.begin();
        for (int sequence = 0; sequence < sequences; ++sequence) {
            std::vector<Token> own;
            for (const Token & token : batch) {
                if (token.owners[0] == sequence) {
                    own.emplace_back(token).owners = {0};
                }
            }
            const std::vector<float> expected = own.empty() ? std::vector<float>() : oracles_[sequence].decode(own);
            CHECK(expected.size() == own.size() * vocabulary_size());
            for (auto right = expected.begin(); right != expected.end(); right += vocabulary_size()) {
                const auto end = right + vocabulary_size();
                printf(" %g", largest_difference({row, row + vocabulary_size()}, {right, end}) /
                                  *std::max_element(right, end));
                row += vocabulary_size();
            }
        }
    }

    Context paged_;
    std::vector<Context> oracles_;
    std::mt19937 random_{1};
};

} // namespace

int main() {
    count_errors();
    SparseTrial().run();
    return errors_logged;
}
