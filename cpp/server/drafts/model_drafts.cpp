#include "cpp/server/drafts/model_drafts.h"

#include "cpp/llama/drafts.h"
#include "cpp/llama/paged_context.h"

#include <algorithm>

namespace ggml_paged {

std::unique_ptr<ModelDrafts> ModelDrafts::create(const ServerSetup & setup, Planner & planner) {
    const llama_context & context = *setup.contexts.front();
    const llama_context & draft = *setup.contexts.back();
    if (!setup.wants_sized_drafts || PagedContext::of(context) == nullptr || !uses_only_the_cpu(context) ||
        !uses_only_the_cpu(draft)) {
        return nullptr;
    }
    if (setup.log) {
        setup.log("drafts are as long as pays, up to --spec-draft-n-max; --spec-draft-n-min 1 keeps them at that");
    }
    DraftSupport support = draft_support_of(context);
    support.cost.token += cost_of_drafting(context, draft);
    planner.enable_drafters(std::move(support));
    return std::make_unique<ModelDrafts>(*setup.drafters, planner);
}

void ModelDrafts::before_step() {
    int32_t longest = 0;
    for (const Planner::Grant & grant : planner_.grants()) {
        longest = std::max(longest, grant.drafts);
    }
    drafters_.exchange_mtp_limit(std::min(longest, mtp_limit_));
}

} // namespace ggml_paged
