// Gives each of the Scheduler's running requests a sequence of the KV cache.
#pragma once

#include "cpp/scheduler/sequence_owner.h"

#include <map>
#include <unordered_map>
#include <vector>

namespace ggml_paged {

using RequestsById = std::unordered_map<int64_t, Request *>;

// This class owns the sequences below `max_sequences`. Each is free, belongs to a running request, or holds the KV of a
// kept request: a request that has finished, but that others may still fork from.
class RequestSequences final : public SequenceOwner {
public:
    // The arguments must outlive this object. It has no sequence until add_sequences is called.
    RequestSequences(Tables & tables, KvManager & kv, const RequestsById & requests)
        : tables_(tables), kv_(kv), requests_(requests) {}
    ~RequestSequences() override;

    // Takes charge of the sequences from 0 to `count - 1`.
    void add_sequences(int32_t count);

    // Call this if a step has failed, and may have left the running requests' state half changed. They are then
    // preempted without snapshots, until the next request starts.
    void distrust_state() { trusts_state_ = false; }

    // Releases the sequence of a finished request, or keeps its KV if the request asked for that.
    void finish(const Request & request);

    // Ends a request that its caller has given up, and takes no snapshot of it.
    void abort(Request & request);

    // Releases the KV that was kept for a request. Returns false if none was kept.
    bool release_kept(int64_t id);

    Start find_start(const Request & request) const override;
    void start(Request & request, const Start & start) override;
    void stop(Request & request) override;
    bool evict_kept_request() override;
    int64_t blocks_for(const Request & request, int32_t tokens) const override;
    int32_t drafts_of(const Request & request) const override;

private:
    struct Kept {
        Prefix prefix;
        int32_t sequence;
        bool is_shared;
    };

    void consider_parent(const Request & request, Start & start) const;
    void release(int32_t sequence, const Prefix & prefix, bool is_shared);
    void mark_free(int32_t sequence);

    Tables & tables_;
    KvManager & kv_;
    const RequestsById & requests_;
    bool trusts_state_ = true;
    std::map<int64_t, Kept> kept_;        // [request id]
    std::vector<int32_t> free_sequences_; // This is a min-heap.
};

} // namespace ggml_paged
