// Puts the planner's drafts into llama-server, which then verifies them as it does those of its own drafters.
#pragma once

#include "cpp/server/drafts/slot_drafts.h"

#include <common.h>
#include <speculative.h>

namespace ggml_paged {

// The server has this drafter only during steps with drafts, so all other steps run as if it had none.
class DefaultDrafter {
public:
    // Does nothing if `drafts` is null. Otherwise the server's own drafter, `servers`, must be null. `removal` is how
    // the server takes drafts out of its memory.
    template <typename Slot>
    DefaultDrafter(SlotDrafts * drafts, std::vector<Slot> & slots, common_speculative_ptr & servers,
                   common_context_seq_rm_type & removal)
        : drafts_(drafts), own_(drafts != nullptr ? create(*drafts, slots.size()) : nullptr), servers_(servers),
          servers_removal_(removal) {
        for (Slot & slot : slots) {
            slot.spec = own_ ? own_.get() : slot.spec;
        }
    }

    // Call it when a step has been planned.
    void before_step();

private:
    static common_speculative_ptr create(SlotDrafts & drafts, size_t slots);

    SlotDrafts * drafts_;
    common_speculative_ptr own_;
    common_speculative_ptr & servers_;
    common_context_seq_rm_type own_removal_ = COMMON_CONTEXT_SEQ_RM_TYPE_PART;
    common_context_seq_rm_type & servers_removal_;
};

// Makes an ngram-simple drafter take its drafts from `drafts`. hooks/ggml-paged-drafters.h defines this.
void redirect_drafter(common_speculative & drafter, SlotDrafts & drafts);

} // namespace ggml_paged
