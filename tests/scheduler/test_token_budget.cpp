// The timed token budget, on made-up machines whose steps take known times.
#include "cpp/scheduler/token_budget.h"
#include "tests/c/harness.h"

#include <algorithm>
#include <random>
#include <set>

using namespace ggml_paged;

namespace {

constexpr int32_t batch = 2048;
constexpr double automatic = GGML_PAGED_TARGET_TBT_AUTO;

struct Machine {
    double fixed = 0.01;
    double per_decode = 0.002;
    double per_prefill = 0.0005;
    double noise = 0;
};

struct Steps {
    double longest = 0;
    double seconds = 0;
    double prefill_seconds = 0;
    std::set<int32_t> sizes; // These are the sizes of the steps that had prefill.
};

// Runs steps in which prompts never run out.
Steps run(TokenBudget & budget, const Machine & machine, int32_t decoding, int count = 200) {
    std::mt19937 random(1);
    Steps steps;
    for (int i = 0; i < count; ++i) {
        const int32_t prefill = budget.step_tokens(decoding) - decoding;
        CHECK(prefill >= 0 && prefill + decoding <= batch);
        const double factor = 1 + machine.noise * std::uniform_real_distribution<>(-1, 1)(random);
        const double seconds = factor * (machine.fixed + decoding * machine.per_decode + prefill * machine.per_prefill);
        budget.record_step(decoding, prefill, seconds);
        steps.longest = std::max(steps.longest, seconds);
        steps.seconds += seconds;
        steps.prefill_seconds += prefill * machine.per_prefill;
        if (prefill > 0) {
            steps.sizes.insert(prefill + decoding);
        }
    }
    return steps;
}

TEST(without_a_target_or_without_decoding_a_step_takes_the_whole_batch) {
    TokenBudget untimed(batch, 0);
    CHECK(run(untimed, {}, 5).sizes == std::set({batch}));
    TokenBudget timed(batch, 0.05);
    run(timed, {}, 5);
    CHECK(run(timed, {}, 0).sizes == std::set({batch}));
}

TEST(steps_come_close_to_a_target_and_never_pass_it) {
    for (const double target : {0.06, 0.1, 0.3, 0.9}) {
        TokenBudget budget(batch, target);
        const double longest = run(budget, {}, 8).longest;
        CHECK(longest <= target && longest > target * 0.6);
    }
}

TEST(prompts_advance_under_a_target_that_cannot_be_met) {
    TokenBudget budget(batch, 0.001);
    CHECK(run(budget, {}, 40).sizes == std::set({64}));
}

TEST(the_budget_follows_as_tokens_get_more_expensive_and_cheaper_again) {
    TokenBudget budget(batch, 0.2);
    Machine slow;
    slow.per_prefill *= 8;
    run(budget, {}, 2);
    run(budget, slow, 2, 10);
    CHECK(run(budget, slow, 2).longest <= 0.2);
    run(budget, {}, 2, 10);
    CHECK(run(budget, {}, 2).longest > 0.12);
}

TEST(the_automatic_target_scales_with_the_machine_and_keeps_most_of_the_time_for_prefill) {
    for (const Machine machine : {Machine{}, Machine{0.5, 0.02, 0.03}, Machine{0.007, 0.00002, 0.00004}}) {
        TokenBudget budget(batch, automatic);
        const Steps steps = run(budget, machine, 1);
        CHECK(steps.longest < 10 * (machine.fixed + machine.per_decode));
        CHECK(steps.prefill_seconds > 0.75 * steps.seconds);
    }
}

TEST(many_slow_streams_do_not_starve_a_prompt) {
    TokenBudget budget(batch, automatic);
    run(budget, {}, 1);
    const Steps steps = run(budget, {}, 300);
    CHECK(steps.prefill_seconds > 0.3 * steps.seconds);
}

TEST(noisy_times_give_few_sizes_that_fit_the_tiles) {
    TokenBudget budget(batch, automatic);
    Machine noisy;
    noisy.noise = 0.2;
    run(budget, noisy, 7, 5);
    const std::set<int32_t> sizes = run(budget, noisy, 7).sizes;
    CHECK(!sizes.empty() && sizes.size() <= 3);
    CHECK(std::all_of(sizes.begin(), sizes.end(), [](int32_t size) { return size % 16 == 0; }));
}

} // namespace
