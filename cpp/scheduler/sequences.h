// Gives each running request a sequence of the KV cache, on behalf of the Scheduler's Planner.
#pragma once

#include "cpp/scheduler/kv_manager.h"

#include <map>
#include <unordered_map>
#include <vector>

namespace ggml_paged {

using RequestsById = std::unordered_map<int64_t, Request *>;

// The manager owns the sequences below `max_sequences`. Each is free, belongs to a running request, or holds the KV of
// a kept request: a request that has finished, but that others may still fork from.
class SequenceManager final : public KvManager {
public:
    // `tables` and `requests` must outlive the manager. It has no sequence until add_sequences is called.
    SequenceManager(Tables & tables, const RequestsById & requests, const ggml_paged_scheduler_params & params);
    ~SequenceManager() override;

    // Takes charge of the sequences from 0 to `count - 1`.
    void add_sequences(int32_t count);

    // True if a request's last tokens can be rolled back, as rejected drafts must be.
    bool can_roll_back() const { return tables_.can_share() && !cache_.has_state(); }

    // Shares what a running request has computed since it had `before` tokens, and takes any snapshot that is due.
    void publish(const Request & request, int32_t before) noexcept;

    // Releases a running request's sequence, and takes no snapshot of it.
    void drop(const Request & request) { release(request.sequence); }

    // Call this if a step has failed, and may have left the running requests' state half changed. They are then
    // preempted without snapshots, until the next request starts.
    void distrust_state() { trusts_state_ = false; }

    // Releases the sequence of a finished request, or keeps its KV if the request asked for that.
    void keep_or_release(const Request & request);

    // Releases the KV that was kept for a request. Returns false if none was kept.
    bool release_kept(int64_t id);

    Coordinator * cache() override { return &cache_; }
    int64_t available_blocks() const override { return tables_.pool().available_blocks(); }
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    int32_t drafts_of(const Request & request) const override;
    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;
    bool evict_kept_request() override;

private:
    struct Kept {
        Prefix prefix;
        int32_t sequence;
        int32_t computed;
    };

    void consider_parent(const Request & request, Start & start) const;
    void release(int32_t sequence);

    Tables & tables_;
    Coordinator cache_;
    const RequestsById & requests_;
    int32_t batch_tokens_;
    bool shares_;
    bool trusts_state_ = true;
    std::map<int64_t, Kept> kept_;        // by request id
    std::vector<int32_t> free_sequences_; // a min-heap
};

} // namespace ggml_paged
