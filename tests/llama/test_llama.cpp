// Makes the same llama.cpp API calls on a paged context and on a stock context, and compares the results.
#include "contexts.h"
#include "cpp/llama/paged_context.h"
#include "tests/c/harness.h"

#include <random>

namespace {

constexpr int sequences = 6;
constexpr int cells = 256;

class Pair {
public:
    Context paged;
    Context stock;
    std::mt19937 random{1};

    explicit Pair(const llama_context_params & params = stock_params()) : paged(true, params), stock(false, params) {}

    int draw(int below) { return static_cast<int>(random() % below); }

    template <typename Call>
    void both(const Call & call) {
        call(stock.memory());
        call(paged.memory());
        CHECK_OK(ggml_paged_llama_check(paged.get()));
    }

    std::vector<Token> continuation(const std::vector<llama_seq_id> & owners, int count) {
        std::vector<Token> tokens(count);
        for (int i = 0; i < count; ++i) {
            tokens[i] = {draw(256), stock.end_of(owners[0]) + i, owners};
        }
        return tokens;
    }

    // Returns whether the batch fitted, which must be the same in both contexts. The tolerance allows for rounding,
    // which moves a logit by about a thousandth.
    bool decode(const std::vector<Token> & tokens) {
        const std::vector<float> expected = stock.decode(tokens);
        const int64_t earlier_runs = paged.stats().op_runs;
        const std::vector<float> actual = paged.decode(tokens);
        CHECK(largest_difference(actual, expected) < 0.02F);
        CHECK((paged.stats().op_runs > earlier_runs) == !actual.empty());
        CHECK_OK(ggml_paged_llama_check(paged.get()));
        return !actual.empty();
    }
};

TEST(paging_is_enabled_for_one_context_alone) {
    Pair pair;
    CHECK(pair.decode(pair.continuation({0}, 40)));
    CHECK(pair.paged.stats().paged_layers == 3 && pair.paged.stats().op_runs == 6);
    CHECK(pair.stock.stats().paged_layers == 0 && pair.stock.stats().op_runs == 0);
    CHECK(llama_n_ctx_seq(pair.paged.get()) == cells);

    const llama_context_ptr plain(llama_init_from_model(model(), llama_context_default_params()));
    CHECK(ggml_paged_llama_check(plain.get()) == GGML_PAGED_UNSUPPORTED);
}

TEST(whatever_fits_stock_fits_the_pool) {
    Pair pair;
    for (int i = 0; i < cells; ++i) {
        CHECK(pair.decode(pair.continuation({i % sequences}, 1)));
    }
    CHECK(!pair.decode(pair.continuation({0}, 1)));
}

TEST(a_token_may_belong_to_several_sequences) {
    Pair pair;
    CHECK(pair.decode(pair.continuation({0, 1, 2}, 21)));
    pair.both([](llama_memory_t memory) {
        llama_memory_seq_cp(memory, 0, 1, -1, -1);
    }); // Sequence 1 already has these cells.
    for (int sequence = 0; sequence < 3; ++sequence) {
        CHECK(pair.decode(pair.continuation({sequence}, 5)));
    }
}

TEST(a_whole_state_passes_from_stock_to_paged) {
    Pair pair;
    CHECK(pair.decode(pair.continuation({3}, 50)));
    CHECK(!pair.stock.decode(pair.continuation({1}, 19)).empty());
    CHECK(pair.paged.load(pair.stock.save()));
    CHECK(pair.decode(pair.continuation({1}, 3)));
    CHECK(pair.decode(pair.continuation({3}, 3)));
}

TEST(a_context_may_stop_being_causal) {
    Pair pair;
    for (const bool causal : {false, true}) {
        llama_set_causal_attn(pair.paged.get(), causal);
        llama_set_causal_attn(pair.stock.get(), causal);
        CHECK(pair.decode(pair.continuation({0}, 20)));
        CHECK(pair.paged.stats().op_runs == (causal ? 6 : 3));
    }
}

TEST(pooled_embeddings_match_stock) {
    for (const auto pooling : {LLAMA_POOLING_TYPE_MEAN, LLAMA_POOLING_TYPE_LAST}) {
        llama_context_params params = stock_params();
        params.embeddings = true;
        params.n_seq_max = 2;
        params.pooling_type = pooling;
        Pair pair(params);
        std::vector<Token> batch = pair.continuation({0}, 19);
        const std::vector<Token> second = pair.continuation({1}, 9);
        batch.insert(batch.end(), second.begin(), second.end());
        CHECK(pair.decode(batch) && pair.paged.stats().op_runs > 0);
        for (const int sequence : {0, 1}) {
            const auto embedding = [&](const Context & context) {
                const float * first = llama_get_embeddings_seq(context.get(), sequence);
                return std::vector<float>(first, first + llama_model_n_embd(model()));
            };
            CHECK(largest_difference(embedding(pair.paged), embedding(pair.stock)) < 0.02F);
        }
    }
}

void shift_context(const Context & context, int sequence) {
    llama_memory_seq_rm(context.memory(), sequence, 4, 24);
    llama_memory_seq_add(context.memory(), sequence, 24, -1, -20);
}

TEST(one_sequences_context_shift_changes_no_bit_of_anothers_logits) {
    const auto logits_of_the_other = [](bool shifts) {
        Pair pair;
        CHECK(pair.decode(pair.continuation({0, 1}, 70)));
        if (shifts) {
            shift_context(pair.paged, 0);
            CHECK(pair.paged.end_of(0) == 50);
        }
        return pair.paged.decode(pair.continuation({1}, 3));
    };
    const std::vector<float> unshifted = logits_of_the_other(false);
    CHECK(!unshifted.empty() && logits_of_the_other(true) == unshifted);
}

TEST(a_shift_with_too_few_free_cells_changes_nothing_and_can_be_retried) {
    Pair pair;
    CHECK(pair.decode(pair.continuation({0, 1}, 200)));
    shift_context(pair.paged, 0);
    CHECK(pair.paged.end_of(0) == 200 && pair.paged.decode(pair.continuation({0}, 1)).empty());
    CHECK(pair.decode(pair.continuation({1}, 1)));

    pair.both([](llama_memory_t memory) { llama_memory_seq_rm(memory, 1, -1, -1); });
    shift_context(pair.paged, 0);
    shift_context(pair.stock, 0);
    CHECK(pair.decode(pair.continuation({0}, 5)));
}

TEST(a_prefix_whose_cells_are_shifted_or_cleared_no_longer_hits) {
    Pair pair;
    ggml_paged::Tables & tables = *ggml_paged::PagedContext::of(*pair.paged.get())->tables();
    ggml_paged::Prefix prefix;
    const std::vector<Token> prompt = pair.continuation({0}, 64);
    for (const Token & token : prompt) {
        prefix.tokens.push_back(token.id);
    }
    const auto blocks_hit = [&] { return tables.prefixes().locate(prefix, 4).size(); };
    CHECK(pair.decode(prompt));
    tables.prefixes().publish(0, prefix, 64);
    CHECK(blocks_hit() == 4);
    pair.both([](llama_memory_t memory) { llama_memory_seq_add(memory, 0, 40, -1, 3); });
    CHECK(blocks_hit() == 2);
    pair.both([](llama_memory_t memory) { llama_memory_clear(memory, true); });
    CHECK(blocks_hit() == 0 && tables.pool().free_blocks() == tables.pool().blocks());
}

void change_memory_at_random(Pair & pair) {
    const int sequence = pair.draw(sequences);
    const int other = (sequence + 1 + pair.draw(sequences - 1)) % sequences;
    const int from = pair.draw(pair.stock.end_of(sequence) + 1);
    const int count = 1 + pair.draw(20);
    switch (pair.draw(12)) {
        case 0: pair.both([&](llama_memory_t memory) { llama_memory_seq_keep(memory, sequence); }); break;
        case 1:
        case 2: pair.both([&](llama_memory_t memory) { llama_memory_seq_rm(memory, sequence, from, -1); }); break;
        case 3:
        case 4:
            pair.both([&](llama_memory_t memory) { llama_memory_seq_rm(memory, sequence, from, from + count); });
            break;
        case 5: {
            const State state = pair.paged.save(sequence);
            CHECK(pair.paged.load(state, other) == pair.stock.load(state, other));
            break;
        }
        default:
            pair.both([&](llama_memory_t memory) {
                llama_memory_seq_rm(memory, other, -1, -1);
                llama_memory_seq_cp(memory, sequence, other, 0, from);
            });
    }
}

TEST(after_random_copies_removals_and_restores_a_batch_fits_just_when_it_fits_stock) {
    Pair pair;
    int refused = 0;
    for (int round = 0; round < 400; ++round) {
        std::vector<Token> batch;
        const int first = pair.draw(sequences);
        for (int sequence = first; sequence < std::min(first + 3, sequences); ++sequence) {
            const auto more = pair.continuation({sequence}, pair.draw(2) == 0 ? 1 : 1 + pair.draw(40));
            batch.insert(batch.end(), more.begin(), more.end());
        }
        refused += pair.decode(batch) ? 0 : 1;
        change_memory_at_random(pair);
        if (round % 100 == 99) {
            pair.both([](llama_memory_t memory) { llama_memory_clear(memory, false); });
        }
    }
    CHECK(refused > 0 && refused < 300 && pair.paged.stats().op_runs > 0);
}

TEST(a_shift_leaves_the_positions_of_a_sequence_that_shares_its_cells_and_state) {
    const Context context(true);
    context.decode({{1, 10, {0}}, {2, 11, {0}}, {3, 12, {0}}});
    llama_memory_seq_cp(context.memory(), 0, 1, -1, -1);
    llama_memory_seq_add(context.memory(), 0, 0, -1, -10);
    CHECK(context.end_of(0) == 3 && context.end_of(1) == 13);
    CHECK(largest_difference(context.decode({{4, 3, {0}}}), context.decode({{4, 13, {1}}})) < 0.02F);
}

// The context is large enough for its cells to give their pages back.
TEST(a_cleared_memory_gives_the_bits_of_a_new_one) {
    ggml_paged_llama_enable_by_default(true);
    llama_context_params params = stock_params();
    params.n_ctx = 4096;
    const Context context(true, params);
    const std::vector<Token> tokens = {{1, 0, {0}}, {2, 1, {0}}, {3, 0, {5}}, {4, 1, {5}}};
    const std::vector<float> logits = context.decode(tokens);
    const State state = context.save();
    for (const bool with_data : {true, false}) {
        context.decode({{5, 2, {0}}, {6, 0, {3}}});
        llama_memory_clear(context.memory(), with_data);
        CHECK(!logits.empty() && context.decode(tokens) == logits && context.save() == state);
    }
}

// Attention depends only on the distances between positions, so a whole sequence may be moved.
TEST(a_shift_under_yarn_scales_no_key) {
    llama_context_params params = stock_params();
    params.rope_scaling_type = LLAMA_ROPE_SCALING_TYPE_YARN;
    params.rope_freq_scale = 0.25F;
    const Context shifted(true, params);
    const Context unshifted(true, params);
    for (int i = 0; i < 40; ++i) { // The sequences take turns, so that the shifted cells lie in several runs.
        shifted.decode({{i, 50 + i, {0}}, {2 * i, i, {1}}});
        unshifted.decode({{i, i, {0}}, {2 * i, i, {1}}});
    }
    const State other = shifted.save(1);
    llama_memory_seq_add(shifted.memory(), 0, 0, -1, -50);
    CHECK(largest_difference(shifted.decode({{7, 40, {0}}}), unshifted.decode({{7, 40, {0}}})) < 0.02F);
    CHECK(shifted.save(1) == other && shifted.stats().op_runs > 0);
}

} // namespace
