// Runs the Planner of cpp/scheduler over llama-server's slots. The server still builds its batches and samples. Before
// each step we read what has become of the slots, and give each a budget. The server skips a slot whose budget has
// `waits` set, and that slot keeps its sampler and its client.
#pragma once

#include "cpp/common/export.h"
#include "cpp/server/batch_rotation.h"
#include "cpp/server/drafts/model_drafts.h"
#include "cpp/server/drafts/slot_drafts.h"
#include "cpp/server/latency_recorder.h"
#include "cpp/server/setup.h"
#include "cpp/server/slots.h"

#include <memory>

namespace ggml_paged {

class SlotCache;

class GGML_PAGED_CLASS_API SlotScheduler final : private SequenceOwner {
public:
    // The arguments must outlive this object. Throws on a bad setup.
    SlotScheduler(Slots & slots, const ServerSetup & setup);
    GGML_PAGED_API ~SlotScheduler() override;

    // False if no request can reuse another's KV, so that all are private.
    bool shares() const;

    // Returns null unless the planner makes the drafts.
    SlotDrafts * drafts() const { return drafts_.get(); }

    // Returns the arrival time for the Rank of a request that arrives now.
    int64_t arrival(int32_t priority) const;

    // Reads the slots. Call it before any function below, whenever the server may have changed a slot.
    void update();

    // True if a request of this scope may reuse the KV that the slot holds.
    bool may_reuse(int32_t slot, const Scope & scope) const;

    // These are SlotKv's functions, for the choice of a slot under --cache-reuse.
    bool can_shift(int32_t slot, const Prefix & prompt) const;
    int32_t indexed_tokens(int32_t slot, const Prefix & prompt) const;

    // Evicts what an idle slot holds, unless the task that is about to take the slot may reuse it.
    void before_launch(int32_t slot, const Scope & scope);

    // Sets every slot's budget, and frees the blocks that the step needs. This may preempt requests.
    void plan();

    // Call it once the server has shifted any contexts. It starts the batch with the tokens that answers must
    // recompute.
    GGML_PAGED_API void start_batch();

    // Call it as the server turns to the slot's prompt, and before the server looks for KV to reuse. It logs what
    // the request reuses, and returns that.
    GGML_PAGED_API CacheReport before_prompt(int32_t slot);

    // Call it for each token that the server samples for the slot.
    GGML_PAGED_API void on_token(int32_t slot);

    // These prepare an idle slot for an action of the /slots route. The first two may preempt requests. `owner` is the
    // scope of a file that names none.
    void before_save(int32_t slot);
    void before_restore(int32_t slot, const std::string & file, const Scope & owner);
    void before_erase(int32_t slot);

    // Records whose KV the slot's file holds. `has_adapters` says that the server has loaded any. Throws on failure.
    void after_save(int32_t slot, const std::string & file, bool has_adapters);

    // True if the pool's GPU memory comes on demand. While every slot is idle, release_memory then swaps out all the KV
    // and gives that memory back.
    bool has_memory_on_demand() const;
    void release_memory();

    // Writes the indexed prefixes to the store, if there is one.
    void save_store();

    // The figures that only the Dispatcher or the server knows are left at zero.
    ServerStats stats() const;

private:
    struct Recompute {
        int32_t slot;
        int32_t first;
        int32_t count;
    };

    struct Slot;

    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;
    bool evict_kept_request() override;
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    int32_t drafts_of(const Request & request) const override;

    template <typename Predicate>
    Slot * least_recently_used(const Predicate & qualifies);
    int64_t swapped_bytes() const;
    void update(Slot & slot);
    void begin(Slot & slot, int task_id);
    void add_request(Slot & slot, const Slots::Status & status);
    void offer_idle_slots(const Slot & slot, const Prefix & prompt);
    void append_new_tokens(Request & request, const Slots::Status & status);
    void end(Slot & slot, const Slots::Status & status);
    int32_t max_step_tokens() const;
    void write_store();
    void after_shift(Slot & slot);
    void limit_outputs();
    void grant_budget(Request & request, int32_t tokens, int32_t drafts);

    Slots & server_;
    const ServerSetup & setup_;
    llama_context & context_;
    std::unique_ptr<SlotCache> cache_;
    std::unique_ptr<Planner> planner_;
    std::unique_ptr<SlotDrafts> drafts_;
    std::unique_ptr<ModelDrafts> model_drafts_;
    std::vector<Slot> slots_;
    const Slot * slot_to_save_ = nullptr; // This slot's swapped KV must stay while room is made for it.
    std::vector<Recompute> recomputes_;
    std::vector<int32_t> shifting_;     // The server will shift these slots' contexts in the planned step.
    bool has_unplanned_tokens_ = false; // A task that is not ours to schedule runs in that step.
    int64_t peak_running_ = 0;
    int64_t recomputed_tokens_ = 0;
    BatchRotation rotation_;
    LatencyRecorder latencies_;

    std::optional<double> step_start_; // This is set from the planning of a step until the next update.
    int32_t prefill_tokens_ = 0;       // If that step has prefill, its tokens give the cost of recomputing a token.
};

} // namespace ggml_paged
