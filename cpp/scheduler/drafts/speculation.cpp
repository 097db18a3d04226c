#include "cpp/scheduler/drafts/speculation.h"

#include <algorithm>
#include <cmath>

namespace ggml_paged {
namespace {

// The newest answers are kept, up to this many tokens for each of this many salts. That is 8 MiB.
constexpr size_t kept_tokens = 1 << 15;
constexpr size_t kept_salts = 64;

// Drafts must gain at least this factor, because llama.cpp builds its graph again when a step changes its size.
constexpr double min_speed_up = 1.03;

// One request's drafts hold up the other streams of its step. So a shared step may take at most this many times as
// long, which is less than what we gain over stock on a batch.
constexpr double max_slowdown = 1.5;

struct Candidate {
    double chance; // The token is right, and so are the drafts before it.
    Speculation::Share * share;
};

// A draft model computes one position of all requests at a time, and llama.cpp would split a hybrid's drafts of unequal
// lengths into several micro-batches. So the requests get one length, as far as each has room for it.
void choose_one_length(std::vector<Speculation::Share> & shares, int32_t room, const CostShape & cost) {
    const auto requests = static_cast<int32_t>(shares.size());
    double best_rate = min_speed_up * requests / cost.of(requests);
    double yield = requests;
    int32_t tokens = requests;
    for (int32_t length = 1; length <= room / requests; ++length) {
        const int32_t tokens_before = tokens;
        for (const Speculation::Share & share : shares) {
            if (const std::optional<Acceptance> & acceptance = share.request->acceptance;
                acceptance && share.room >= length) {
                yield += std::pow(acceptance->chance(), length);
                ++tokens;
            }
        }
        if (tokens == tokens_before) {
            return;
        }
        if (const double rate = yield / cost.of(tokens); rate > best_rate) {
            best_rate = rate;
            for (Speculation::Share & share : shares) {
                share.drafts = std::min(share.room, length);
            }
        }
    }
}

} // namespace

void Speculation::choose(std::vector<Share> & shares, int32_t step_tokens) {
    const auto may_use_clock = [](const Share & share) {
        return share.request->has_token_budget && share.request->share;
    };
    const CostShape & cost =
        std::any_of(shares.begin(), shares.end(), may_use_clock) ? cost_.measured() : cost_.estimate();
    const int32_t room = std::min(step_tokens, support_.step_tokens) - static_cast<int32_t>(shares.size());
    if (shares.front().request->acceptance) {
        choose_one_length(shares, room, cost);
    } else {
        choose_guesses(shares, std::min(room, Drafter::max_drafts), cost);
    }
}

void Speculation::choose_guesses(std::vector<Share> & shares, int32_t room, const CostShape & cost) {
    const auto requests = static_cast<int32_t>(shares.size());
    const auto has_token_budget = [](const Share & share) { return share.request->has_token_budget; };
    const bool holds_others_up = requests > 1 && std::any_of(shares.begin(), shares.end(), has_token_budget);
    while (holds_others_up && room > 0 && cost.of(requests + room) > max_slowdown * cost.of(requests)) {
        --room;
    }
    double best_rate = min_speed_up * requests / cost.of(requests);
    if (room <= 0 || (support_.needs_own_step && requests > 1) ||
        (requests + room) / cost.of(requests + room) <= best_rate) {
        return;
    }

    std::vector<Candidate> candidates;
    for (Share & share : shares) {
        if (std::optional<Drafter> & drafter = share.request->drafter; drafter && share.room > 0) {
            drafter->draft(share.request->prefix.tokens, answers_for(*drafter), support_.end_tokens,
                           1 + room / requests);
            double chance = 1;
            for (size_t i = 0; i < std::min<size_t>(drafter->tokens().size(), share.room); ++i) {
                candidates.push_back({chance *= drafter->chance(i), &share});
            }
        }
    }
    std::sort(candidates.begin(), candidates.end(),
              [](const Candidate & a, const Candidate & b) { return a.chance > b.chance; });
    double yield = requests;
    for (int32_t taken = 0, count = 1; count <= std::min(room, static_cast<int32_t>(candidates.size())); ++count) {
        yield += candidates[count - 1].chance;
        if (const double rate = yield / cost.of(requests + count); rate > best_rate) {
            best_rate = rate;
            for (; taken < count; ++taken) {
                ++candidates[taken].share->drafts;
            }
        }
    }
}

const std::vector<int32_t> & Speculation::answers_for(const Drafter & drafter) {
    static const std::vector<int32_t> none;
    const std::optional<std::string> & salt = drafter.salt();
    const auto * entry = salt ? answers_.find(*salt) : nullptr;
    return entry != nullptr ? entry->value : none;
}

// An answer of one token could give no draft.
void Speculation::remember(const Request & request) {
    const std::optional<std::string> & salt = request.drafter ? request.drafter->salt() : std::nullopt;
    if (!request.drafter || !salt || request.generated() < 2) {
        return;
    }
    std::vector<int32_t> answer = Drafter::answer_in(request.prefix.tokens, request.prompt_length);
    answer.push_back(-1);
    answer.erase(answer.begin(), answer.end() - static_cast<int64_t>(std::min(answer.size(), kept_tokens)));
    const std::vector<int32_t> & earlier = answers_for(*request.drafter);
    const auto kept = static_cast<int64_t>(std::min(earlier.size(), kept_tokens - answer.size()));
    answer.insert(answer.begin(), earlier.end() - kept, earlier.end());
    answer.shrink_to_fit();
    answers_.add({*salt, std::move(answer), 0});
    if (answers_.entries().size() > kept_salts) {
        answers_.remove(std::string(answers_.entries().front().key));
    }
}

} // namespace ggml_paged
