#include "cpp/scheduler/kv_manager.h"

#include "cpp/common/error.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {

KvManager::KvManager(Coordinator cache, int32_t batch_tokens, bool shares)
    : cache_(std::move(cache)), batch_tokens_(batch_tokens), shares_(shares && cache_.can_share()) {}

// Waiting for another request's prefill gains nothing if no snapshot of it can be kept, or if its KV enters the index
// only when it is evicted.
Start KvManager::find(const Request & request, int32_t max_tokens) const {
    Start start;
    if (shares_) {
        start = {cache_.find(request.prefix, std::min(max_tokens, request.reusable()))};
        start.can_follow = !cache_.keeps_whole_sequences() && (!cache_.has_state() || cache_.takes_snapshots());
    }
    if (!shares_ || cache_.slides()) {
        start.blocks = cache_.most_blocks_held(request.length(), batch_tokens_);
    }
    return start;
}

void KvManager::start(Request & request, const Start & start, bool publishes) {
    request.kv.computed_ =
        start.fork_of == request.sequence ? start.tokens : cache_.resume(request.sequence, request.prefix, start);
    request.kv.is_published_ = shares_ && publishes;
    if (request.kv.is_published_ && request.share && cache_.takes_snapshots()) {
        try_or_skip([&] { request.kv.snapshots_ = SnapshotPlan(request, start.branch_point, cache_.has_state()); });
    }
}

void KvManager::start_recomputing(Request & request, std::vector<int32_t> points) {
    start(request, {}, false);
    request.kv.snapshots_ = SnapshotPlan(std::move(points));
}

void KvManager::advance(Request & request, int32_t computed) noexcept {
    const int32_t before = std::exchange(request.kv.computed_, computed);
    cache_.set_length(request.sequence, computed);
    if (!request.kv.is_published_ || computed == before) {
        return;
    }
    // Some draft models stay a token behind, and so complete a block one step later.
    if ((before - 1) / cache_.block_size() < computed / cache_.block_size()) {
        try_or_skip([&] { cache_.publish(request.sequence, request.prefix, std::min(computed, request.length())); });
    }
    if (computed == request.plan.next_snapshot()) {
        try_or_skip([&] {
            cache_.take_snapshot(request.sequence, request.prefix, request.kv.snapshots().forecast_at(computed));
        });
    }
}

void KvManager::take_last_snapshot(const Request & request) noexcept {
    if (request.kv.is_published_ && cache_.has_state()) {
        const SnapshotPlan & plan = request.kv.snapshots();
        try_or_skip(
            [&] { cache_.take_snapshot(request.sequence, request.prefix, plan.forecast_at_end(request.computed())); });
    }
}

void KvManager::stop(Request & request, bool keeps_kv) {
    if (keeps_kv && request.kv.is_published_) {
        take_last_snapshot(request);
        evict(request.sequence, request.prefix);
    } else {
        cache_.release(request.sequence);
    }
    request.kv = KvProgress();
}

void KvManager::finish(const Request & request) {
    if (request.share) {
        take_last_snapshot(request);
    } else {
        cache_.purge(request.prefix, request.is_running() ? std::optional(request.sequence) : std::nullopt);
    }
}

// Published blocks need no copy: they stay cached in the pool until their room is needed.
void KvManager::evict(int32_t sequence, const Prefix & prefix) {
    cache_.take_sequence_snapshot(sequence, prefix);
    cache_.release(sequence);
}

} // namespace ggml_paged
