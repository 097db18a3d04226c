#include "cpp/scheduler/kv_manager.h"

#include "cpp/common/error.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {
namespace {

// A prompt that is sent again needs its last token computed, and chat templates rewrite the few tokens that open an
// answer. llama-server's own checkpoints lie at the same distances from a prompt's end.
constexpr int32_t near_end = 4;
constexpr int32_t far_from_end = near_end + 512;

// Most points are worth a snapshot only if it would save this many tokens.
constexpr int32_t min_gain = 16;

} // namespace

KvManager::KvManager(Coordinator cache, int32_t batch_tokens, bool shares)
    : cache_(std::move(cache)), batch_tokens_(batch_tokens), shares_(shares && cache_.can_share()) {}

// Waiting for another request's prefill gains nothing if no snapshot of it can be kept, or if its KV enters the index
// only when it is evicted.
Start KvManager::find(const Request & request, int32_t max_tokens) const {
    Start start;
    if (shares_) {
        start = {cache_.find(request.prefix, std::min(max_tokens, request.reusable()))};
        start.can_follow =
            !cache_.keeps_whole_sequences() && (!cache_.has_state() || cache_.snapshots()->max_bytes() > 0);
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
    if (request.kv.is_published_ && request.share) {
        try_or_skip([&] { choose_snapshot_points(request, start.branch_point); });
    }
}

void KvManager::start_recomputing(Request & request, std::vector<int32_t> points) {
    start(request, {}, false);
    request.kv.snapshot_points_ = std::move(points);
}

// Each snapshot costs a copy and may cost a step, so they are taken only where a later request is likely to resume. The
// end of an answer and a preemption get a snapshot too, and cost no step.
void KvManager::choose_snapshot_points(Request & request, int32_t branch_point) const {
    if (cache_.snapshots() == nullptr || cache_.snapshots()->max_bytes() == 0) {
        return;
    }
    std::vector<int32_t> points;
    const auto add = [&](int32_t point, int32_t gain) {
        if (point - request.computed() >= gain && point <= request.prompt_length &&
            !request.prefix.splits_input(point)) {
            points.push_back(point);
        }
    };
    // An image seldom ends with a block, and a hit that ended inside it would have to encode it again.
    if (!request.prefix.input_ends.empty()) {
        add(request.prefix.input_ends.back(), 1);
    }
    if (cache_.has_state()) {
        add(request.prompt_length - near_end, 1);
        add(request.prompt_length - far_from_end, min_gain);
        add(branch_point, min_gain); // An earlier prompt has parted from this one there.
        for (const int32_t message_start : request.message_starts) {
            add(message_start, min_gain);
        }
    }
    std::sort(points.begin(), points.end());
    request.kv.snapshot_points_ = std::move(points);
    request.kv.snapshots_branches_ = cache_.has_state();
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
        cache_.take_snapshot(request.sequence, request.prefix);
    }
}

void KvManager::take_snapshot(const Request & request) {
    if (request.kv.is_published_ && cache_.has_state()) {
        cache_.take_snapshot(request.sequence, request.prefix);
    }
}

void KvManager::stop(Request & request, bool keeps_kv) {
    if (keeps_kv && request.kv.is_published_) {
        take_snapshot(request);
        evict(request.sequence, request.prefix);
    } else {
        cache_.release(request.sequence);
    }
    request.kv = {};
}

void KvManager::finish(const Request & request) {
    if (request.share) {
        take_snapshot(request);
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
