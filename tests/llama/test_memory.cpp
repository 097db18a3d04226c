// Makes random llama_memory_* and decode calls on one paged context. The oracle is a separate stock context for each
// sequence, because in one stock context seq_add and seq_div would also shift the other sequences that share a cell.
#include "contexts.h"

#include <random>

namespace {

constexpr int sequences = 4;
constexpr int rounds = 250;
constexpr int max_length = 150;

class Trial {
public:
    explicit Trial(llama_context_params params) : params_(params), paged_(true, with_sequences(params, sequences)) {
        params.n_ctx = 512;
        params.swa_full = true;
        params.n_ubatch = 64; // Stock's dry run of several micro-batches can lose tokens of a window.
        for (int i = 0; i < sequences; ++i) {
            oracles_.emplace_back(false, with_sequences(params, 1));
        }
    }

    void run() {
        for (int round = 0; round < rounds; ++round) {
            std::vector<int> counts(sequences);
            for (int & count : counts) {
                count = draw(3) == 0 ? draw(45) : draw(2);
            }
            decode(counts);
            for (int calls = draw(4); calls > 0; --calls) {
                change(draw(sequences));
                check();
            }
        }
        printf(R"({"error": %g, "refused": %d, "shifts": %d, "failed_shifts": %d, "dropped": %d, "op_runs": %lld})",
               error_ / scale_, refused_, shifts_, failed_shifts_, dropped_,
               static_cast<long long>(paged_.stats().op_runs));
    }

private:
    static llama_context_params with_sequences(llama_context_params params, int count) {
        params.n_seq_max = count;
        return params;
    }

    int draw(int below) { return static_cast<int>(random_() % below); }
    llama_pos start_of(int sequence) const { return llama_memory_seq_pos_min(paged_.memory(), sequence); }
    llama_pos oracles_start(int sequence) const { return llama_memory_seq_pos_min(oracles_[sequence].memory(), 0); }

    template <typename Call, typename... Arguments>
    void on_both(Call call, int sequence, Arguments... arguments) {
        call(paged_.memory(), sequence, arguments...);
        call(oracles_[sequence].memory(), 0, arguments...);
    }

    void remove(int sequence) { on_both(llama_memory_seq_rm, sequence, -1, -1); }

    void remove_if_a_window_has_dropped_some(int sequence) {
        if (start_of(sequence) != oracles_start(sequence)) {
            remove(sequence);
        }
    }

    void check() const {
        CHECK_OK(ggml_paged_llama_check(paged_.get()));
        for (int sequence = 0; sequence < sequences; ++sequence) {
            CHECK(paged_.end_of(sequence) == oracles_[sequence].end_of(0));
        }
    }

    void decode(const std::vector<int> & counts) {
        std::vector<Token> batch;
        for (int sequence = 0; sequence < sequences; ++sequence) {
            if (lengths_[sequence] + counts[sequence] > max_length) {
                remove(sequence);
            }
            lengths_[sequence] *= paged_.end_of(sequence) > 0 ? 1 : 0;
            for (int i = 0; i < counts[sequence]; ++i) {
                batch.push_back({draw(vocabulary_size()), paged_.next_position(sequence) + i, {sequence}});
            }
        }
        const std::vector<float> actual = batch.empty() ? std::vector<float>() : paged_.decode(batch);
        refused_ += !batch.empty() && actual.empty() ? 1 : 0;
        if (!actual.empty()) {
            compare(batch, counts, actual);
        }
        check();
    }

    void compare(const std::vector<Token> & batch, const std::vector<int> & counts, const std::vector<float> & actual) {
        std::vector<float> expected;
        auto next = batch.begin();
        for (int sequence = 0; sequence < sequences; next += counts[sequence++]) {
            std::vector<Token> own(next, next + counts[sequence]);
            for (Token & token : own) {
                token.owners = {0};
            }
            const std::vector<float> more = own.empty() ? std::vector<float>() : oracles_[sequence].decode(own);
            expected.insert(expected.end(), more.begin(), more.end());
            lengths_[sequence] += counts[sequence];
            dropped_ += start_of(sequence) > oracles_start(sequence) ? 1 : 0;
        }
        error_ = std::max(error_, largest_difference(actual, expected));
        scale_ = std::max(scale_, *std::max_element(expected.begin(), expected.end()));
    }

