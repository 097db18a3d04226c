#include "cpp/scheduler/sequences.h"

#include "cpp/common/error.h"
#include "cpp/scheduler/snapshot_points.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace ggml_paged {

SequenceManager::SequenceManager(Tables & tables, const RequestsById & requests,
                                 const ggml_paged_scheduler_params & params)
    : tables_(tables), cache_(tables), requests_(requests), batch_tokens_(params.batch_tokens),
      shares_(params.prefix_cache && cache_.can_share()) {}

SequenceManager::~SequenceManager() {
    for (const auto & [id, kept] : kept_) {
        tables_.release(kept.sequence);
    }
}

void SequenceManager::add_sequences(int32_t count) {
    free_sequences_.resize(count);
    std::iota(free_sequences_.begin(), free_sequences_.end(), 0);
}

int64_t SequenceManager::blocks_for(const Request & request, int32_t tokens) const {
    return tables_.pool().blocks_to_append(tables_.tail(request.sequence), tokens);
}

int32_t SequenceManager::drafts_of(const Request & request) const {
    return std::max(0, static_cast<int32_t>(request.draft_chunk.size()) - 1);
}

Start SequenceManager::find_start(const Request & request) const {
    Start start;
    if (shares_ && !(free_sequences_.empty() && kept_.empty())) {
        start = start_from_index(cache_, request);
        consider_parent(request, start);
    }
    if (!shares_ || !tables_.can_share() || tables_.window() > 0) {
        start.blocks = tables_.most_blocks_held(request.length(), batch_tokens_);
    }
    start.has_sequence = !free_sequences_.empty();
    return start;
}

// Forks from the request's parent if that reuses more KV than `start` does. The request waits if its parent is still
// computing tokens that the two have in common.
void SequenceManager::consider_parent(const Request & request, Start & start) const {
    const auto consider = [&](const Prefix & prefix, int32_t sequence, int32_t computed) {
        const int32_t common = std::min(request.prefix.common_length(prefix), request.reusable());
        cache_.consider_fork(request.prefix, sequence, std::min(common, computed), start);
        return common;
    };
    if (const auto kept = kept_.find(request.parent); kept != kept_.end()) {
        consider(kept->second.prefix, kept->second.sequence, kept->second.computed);
    } else if (const auto found = requests_.find(request.parent);
               found != requests_.end() && found->second->is_running()) {
        const Request & parent = *found->second;
        start.waits = consider(parent.prefix, parent.sequence, parent.computed) > parent.computed;
    }
}

void SequenceManager::start(Request & request, const Start & start) {
    const int32_t sequence = free_sequences_.front();
    request.computed = shares_ ? cache_.resume(sequence, request.prefix, start) : 0;
    request.sequence = sequence;
    trusts_state_ = true;
    if (shares_ && request.share) {
        try_or_skip([&] { choose_snapshot_points(cache_, start, request); });
    }
    std::pop_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
    free_sequences_.pop_back();
}

void SequenceManager::publish(const Request & request, int32_t before) noexcept {
    if (shares_ && before / cache_.block_size() < request.computed / cache_.block_size()) {
        try_or_skip([&] { cache_.publish(request.sequence, request.prefix, request.computed); });
    }
    if (request.computed == request.next_snapshot) {
        cache_.take_snapshot(request.sequence, request.prefix);
    }
}

void SequenceManager::stop(Request & request) {
    if (shares_ && trusts_state_) {
        cache_.take_snapshot(request.sequence, request.prefix);
    }
    release(request.sequence);
}

void SequenceManager::keep_or_release(const Request & request) {
    if (shares_ && request.share) {
        cache_.take_snapshot(request.sequence, request.prefix);
    }
    const auto keep = [&] { kept_.emplace(request.id(), Kept{request.prefix, request.sequence, request.computed}); };
    if (!request.keep || !shares_ || !try_or_skip(keep)) {
        release(request.sequence);
    }
}

// Evicts the kept request that was submitted first.
bool SequenceManager::evict_kept_request() {
    return !kept_.empty() && release_kept(kept_.begin()->first);
}

bool SequenceManager::release_kept(int64_t id) {
    const auto kept = kept_.find(id);
    if (kept == kept_.end()) {
        return false;
    }
    release(kept->second.sequence);
    kept_.erase(kept);
    return true;
}

void SequenceManager::release(int32_t sequence) {
    tables_.release(sequence);
    free_sequences_.push_back(sequence);
    std::push_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
}

} // namespace ggml_paged
