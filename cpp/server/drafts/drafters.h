// What llama-server's drafters learn from requests. Stock shares that among all requests, or among all that use a slot,
// so the counts of drafts in one client's answer would tell it another client's text.
#pragma once

#include "cpp/server/tasks.h"

namespace ggml_paged {

// Keeps all that the drafters learn within one salt, or within one private request.
class Drafters {
public:
    Drafters() = default;
    Drafters(const Drafters &) = delete;
    Drafters & operator=(const Drafters &) = delete;
    virtual ~Drafters() = default;

    // A request of this scope has taken the slot.
    virtual void on_start(int32_t slot, const Scope & scope) = 0;
    virtual void on_end(int32_t slot) = 0;

    // The slot's KV is gone, or is about to be replaced. This drops what the drafters keep beside that KV.
    virtual void clear(int32_t slot) = 0;

    // A drafter such as MTP keeps a few bytes for each slot, besides its context's memory.
    virtual std::string state(int32_t slot) const = 0;
    virtual void set_state(int32_t slot, const std::string & bytes) = 0;

    // The slot now has only these tokens, as after a context shift.
    virtual void set_tokens(int32_t slot, const std::vector<int32_t> & tokens) = 0;

    // MTP drafts up to a limit of its own, and the server only then cuts that to a slot's. Sets that limit, and returns
    // the earlier one. Does nothing without MTP.
    virtual int32_t exchange_mtp_limit(int32_t drafts) = 0;

    // Forgets what the slot's requests have taught the drafters, together with all else that has that salt.
    virtual void erase(int32_t slot, const std::string & salt) = 0;
};

// hooks/ggml-paged-drafters.h defines this. The result must not outlive `drafters`.
std::unique_ptr<Drafters> drafters_of(common_speculative & drafters);

} // namespace ggml_paged
