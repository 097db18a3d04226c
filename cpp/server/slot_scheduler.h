#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/server/metrics.h"
#include "cpp/server/slots.h"

#include <memory>

namespace ggml_paged {

class Planner;
class SlotMemory;
struct Request;

struct ServerSetup {
    ServerOptions options;
    int32_t cache_ram_mib = 0;
    bool saves_slots = false;
    bool only_text = false; // every slot's KV will follow from its tokens and its Scope
    bool exact = false;
    std::string model_id; // for the store
};

// With no tokens yet. Each that does not share gets a scope of its own, and restored KV is kept apart from the rest.
// Neither is storable.
Prefix prefix_in(const Scope & scope, bool is_restored);

// Gives llama-server's slots their turns. The server builds its batches and samples as ever; a slot that has no turn
// stands still, with its sampler and its client. Before each step we read what has become of the slots.
class GGML_PAGED_API SlotScheduler {
public:
    // Throws on a bad setup.
    SlotScheduler(Slots & slots, const ServerSetup & setup);
    SlotScheduler(const SlotScheduler &) = delete;
    SlotScheduler & operator=(const SlotScheduler &) = delete;
    ~SlotScheduler();

    // Lower goes first.
    int64_t arrival(int32_t priority) const;

    // Comes before any of the rest, whenever the server may have changed a slot.
    void update();

    bool may_reuse(int32_t slot, const Scope & scope) const;

    // Before a task takes the idle slot.
    void prepare(int32_t slot, const Scope & scope);

    // Sets every slot's turn, and frees the blocks that they need.
    void plan();

    // At the start of the batch, for answers that are catching up after a pause.
    void add_to_batch();

    // As the server turns to a slot's prompt.
    void before_prompt(int32_t slot);

    // Each for an idle slot. The first two may preempt.
    void before_save(int32_t slot);
    void before_restore(int32_t slot, int32_t tokens);
    void before_erase(int32_t slot);

    // Writes the known prefixes to the store, if there is one.
    void save();

    // Less what only the server knows.
    ServerStats stats() const;

private:
    struct CatchUp {
        int32_t slot;
        int32_t first;
        int32_t count;
    };

    void update(int32_t slot);
    void begin(int32_t slot, const Slots::Status & status);
    void enrol(int32_t slot, const Slots::Status & status);
    void follow(Request & request, const Slots::Status & status);
    void end(int32_t slot, const Slots::Status & status);
    void before_shift(int32_t slot);
    void grant_budget(Request & request, int32_t tokens, int32_t drafts);

    Slots & slots_;
    llama_context & context_;
    std::unique_ptr<SlotMemory> memory_;
    std::unique_ptr<Planner> planner_;
    std::vector<bool> awaits_parent_; // [slot]
    std::vector<CatchUp> catch_ups_;
    int64_t peak_running_ = 0;
    int64_t recomputed_tokens_ = 0;

    // Of the latest step, if it was a prefill.
    double prefill_start_ = 0;
    int32_t prefill_tokens_ = 0;
};

} // namespace ggml_paged
