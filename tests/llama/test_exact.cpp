// Runs three sequences of TINY_MODEL alone, and then together in random batches, while they are saved, restored and
// copied, and while a fourth sequence is shifted. Prints, as JSON, how many rows of logits differ in any bit.
// The run alone has an eval callback, so that it fuses no nodes.
//
// The arguments are the length of the longest sequence, the number of rounds, the KV type, and optionally "off" to
// leave exact mode off.
#include "contexts.h"
#include "cpp/common/ggml_types.h"
#include "cpp/llama/paged_context.h"
#include "cpp/matmul/dispatch.h"

#include <iostream>
#include <random>

namespace {

constexpr llama_seq_id sequences = 3;
constexpr llama_seq_id bystander = sequences;
constexpr llama_seq_id spare = sequences + 1;

int64_t fused_runs_of(const Context & context) {
    return ggml_paged::PagedContext::of(*context.get())->matmul().fused_runs();
}

class Trial {
public:
    Trial(int longest, ggml_type kv_type, bool exact) : kv_type_(kv_type), exact_(exact) {
        for (const int length : {longest, longest / 2, 23}) {
            tokens_.emplace_back(length);
            std::generate(tokens_.back().begin(), tokens_.back().end(), [&] { return below(vocabulary_size()); });
        }
    }

    // Returns false if exact mode refuses the model.
    bool run_alone() {
        const Context context(open(512, 1, 16, true));
        for (llama_seq_id sequence = 0; context.get() != nullptr && sequence < sequences; ++sequence) {
            llama_memory_clear(context.memory(), true);
            std::vector<Token> tokens;
            add(tokens, sequence, 0, length(sequence));
            alone_.push_back(context.decode(tokens));
            CHECK(!alone_.back().empty() && fused_runs_of(context) == 0);
        }
        return context.get() != nullptr;
    }

    void run_together() {
        const Context context(open(8 + below(57), 1 + below(2), 1 << below(6), false));
        std::vector<int> done(sequences);
        for (bool going = true; going;) {
            std::vector<Token> tokens;
            const bool decodes = below(2) == 0;
            going = false;
            for (llama_seq_id sequence = 0; sequence < sequences; ++sequence) {
                const int count = std::min(below(decodes ? 2 : 40), length(sequence) - done[sequence]);
                add(tokens, sequence, done[sequence], count);
                done[sequence] += count;
                going = going || done[sequence] < length(sequence);
            }
            compare(context, tokens);
            disturb(context, below(sequences));
        }
        op_runs += context.stats().op_runs;
        matmul_runs += context.stats().matmul_runs;
        fused_runs += fused_runs_of(context);
    }

    int rows = 0;
    int unequal = 0;
    int shifts = 0;
    int64_t op_runs = 0;
    int64_t matmul_runs = 0;
    int64_t fused_runs = 0;

private:
    int below(int limit) { return static_cast<int>(random_() % limit); }
    int length(llama_seq_id sequence) const { return static_cast<int>(tokens_[sequence].size()); }

    llama_context * open(int ubatch, int threads, int block_size, bool is_alone) const {
        llama_context_params params = stock_params();
        params.n_ctx = 3 * length(0) + 512;
        params.n_ubatch = ubatch;
        params.n_threads = params.n_threads_batch = threads;
        params.type_k = params.type_v = kv_type_;
        // Under YaRN, a K-shift by zero still scales a key.
        params.rope_scaling_type = LLAMA_ROPE_SCALING_TYPE_YARN;
        params.rope_freq_scale = 0.5F;
        params.swa_full = is_alone;
        params.cb_eval = is_alone ? +[](ggml_tensor *, bool, void *) { return false; } : nullptr;
        const ggml_paged_llama_params options = {sizeof(options), true, block_size, exact_};
        return ggml_paged_llama_init(model(), params, &options);
    }

    void add(std::vector<Token> & tokens, llama_seq_id sequence, int first, int count) const {
        for (int i = first; i < first + count; ++i) {
            tokens.push_back({tokens_[sequence][i], origin() + i, {sequence}});
        }
    }

    void compare(const Context & context, const std::vector<Token> & tokens) {
        const std::vector<float> logits = tokens.empty() ? std::vector<float>() : context.decode(tokens);
        const size_t width = vocabulary_size();
        CHECK(logits.size() == tokens.size() * width);
        for (size_t i = 0; i < tokens.size(); ++i, ++rows) {
            const float * expected = &alone_[tokens[i].owners[0]][(tokens[i].position - origin()) * width];
            unequal += memcmp(&logits[i * width], expected, width * sizeof(float)) != 0 ? 1 : 0;
        }
    }

    void disturb(const Context & context, llama_seq_id sequence) {
        llama_memory_t memory = context.memory();
        const int choice = context.end_of(sequence) > 0 ? below(4) : -1;
        if (choice == 0) {
            const State state = context.save(sequence);
            llama_memory_seq_rm(memory, sequence, -1, -1);
            CHECK(context.load(state, sequence));
        } else if (choice == 1) {
            llama_memory_seq_rm(memory, spare, -1, -1);
            llama_memory_seq_cp(memory, sequence, spare, -1, -1);
        } else if (choice == 2 && llama_memory_can_shift(memory)) {
            llama_memory_seq_rm(memory, bystander, -1, -1);
            CHECK(!context.decode({{1, 0, {bystander}}, {2, 1, {bystander}}}).empty());
            llama_memory_seq_add(memory, bystander, 0, -1, 3);
            ++shifts;
        }
    }

    ggml_type kv_type_;
    bool exact_;
    std::mt19937 random_{1};
    std::vector<std::vector<llama_token>> tokens_;
    std::vector<std::vector<float>> alone_;
};

} // namespace

int main(int argc, char ** argv) try {
    CHECK(argc >= 4);
    count_errors();
    Trial trial(std::stoi(argv[1]), ggml_paged::type_named(argv[3], "the KV type"), argc == 4);
    for (int round = trial.run_alone() ? std::stoi(argv[2]) : 0; round > 0; --round) {
        trial.run_together();
    }
    std::cout << R"({"rows": )" << trial.rows << R"(, "unequal": )" << trial.unequal << R"(, "shifts": )"
              << trial.shifts << R"(, "op_runs": )" << trial.op_runs << R"(, "matmul_runs": )" << trial.matmul_runs
              << R"(, "fused_runs": )" << trial.fused_runs << "}";
} catch (const std::exception & error) {
    fputs(error.what(), stderr);
    return 1;
}
