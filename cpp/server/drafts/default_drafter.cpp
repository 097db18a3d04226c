// This file uses llama.cpp's common library, so it is compiled into llama-server and not into libllama.
#include "cpp/server/drafts/default_drafter.h"

namespace ggml_paged {

common_speculative_ptr DefaultDrafter::create(SlotDrafts & drafts, size_t slots) {
    common_params_speculative params;
    params.types = {COMMON_SPECULATIVE_TYPE_NGRAM_SIMPLE};
    params.ngram_simple.size_m = Drafter::max_drafts;
    common_speculative_ptr drafter(common_speculative_init(params, static_cast<uint32_t>(slots)));
    redirect_drafter(*drafter, drafts);
    return drafter;
}

// The server would roll a recurrent state back through a checkpoint, which SlotDrafts::accept makes needless.
void DefaultDrafter::before_step() {
    if (drafts_ != nullptr && drafts_->are_planned() != (servers_ != nullptr)) {
        std::swap(own_, servers_);
        std::swap(own_removal_, servers_removal_);
    }
}

} // namespace ggml_paged
