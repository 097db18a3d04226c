// llama.cpp's own API on a paged context, beside a stock one. TINY_MODEL names the model.
#include "ggml_paged/llama.h"
#include "harness.h"

#include <llama-cpp.h>

#include <algorithm>
#include <cmath>
#include <random>
#include <vector>

namespace {

constexpr int sequences = 6;
constexpr int cells = 256;

llama_model * model() {
    static const llama_model_ptr loaded(llama_model_load_from_file(getenv("TINY_MODEL"), llama_model_default_params()));
    CHECK(loaded != nullptr);
    return loaded.get();
}

struct Token {
    llama_token id;
    llama_pos position;
    std::vector<llama_seq_id> owners;
};

class Context {
public:
    explicit Context(bool paged) {
        llama_context_params params = llama_context_default_params();
        params.n_ctx = cells;
        params.n_ubatch = 32; // so that a batch is placed in several steps
        params.n_seq_max = sequences;
        params.n_threads = params.n_threads_batch = 2;
        params.kv_unified = !paged; // the switch must imply it
        params.flash_attn_type = paged ? LLAMA_FLASH_ATTN_TYPE_DISABLED : LLAMA_FLASH_ATTN_TYPE_ENABLED;
        ggml_paged_llama_params options;
        ggml_paged_llama_defaults(&options, sizeof(options));
        options.enabled = paged;
        context_.reset(ggml_paged_llama_init(model(), params, &options));
        CHECK(context_ != nullptr);
    }

    llama_context * get() const { return context_.get(); }
    llama_memory_t memory() const { return llama_get_memory(get()); }

    ggml_paged_llama_stats stats() const {
        ggml_paged_llama_stats stats;
        CHECK_OK(ggml_paged_llama_get_stats(get(), &stats, sizeof(stats)));
        return stats;
    }

    // Every token's logits, or none if the batch does not fit.
    std::vector<float> decode(const std::vector<Token> & tokens) const {
        llama_batch_ext * batch = llama_batch_ext_init(get());
        for (const Token & token : tokens) {
            const int32_t row = llama_batch_ext_add_token(batch, token.owners[0], token.id);
            for (size_t i = 1; i < token.owners.size(); ++i) {
                llama_batch_ext_add_seq(batch, row, token.owners[i]);
            }
            llama_batch_ext_set_pos(batch, row, &token.position);
            llama_batch_ext_set_output_logits(batch, row, true);
        }
        const int32_t result = llama_process(get(), LLAMA_PROCESS_TYPE_DECODE, batch);
        llama_batch_ext_free(batch);
        CHECK(result == 0 || result == 1);
        if (result == 1) {
            return {};
        }
        std::vector<float> logits(tokens.size() * llama_vocab_n_tokens(llama_model_get_vocab(model())));
        std::copy_n(llama_get_logits(get()), logits.size(), logits.begin());
        return logits;
    }

    std::vector<uint8_t> save(llama_seq_id sequence) const {
        std::vector<uint8_t> state(llama_state_seq_get_size(get(), sequence));
        CHECK(llama_state_seq_get_data(get(), state.data(), state.size(), sequence) == state.size());
        return state;
    }

private:
    llama_context_ptr context_;
};

class Pair {
public:
    Context paged{true};
    Context stock{false};
    std::mt19937 random{1};

    int draw(int below) { return static_cast<int>(random() % below); }

    template <typename Call>
    void both(const Call & call) {
        call(stock.memory());
        call(paged.memory());
        CHECK_OK(ggml_paged_llama_check(paged.get()));
    }

    llama_pos end_of(llama_seq_id sequence) const { return llama_memory_seq_pos_max(stock.memory(), sequence) + 1; }

    std::vector<Token> continuation(const std::vector<llama_seq_id> & owners, int count) {
        std::vector<Token> tokens(count);
        for (int i = 0; i < count; ++i) {
            tokens[i] = {draw(256), end_of(owners[0]) + i, owners};
        }
        return tokens;
    }

