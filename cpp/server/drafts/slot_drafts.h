// Runs the planner's drafters for llama-server's slots, when no flag has chosen one of the server's own.
#pragma once

#include "cpp/common/export.h"
#include "cpp/scheduler/planner.h"
#include "cpp/server/setup.h"

namespace ggml_paged {

class GGML_PAGED_CLASS_API SlotDrafts {
public:
    // Returns null if the server is not to have these drafts. The log then says why, unless a flag is the cause.
    static std::unique_ptr<SlotDrafts> create(const ServerSetup & setup, Planner & planner);

    SlotDrafts(llama_context & context, Planner & planner) : context_(context), planner_(planner) {}

    // Returns the drafter for a task's request, if the task may have drafts.
    std::optional<Drafter> drafter_for(const SlotTask & task) const;

    // Call it before anything reads the slots' KV after a step. Returns any slot whose KV the step has left wrong.
    std::optional<int32_t> end_step();

    // True if the planned step has drafts.
    GGML_PAGED_API bool are_planned() const;

    // The server asks for up to `limit` of a slot's planned drafts, and later says how many of them were right.
    GGML_PAGED_API std::vector<int32_t> take(int32_t slot, int32_t limit);
    GGML_PAGED_API void accept(int32_t slot, int32_t accepted);

private:
    llama_context & context_;
    Planner & planner_;
    std::optional<int32_t> failed_slot_;
};

} // namespace ggml_paged
