#include "cpp/server/drafts/slot_drafts.h"

#include "cpp/llama/drafts.h"
#include "cpp/llama/options.h"

#include <llama.h>

#include <algorithm>

namespace ggml_paged {

static_assert(Drafter::max_drafts <= spare_outputs, "each draft needs a row of logits");

std::unique_ptr<SlotDrafts> SlotDrafts::create(const ServerSetup & setup, Planner & planner) {
    if (!setup.wants_default_drafts) {
        return nullptr;
    }
    llama_context & context = *setup.contexts[0];
    const char * reason = setup.why_opaque != nullptr ? setup.why_opaque : why_no_drafts(context);
    reason = uses_only_the_cpu(context) ? reason : "they are on by default only on the CPU";
    if (setup.log) {
        setup.log(reason != nullptr ? std::string("no drafts: ") + reason
                                    : "drafts come from earlier text; --spec-type none turns them off");
    }
    if (reason != nullptr) {
        return nullptr;
    }
    planner.enable_drafters(draft_support_of(context));
    return std::make_unique<SlotDrafts>(context, planner);
}

std::optional<Drafter> SlotDrafts::drafter_for(const SlotTask & task) const {
    if (!task.takes_drafts) {
        return std::nullopt;
    }
    const llama_vocab & vocabulary = *llama_model_get_vocab(llama_get_model(&context_));
    return Drafter(Drafter::max_drafts, task.scope.shares ? std::optional(task.scope.salt) : std::nullopt,
                   task.prompt.tokens, task.options.prediction,
                   lookahead_for(vocabulary, task.grammar, task.prompt.tokens.size()));
}

// If the server fails between a batch and its check of the drafts, it keeps them all among the slot's tokens.
std::optional<int32_t> SlotDrafts::end_step() {
    keep_unchecked_drafts(context_);
    return std::exchange(failed_slot_, std::nullopt);
}

bool SlotDrafts::are_planned() const {
    const std::vector<Planner::Grant> & grants = planner_.grants();
    return std::any_of(grants.begin(), grants.end(), [](const Planner::Grant & grant) { return grant.drafts > 0; });
}

std::vector<int32_t> SlotDrafts::take(int32_t slot, int32_t limit) {
    std::vector<int32_t> tokens;
    for (const Planner::Grant & grant : planner_.grants()) {
        if (const std::optional<Drafter> & drafter = grant.request->drafter;
            drafter && grant.request->sequence == slot) {
            tokens.assign(drafter->tokens().begin(), drafter->tokens().begin() + std::min(grant.drafts, limit));
        }
    }
    expect_drafts(context_, static_cast<int32_t>(tokens.size()));
    return tokens;
}

void SlotDrafts::accept(int32_t slot, int32_t accepted) {
    failed_slot_ = slot;
    accept_drafts(context_, slot, accepted);
    failed_slot_.reset();
}

} // namespace ggml_paged
