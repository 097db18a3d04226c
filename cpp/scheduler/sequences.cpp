#include "cpp/scheduler/sequences.h"

#include "cpp/common/error.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace ggml_paged {

RequestSequences::~RequestSequences() {
    for (const auto & [id, kept] : kept_) {
        tables_.release(kept.sequence);
    }
}

void RequestSequences::add_sequences(int32_t count) {
    free_sequences_.resize(count);
    std::iota(free_sequences_.begin(), free_sequences_.end(), 0);
}

int64_t RequestSequences::blocks_for(const Request & request, int32_t tokens) const {
    return kv_.cache().blocks_to_append(request.sequence, tokens);
}

int32_t RequestSequences::drafts_of(const Request & request) const {
    if (request.drafter) {
        return request.max_tokens - request.generated() - 1;
    }
    return std::max(0, static_cast<int32_t>(request.draft_chunk.size()) - 1);
}

Start RequestSequences::find_start(const Request & request) const {
    Start start;
    if (!free_sequences_.empty() || !kept_.empty()) {
        start = kv_.find(request);
        consider_parent(request, start);
    }
    start.has_sequence = !free_sequences_.empty();
    return start;
}

// Forks from the request's parent if that reuses more KV than `start` does. The request waits if its parent is still
// computing tokens that the two have in common.
void RequestSequences::consider_parent(const Request & request, Start & start) const {
    const auto consider = [&](const Prefix & prefix, int32_t sequence) {
        const int32_t common = std::min(request.prefix.common_length(prefix), request.reusable());
        kv_.cache().consider_fork(request.prefix, sequence, std::min(common, kv_.cache().length(sequence)), start);
        return common;
    };
    if (const auto kept = kept_.find(request.parent); kept != kept_.end()) {
        consider(kept->second.prefix, kept->second.sequence);
    } else if (const auto found = requests_.find(request.parent);
               kv_.shares() && found != requests_.end() && found->second->is_running()) {
        const Request & parent = *found->second;
        start.waits = consider(parent.prefix, parent.sequence) > parent.computed();
    }
}

void RequestSequences::start(Request & request, const Start & start) {
    request.sequence = free_sequences_.front();
    kv_.start(request, start);
    trusts_state_ = true;
    std::pop_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
    free_sequences_.pop_back();
}

void RequestSequences::stop(Request & request) {
    kv_.stop(request, trusts_state_);
    mark_free(request.sequence);
}

void RequestSequences::finish(const Request & request) {
    kv_.finish(request);
    const auto keep = [&] { kept_.emplace(request.id(), Kept{request.prefix, request.sequence, request.share}); };
    if (!request.keep || !kv_.shares() || !try_or_skip(keep)) {
        release(request.sequence, request.prefix, kv_.shares() && request.share);
    }
}

void RequestSequences::abort(Request & request) {
    if (!request.share) {
        kv_.finish(request);
    }
    if (request.is_running()) {
        kv_.stop(request, false);
        mark_free(request.sequence);
    }
}

// Evicts the kept request that was submitted first.
bool RequestSequences::evict_kept_request() {
    return !kept_.empty() && release_kept(kept_.begin()->first);
}

bool RequestSequences::release_kept(int64_t id) {
    const auto kept = kept_.find(id);
    if (kept == kept_.end()) {
        return false;
    }
    release(kept->second.sequence, kept->second.prefix, kept->second.is_shared);
    kept_.erase(kept);
    return true;
}

void RequestSequences::release(int32_t sequence, const Prefix & prefix, bool is_shared) {
    if (is_shared) {
        kv_.evict(sequence, prefix);
    } else {
        kv_.cache().release(sequence);
    }
    mark_free(sequence);
}

// Tables that share no blocks are no group of the coordinator's, so it has not released them.
void RequestSequences::mark_free(int32_t sequence) {
    if (!tables_.can_share()) {
        tables_.release(sequence);
    }
    free_sequences_.push_back(sequence);
    std::push_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
}

} // namespace ggml_paged
