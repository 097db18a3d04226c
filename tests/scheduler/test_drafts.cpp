// Tests the drafter and the choice of a draft's length, on made-up tokens and made-up times.
#include "../c/harness.h"
#include "cpp/scheduler/drafts/speculation.h"

#include <cmath>
#include <numeric>
#include <random>

using namespace ggml_paged;

namespace {

using Tokens = Drafter::Tokens;

Tokens counting(int32_t first, int32_t count) {
    Tokens tokens(count);
    std::iota(tokens.begin(), tokens.end(), first);
    return tokens;
}

Tokens operator+(Tokens a, const Tokens & b) {
    a.insert(a.end(), b.begin(), b.end());
    return a;
}

Tokens guess(const Tokens & text, const Tokens & earlier = {}, const Tokens & end_tokens = {}) {
    Drafter drafter(4, "", {}, {});
    drafter.draft(text, earlier, end_tokens);
    return drafter.tokens();
}

TEST(a_draft_continues_the_longest_match_wherever_it_lies) {
    for (int32_t before = 0; before < 40; ++before) {
        const Tokens start = counting(1000, before) + counting(1, 10) + counting(2000, 40 - before);
        CHECK(guess(start + Tokens{5, 77, 4, 5, 88} + counting(1, 5)) == counting(6, 4));
    }
    CHECK(guess({1, 2, 3}).empty() && guess({1}).empty());
    CHECK(guess({9, 1, 2, 3}, counting(1, 5)) == counting(4, 2));
}

TEST(equal_matches_vote) {
    CHECK(guess({1, 5, 90, 1, 5, 91, 1, 6, 92, 1}).at(0) == 5);
}

TEST(a_draft_stops_before_an_end_token_an_image_or_the_end_of_an_earlier_answer) {
    const Tokens text = counting(1, 9) + counting(1, 4);
    CHECK(guess(text, {}, {7, 100}) == counting(5, 2));
    CHECK(guess({1, 2, 3, -1, -1, 8, 1, 2}) == Tokens{3});
    CHECK(guess(counting(1, 4), counting(1, 5) + Tokens{-1, 6}) == Tokens{5});
}

TEST(a_prediction_is_found_from_the_answers_first_token) {
    Drafter drafter(32, std::nullopt, counting(100, 30), counting(1, 20));
    drafter.draft(counting(100, 30) + Tokens{1}, {}, {});
    CHECK(drafter.tokens() == counting(2, 19) && drafter.chance(0) > 0.8);
}

// Forces the tokens from 1 to 5 in their order, and then allows any even token. 50 is another spelling of 5.
class FakeGrammar final : public GrammarLookahead {
public:
    bool start_after(const Tokens & text) override { return advance(text.back()); }
    bool allows(int32_t token) const override {
        return last_ < 5 ? token == last_ + 1 || (last_ == 4 && token == 50) : token % 2 == 0;
    }
    bool advance(int32_t token) override {
        last_ = token;
        return true;
    }
    Tokens forced_tokens() override { return counting(last_ + 1, std::max(0, 5 - last_)); }

private:
    int32_t last_ = 0;
};

TEST(a_draft_goes_through_forced_tokens_and_on_with_the_matches_that_the_grammar_allows) {
    const auto guess_under_grammar = [](const Tokens & text) {
        Drafter drafter(32, "", {}, {}, std::make_unique<FakeGrammar>());
        drafter.draft(text, {}, {});
        CHECK(drafter.chance(0) > 0.9);
        return drafter.tokens();
    };
    CHECK((guess_under_grammar({1}) == Tokens{2, 3, 4, 5}));
    CHECK((guess_under_grammar({4, 5, 7, 5, 8, 10, 11, 1}) == Tokens{2, 3, 4, 5}));
    CHECK((guess_under_grammar({5, 8, 10, 11, 5, 7, 5, 7, 1}) == Tokens{2, 3, 4, 5, 8, 10}));
    CHECK((guess_under_grammar({50, 8, 9, 1}) == Tokens{2, 3, 4, 50, 8}));
}

TEST(free_text_under_a_grammar_takes_no_more_from_an_earlier_answer_than_without_one) {
    const auto guessed_after = [](const Tokens & text) {
        Drafter drafter(32, "", {}, {}, std::make_unique<FakeGrammar>());
        drafter.draft(text, {1, 2, 3, 4, 5, 6, 8, 10, 12, 14, 16}, {});
        return drafter.tokens().size();
    };
    CHECK(guessed_after(counting(1, 6)) == 2 && guessed_after(counting(1, 4)) == 7);
}

struct Run {
    int32_t steps = 0;
    int32_t drafted = 0;
    double cost = 0;
};

Request request_for(const Tokens & prompt, std::optional<std::string> salt = "") {
    Request request;
    request.prefix.tokens = prompt;
    request.prompt_length = request.length();
    request.drafter.emplace(32, std::move(salt), prompt, Tokens());
    return request;
}

// Generates `answer` in steps that cost what `truth` says, and tells the speculation so.
Run generate(Speculation & speculation, Request request, const Tokens & answer, const CostShape & truth) {
    Run run;
    for (request.prefix.tokens.push_back(answer[0]); request.generated() < static_cast<int32_t>(answer.size());) {
        const auto rest = answer.begin() + request.generated();
        std::vector<Speculation::Share> shares = {{&request, static_cast<int32_t>(answer.end() - rest - 1)}};
        speculation.choose(shares, 512);
        const int32_t drafts = shares[0].drafts;
        const Tokens drafted = request.drafter ? request.drafter->tokens() : Tokens();
        const auto wrong = std::mismatch(rest, rest + drafts, drafted.begin()).first;
        request.prefix.tokens.insert(request.prefix.tokens.end(), rest, wrong + 1);
        speculation.cost().record(1, 1 + drafts, 0.01 * truth.of(1 + drafts));
        run = {run.steps + 1, run.drafted + drafts, run.cost + truth.of(1 + drafts)};
    }
    speculation.remember(request);
    return run;
}

Tokens random_tokens(int32_t count, int32_t vocabulary) {
    static std::mt19937 generator(1);
    Tokens tokens(count);
    std::generate(tokens.begin(), tokens.end(), [&] { return static_cast<int32_t>(generator() % vocabulary); });
    return tokens;
}

TEST(a_copied_answer_takes_few_steps_and_an_unpredictable_one_costs_little_more_than_without_drafts) {
    for (const CostShape & cost : {CostShape{0.1}, CostShape{0.25}, CostShape{0.25, 1.0 / 32, 0.4}}) {
        Speculation speculation({cost, INT32_MAX, false, {}});
        const Tokens text = random_tokens(300, 50000);
        CHECK(generate(speculation, request_for(text), text, cost).cost < 0.65 * 299 * cost.of(1));
        for (const int32_t vocabulary : {20, 300, 3000}) {
            const Run run = generate(speculation, request_for(random_tokens(1000, vocabulary)),
                                     random_tokens(256, vocabulary), cost);
            CHECK(run.cost < 255 * cost.of(1) / 0.97);
        }
    }
}

TEST(requests_that_share_a_step_follow_their_grammars_only_for_their_share_of_its_drafts) {
    const auto guessed_among = [](size_t count) {
        std::vector<Request> requests(count);
        std::vector<Speculation::Share> shares;
        shares.reserve(count);
        for (Request & request : requests) {
            request = request_for({1});
            request.has_token_budget = false;
            request.drafter.emplace(32, "", Tokens(), Tokens(), std::make_unique<FakeGrammar>());
            shares.push_back({&request, 100});
        }
        Speculation({{0.01}, INT32_MAX, false, {}}).choose(shares, 512);
        return requests[0].drafter.value().tokens().size();
    };
    CHECK(guessed_among(1) == 4 && guessed_among(32) == 2);
}

TEST(dearer_steps_and_more_requests_get_fewer_drafts) {
    const auto drafts_of = [](const DraftSupport & support, size_t count, int32_t step_tokens = 512) {
        std::vector<Request> requests(count);
        std::vector<Speculation::Share> shares;
        shares.reserve(count);
        for (Request & request : requests) {
            request = request_for(counting(1, 50) + counting(1, 3));
            shares.push_back({&request, 100});
        }
        Speculation(support).choose(shares, step_tokens);
        return shares[0].drafts;
    };
    const DraftSupport dense = {{0.1}, INT32_MAX, false, {}};
    const int32_t alone = drafts_of(dense, 1);
    CHECK(alone > drafts_of(dense, 4) && drafts_of(dense, 4) > 0 && drafts_of(dense, 32) == 0);
    CHECK(alone > drafts_of({{0.3}, INT32_MAX, false, {}}, 1));
    CHECK(alone > drafts_of({{0.1, 1.0 / 32, 0.5}, INT32_MAX, false, {}}, 1));
    CHECK(drafts_of(dense, 1, 3) == 2 && drafts_of({{0.1}, 2, false, {}}, 1) == 1);
    CHECK(drafts_of({{0.1}, INT32_MAX, true, {}}, 1) == alone && drafts_of({{0.1}, INT32_MAX, true, {}}, 2) == 0);
}

TEST(one_requests_drafts_slow_another_stream_by_at_most_a_half) {
    const auto drafts_beside_prose = [](bool has_token_budget) {
        Request copying = request_for(counting(1, 90) + counting(1, 40));
        Request prose = request_for(counting(1, 90));
        copying.has_token_budget = false;
        prose.has_token_budget = has_token_budget;
        std::vector<Speculation::Share> shares = {{&copying, 100}, {&prose, 100}};
        Speculation({{0.25}, INT32_MAX, false, {}}).choose(shares, 512);
        return shares[0].drafts;
    };
    CHECK(drafts_beside_prose(true) == 3 && drafts_beside_prose(false) > 8);
}

TEST(the_cost_of_a_token_follows_the_clock_through_noise_and_a_changing_load) {
    std::mt19937 generator(0);
    for (const double truth : {0.03, 0.25, 1.0}) {
        StepCost cost({0.25});
        for (int32_t step = 0; step < 300; ++step) {
            const int32_t tokens = generator() % 2 == 0 ? 1 : 1 + static_cast<int32_t>(generator() % 12);
            const double noise = std::exp(std::normal_distribution(0.0, 0.05)(generator)) * (step % 50 == 49 ? 10 : 1);
            cost.record(1, tokens, (1 + step / 100.0) * noise * CostShape{truth}.of(tokens));
        }
        CHECK(std::abs(std::log(cost.measured().token / truth)) < 0.3 && cost.estimate().token == 0.25);
    }
}

TEST(the_clock_changes_no_step_of_a_private_request_or_of_one_with_no_token_budget) {
    const Tokens text = random_tokens(400, 50000);
    Tokens edited = text;
    for (size_t i = 0; i < edited.size(); i += 9) {
        edited[i] = 7;
    }
    const auto drafted = [&](bool has_token_budget, bool share, double truth) {
        Speculation speculation({{0.25}, INT32_MAX, false, {}});
        Request request = request_for(text);
        request.has_token_budget = has_token_budget;
        request.share = share;
        return generate(speculation, std::move(request), edited, {truth}).drafted;
    };
    CHECK(drafted(true, true, 0.02) > drafted(true, true, 1));
    CHECK(drafted(false, true, 0.02) == drafted(false, true, 1) &&
          drafted(true, false, 0.02) == drafted(true, false, 1));
}

TEST(a_guess_from_an_earlier_answer_grows_only_as_guesses_prove_right) {
    const Tokens earlier = counting(1, 100);
    Drafter drafter(32, "", {}, {});
    const auto guessed_after = [&](const Tokens & text) {
        drafter.draft(text, earlier, {});
        return drafter.tokens().size();
    };
    CHECK(guessed_after(counting(1, 20)) == 2 && guessed_after(counting(1, 23)) == 4);
    CHECK(guessed_after(counting(1, 28)) == 8 && guessed_after(counting(1, 28) + counting(50, 20)) == 2);
}

// Returns the cost of a token where each draft of a draft model is right with that chance. The planner chooses the
// drafts' lengths, of up to 8, unless `fixed` gives one.
double cost_with_a_draft_model(const std::vector<double> & chances, const CostShape & cost, int32_t fixed = -1) {
    constexpr int32_t tokens_each = 4000;
    std::mt19937 generator(2);
    Speculation speculation({cost, INT32_MAX, false, {}});
    Request request;
    Acceptance & acceptance = request.acceptance.emplace();
    int32_t length = 0;
    double total = 0;
    for (const double chance : chances) {
        for (const int32_t end = length + tokens_each; length < end; acceptance.learn(++length)) {
            std::vector<Speculation::Share> shares = {{&request, 8}};
            speculation.choose(shares, 512);
            const int32_t drafts = fixed >= 0 ? fixed : shares[0].drafts;
            acceptance.expect(length, drafts);
            total += cost.of(1 + drafts);
            for (int32_t i = 0; i < drafts && std::bernoulli_distribution(chance)(generator); ++i) {
                ++length;
            }
        }
    }
    return total / length;
}

TEST(a_draft_models_drafts_cost_little_more_than_those_of_the_best_fixed_length) {
    for (const CostShape & cost : {CostShape{0.15}, CostShape{0.4}, CostShape{0.3, 1.0 / 32, 0.4}}) {
        const auto best_fixed = [&](const std::vector<double> & chances) {
            double least = INFINITY;
            for (int32_t fixed = 0; fixed <= 8; ++fixed) {
                least = std::min(least, cost_with_a_draft_model(chances, cost, fixed));
            }
            return least;
        };
        for (const double chance : {0.0, 0.3, 0.6, 0.8, 1.0}) {
            CHECK(cost_with_a_draft_model({chance}, cost) < 1.05 * best_fixed({chance}));
        }
        CHECK(cost_with_a_draft_model({0, 1}, cost) < 0.95 * best_fixed({0, 1}));
    }
}

TEST(a_draft_models_requests_get_one_length_which_fits_the_step_and_shrinks_under_load) {
    const auto lengths = [](const Tokens & rooms, int32_t step_tokens = 512) {
        Request request;
        request.acceptance.emplace();
        std::vector<Speculation::Share> shares;
        for (const int32_t room : rooms) {
            shares.push_back({&request, room});
        }
        Speculation({{0.02}, INT32_MAX, true, {}}).choose(shares, step_tokens);
        Tokens found(rooms.size());
        std::transform(shares.begin(), shares.end(), found.begin(), [](const auto & share) { return share.drafts; });
        return found;
    };
    CHECK((lengths({3, 1, 3, 0}) == Tokens{3, 1, 3, 0}) && (lengths({3, 3}, 7) == Tokens{2, 2}));
    CHECK(lengths(Tokens(256, 3), 4096) == Tokens(256, 0));
}

TEST(an_answer_serves_only_its_own_salt_and_only_until_it_is_forgotten_or_old) {
    Speculation speculation({{0.1}, INT32_MAX, false, {}});
    const auto drafted = [&](std::optional<std::string> salt, int32_t first = 100, int32_t length = 50) {
        return generate(speculation, request_for({1, 2}, std::move(salt)), counting(first, length), {0.1}).drafted;
    };
    CHECK(drafted(std::nullopt) == 0 && drafted(std::nullopt) == 0 && drafted("") == 0);
    CHECK(drafted("a") == 0 && drafted("b") == 0 && drafted("a") > 40 && drafted(std::nullopt) == 0);
    speculation.forget("a");
    CHECK(drafted("a") == 0 && drafted("b") > 40);

    Request long_one = request_for({1, 2}, "b");
    long_one.prefix.tokens = counting(1000, 40000);
    speculation.remember(long_one);
    CHECK(drafted("b") == 0 && drafted("b", 40000) > 40 && drafted("b", 2000) == 0);
    for (int32_t salt = 0; salt < 64; ++salt) {
        drafted(std::to_string(salt));
    }
    CHECK(drafted("0") > 40 && drafted("a") == 0);
}

} // namespace