    void change(int sequence) {
        const int other = (sequence + 1 + draw(sequences - 1)) % sequences;
        const int from = paged_.end_of(sequence) - draw(paged_.end_of(sequence) - start_of(sequence));
        const int count = 1 + draw(30);
        const int kind = draw(24);
        // Once the sliding window has dropped tokens that the oracle keeps, skip the calls that would bring those
        // tokens back into the window, because the results would differ.
        const bool is_whole = start_of(sequence) == oracles_start(sequence);
        if (kind < 6) {
            copy(sequence, other, kind == 0 ? from - count : -1, kind < 2 && is_whole ? from : -1);
        } else if (kind < 10 && is_whole) {
            on_both(llama_memory_seq_rm, sequence, from, kind < 8 ? -1 : from + count);
        } else if (kind < 13 && is_whole) { // a context shift
            on_both(llama_memory_seq_rm, sequence, from, from + count);
            shift(llama_memory_seq_add, sequence, from + count, -1, -count);
        } else if (kind < 15 && is_whole) { // Some positions may fall below zero.
            shift(llama_memory_seq_add, sequence, kind == 13 ? from : -1, -1, kind == 13 ? count : -count);
        } else if (kind < 17 && is_whole) {
            shift(llama_memory_seq_div, sequence, from, from + count, 2);
        } else if (kind == 17 || kind == 18) {
            exchange_states(sequence, other);
        } else if (kind == 19) {
            pass_whole_state_through_stock();
        } else if (kind == 20) {
            keep(draw(4) == 0 ? -1 : sequence);
        } else {
            remove(sequence);
        }
    }

    // A saved state would lose a K-shift that is still pending, so decode a token to apply the shift.
    static void apply_shifts(const Context & context, int sequence) {
        const llama_pos end = context.end_of(sequence);
        context.decode({{0, end, {sequence}}});
        llama_memory_seq_rm(context.memory(), sequence, end, -1);
    }

    void copy(int source, int target, llama_pos begin, llama_pos end) {
        remove(target);
        llama_memory_seq_cp(paged_.memory(), source, target, begin, end);
        apply_shifts(oracles_[source], 0);
        CHECK(oracles_[target].load(oracles_[source].save()));
        llama_memory_seq_rm(oracles_[target].memory(), 0, 0, std::max(begin, 0));
        llama_memory_seq_rm(oracles_[target].memory(), 0, end < 0 ? INT32_MAX : end, -1);
        lengths_[target] = lengths_[source];
        if (end >= 0) {
            remove_if_a_window_has_dropped_some(target);
        }
    }

    template <typename Call>
    void shift(Call call, int sequence, llama_pos begin, llama_pos end, int amount) {
        if (!llama_memory_can_shift(paged_.memory())) {
            return;
        }
        const int errors = errors_logged;
        const State before = paged_.save(sequence);
        call(paged_.memory(), sequence, begin, end, amount);
        if (errors_logged == errors) {
            call(oracles_[sequence].memory(), 0, begin, end, amount);
            ++shifts_;
            remove_if_a_window_has_dropped_some(sequence); // The copies may have taken the cells of expired tokens.
            return;
        }
        CHECK(paged_.save(sequence) == before);
        CHECK(paged_.decode({{0, paged_.end_of(sequence), {sequence}}}).empty());
        remove(sequence);
        ++failed_shifts_;
    }

    // The paged context and the oracle each load the state that the other saved.
    void exchange_states(int source, int target) {
        remove(target);
        apply_shifts(paged_, target);
        apply_shifts(oracles_[source], 0);
        CHECK(oracles_[target].load(paged_.save(source), 0));
        if (!paged_.load(oracles_[source].save(0), target)) {
            remove(target);
        }
        lengths_[target] = lengths_[source];
    }

    void pass_whole_state_through_stock() {
        remove(0);
        apply_shifts(paged_, 0);
        const Context stock(false, with_sequences(params_, sequences));
        CHECK(stock.load(paged_.save()));
        llama_memory_clear(paged_.memory(), true);
        CHECK(paged_.load(stock.save()));
    }

    // Removes every sequence but `kept`, or all of them if `kept` is -1.
    void keep(int kept) {
        if (kept < 0) {
            llama_memory_clear(paged_.memory(), false);
        } else {
            llama_memory_seq_keep(paged_.memory(), kept);
        }
        for (int sequence = 0; sequence < sequences; ++sequence) {
            if (sequence != kept) {
                llama_memory_clear(oracles_[sequence].memory(), false);
            }
        }
    }

    llama_context_params params_;
    Context paged_;
    std::vector<Context> oracles_;
    std::array<int, sequences> lengths_{}; // [sequence]: an upper bound on the sequence's cells
    std::mt19937 random_{1};
    float error_ = 0;
    float scale_ = 0;
    int refused_ = 0;
    int shifts_ = 0;
    int failed_shifts_ = 0;
    int dropped_ = 0;
};

} // namespace

// The arguments are CELLS [small-window]. Prints counts of what happened as JSON, which test_llama_memory.py checks.
int main(int argc, char ** argv) {
    CHECK(argc > 1);
    count_errors();
    llama_context_params params = stock_params();
    params.n_ctx = std::stoi(argv[1]);
    params.swa_full = argc == 2;
    Trial(params).run();
}
