// What a llama.cpp context needs in order to take draft tokens, for the server and the engine alike.
#pragma once

#include "cpp/common/export.h"
#include "cpp/scheduler/drafts/speculation.h"

struct llama_context;

namespace ggml_paged {

// Returns why the context cannot roll rejected drafts back at little cost, or null if it can.
GGML_PAGED_API const char * why_no_drafts(llama_context & context);

// Drafts are on by default only here, because the costs of a GPU's steps are estimates that nobody has checked.
GGML_PAGED_API bool uses_only_the_cpu(const llama_context & context);

GGML_PAGED_API DraftSupport draft_support_of(const llama_context & context);

// Returns what the `draft` context takes to draft a token, in the unit of `context`'s CostShape.
double cost_of_drafting(const llama_context & context, const llama_context & draft);

// The functions below matter only for a recurrent state. Its batch with drafts must have no other sequence.

// Says that the last `drafts` tokens of the next batch are drafts.
GGML_PAGED_API void expect_drafts(const llama_context & context, int32_t drafts);

// Brings the state up to the last accepted draft. Call it after the batch, and before the rejected drafts are removed
// from the memory. If it throws, the sequence must be released.
GGML_PAGED_API void accept_drafts(llama_context & context, int32_t sequence, int32_t accepted);

// Leaves the state as if the last batch's drafts had been ordinary tokens, if accept_drafts was never called for them.
GGML_PAGED_API void keep_unchecked_drafts(llama_context & context);

} // namespace ggml_paged