    // Whether it fitted, which it must in both or in neither. Rounding moves a logit by about a thousandth.
    bool decode(const std::vector<Token> & tokens) {
        const std::vector<float> expected = stock.decode(tokens);
        const std::vector<float> actual = paged.decode(tokens);
        CHECK(actual.size() == expected.size());
        for (size_t i = 0; i < actual.size(); ++i) {
            CHECK(std::abs(actual[i] - expected[i]) < 0.02F);
        }
        CHECK_OK(ggml_paged_llama_check(paged.get()));
        return !actual.empty();
    }
};

void the_switch_holds_for_one_context_alone() {
    Pair pair;
    CHECK(pair.decode(pair.continuation({0}, 40)));
    CHECK(pair.paged.stats().paged_layers == 3 && pair.paged.stats().op_runs == 6);
    CHECK(pair.stock.stats().paged_layers == 0 && pair.stock.stats().op_runs == 0);
    CHECK(llama_n_ctx_seq(pair.paged.get()) == cells);

    const llama_context_ptr plain(llama_init_from_model(model(), llama_context_default_params()));
    CHECK(ggml_paged_llama_check(plain.get()) == GGML_PAGED_UNSUPPORTED);
}

void whatever_fits_stock_fits_the_pool() {
    Pair pair;
    for (int i = 0; i < cells; ++i) {
        CHECK(pair.decode(pair.continuation({i % sequences}, 1)));
    }
    CHECK(!pair.decode(pair.continuation({0}, 1)));
}

void a_token_may_belong_to_several_sequences() {
    Pair pair;
    CHECK(pair.decode(pair.continuation({0, 1, 2}, 21)));
    pair.both([](llama_memory_t memory) { llama_memory_seq_cp(memory, 0, 1, -1, -1); }); // already its own
    for (int sequence = 0; sequence < 3; ++sequence) {
        CHECK(pair.decode(pair.continuation({sequence}, 5)));
    }
}

void a_whole_state_passes_from_stock_to_paged() {
    Pair pair;
    CHECK(pair.decode(pair.continuation({3}, 50)));
    CHECK(!pair.stock.decode(pair.continuation({1}, 19)).empty());
    std::vector<uint8_t> state(llama_state_get_size(pair.stock.get()));
    CHECK(llama_state_get_data(pair.stock.get(), state.data(), state.size()) > 0);
    CHECK(llama_state_set_data(pair.paged.get(), state.data(), state.size()) > 0);
    CHECK(pair.decode(pair.continuation({1}, 3)));
    CHECK(pair.decode(pair.continuation({3}, 3)));
}

void a_context_that_stops_being_causal_goes_back_to_stock_attention() {
    Pair pair;
    for (const bool causal : {false, true}) {
        llama_set_causal_attn(pair.paged.get(), causal);
        llama_set_causal_attn(pair.stock.get(), causal);
        CHECK(pair.decode(pair.continuation({0}, 20)));
        CHECK(pair.paged.stats().op_runs == (causal ? 3 : 0));
    }
}

void change_memory_at_random(Pair & pair) {
    const int sequence = pair.draw(sequences);
    const int other = (sequence + 1 + pair.draw(sequences - 1)) % sequences;
    const int from = pair.draw(pair.end_of(sequence) + 1);
    const int count = 1 + pair.draw(20);
    switch (pair.draw(12)) {
        case 0: pair.both([&](llama_memory_t memory) { llama_memory_seq_keep(memory, sequence); }); break;
        case 1:
        case 2: pair.both([&](llama_memory_t memory) { llama_memory_seq_rm(memory, sequence, from, -1); }); break;
        case 3:
        case 4:
            pair.both([&](llama_memory_t memory) { llama_memory_seq_rm(memory, sequence, from, from + count); });
            break;
        case 5:
            pair.both([&](llama_memory_t memory) {
                llama_memory_seq_rm(memory, sequence, from, from + count);
                llama_memory_seq_add(memory, sequence, from + count, -1, -count);
            });
            pair.decode(pair.continuation({sequence}, 1)); // applies the shift, which a saved state would lose
            break;
        case 6: {
            const std::vector<uint8_t> state = pair.paged.save(sequence);
            const size_t restored = llama_state_seq_set_data(pair.stock.get(), state.data(), state.size(), other);
            CHECK(llama_state_seq_set_data(pair.paged.get(), state.data(), state.size(), other) == restored);
            break;
        }
        default:
            pair.both([&](llama_memory_t memory) {
                llama_memory_seq_rm(memory, other, -1, -1);
                llama_memory_seq_cp(memory, sequence, other, 0, from);
            });
    }
}

void random_copies_removals_shifts_and_restores_agree_with_stock() {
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

} // namespace

int main(int argc, char ** argv) {
    const test tests[] = {
        TEST(the_switch_holds_for_one_context_alone),
        TEST(whatever_fits_stock_fits_the_pool),
        TEST(a_token_may_belong_to_several_sequences),
        TEST(a_whole_state_passes_from_stock_to_paged),
        TEST(a_context_that_stops_being_causal_goes_back_to_stock_attention),
        TEST(random_copies_removals_shifts_and_restores_agree_with_stock),
    };
    return RUN_TESTS(tests, argc, argv);
}
