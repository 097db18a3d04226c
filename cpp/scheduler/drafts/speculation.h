// Decides how many draft tokens each decoding request gets, and keeps the earlier answers that drafts come from.
#pragma once

#include "cpp/cache/lru.h"
#include "cpp/scheduler/drafts/step_cost.h"
#include "cpp/scheduler/request.h"

namespace ggml_paged {

// What a model and its memory allow.
struct DraftSupport {
    CostShape cost;
    int32_t step_tokens = INT32_MAX; // A step with drafts has at most this many tokens.
    bool needs_own_step = false;     // Only a request that decodes alone can have a drafter's drafts.

    // These sorted tokens end a text. None is drafted, because the KV must not go on past it.
    std::vector<int32_t> end_tokens;
};

// A step with drafts yields 1 + p1 + p1 p2 + ... tokens for each request. The drafts are taken in the order of those
// terms, up to where the step yields the most tokens for its cost. Under load, on prose or on experts that may be none.
class GGML_PAGED_CLASS_API Speculation {
public:
    // One decoding request of a step.
    struct Share {
        Request * request;
        int32_t room;       // The request could take this many drafts.
        int32_t drafts = 0; // It gets this many.
    };

    explicit Speculation(DraftSupport support) : support_(std::move(support)), cost_(support_.cost) {}

    // Sets each share's `drafts`, and runs any drafters for that. There must be a share, and either all requests have
    // an acceptance or none does. The step may have `step_tokens` in all. The clock has a part in this only if a
    // request has a token budget and is not private, so that the others are repeatable.
    void choose(std::vector<Share> & shares, int32_t step_tokens);

    StepCost & cost() { return cost_; }

    // Keeps the answer of a request that has ended, for the drafts of later requests with its salt.
    void remember(const Request & request);
    void forget(const std::string & salt) { answers_.remove(salt); }

private:
    void choose_guesses(std::vector<Share> & shares, int32_t room, const CostShape & cost);
    const std::vector<int32_t> & answers_for(const Drafter & drafter);

    DraftSupport support_;
    StepCost cost_;
    Lru<std::string, std::vector<int32_t>> answers_; // By salt. A negative token follows each answer.
};

} // namespace ggml_paged
