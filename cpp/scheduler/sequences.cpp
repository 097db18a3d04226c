// The scheduler as its planner's runtime: it gives each running request a sequence of the tables.
#include "cpp/scheduler/scheduler.h"

#include <algorithm>
#include <functional>

namespace ggml_paged {

int64_t Scheduler::blocks_for(const Request & request, int32_t tokens) const {
    return tables_->pool().blocks_to_append(tables_->tail(request.sequence), tokens);
}

int32_t Scheduler::drafts_of(const Request & request) const {
    return std::max(0, static_cast<int32_t>(request.guess.size()) - 1);
}

Start Scheduler::find_start(const Request & request) const {
    Start start;
    if (shares_ && !(free_sequences_.empty() && kept_.empty())) {
        start = start_from_index(*tables_, request);
        consider_parent(request, start);
    }
    if (!shares_ || tables_->window() > 0) {
        start.blocks = tables_->most_blocks_held(request.length(), batch_tokens_);
    }
    start.has_sequence = !free_sequences_.empty();
    return start;
}

void Scheduler::consider_parent(const Request & request, Start & start) const {
    const auto consider = [&](const Prefix & text, int32_t sequence, int32_t computed) {
        const int32_t common = std::min(request.text.common_length(text), request.length() - 1);
        consider_fork(*tables_, request, sequence, std::min(common, computed), start);
        return common;
    };
    if (const auto kept = kept_.find(request.parent); kept != kept_.end()) {
        consider(kept->second.text, kept->second.sequence, kept->second.computed);
    } else if (const Request * parent = unfinished(request.parent); parent && parent->is_running()) {
        start.waits = consider(parent->text, parent->sequence, parent->computed) > parent->computed;
    }
}

void Scheduler::start(Request & request, const Start & start) {
    const int32_t sequence = free_sequences_.front();
    if (start.fork_of) {
        tables_->fork(*start.fork_of, sequence, start.tokens);
    } else if (start.tokens > 0) {
        tables_->prefixes().attach(sequence, request.text, start.tokens / tables_->pool().block_size());
    }
    request.sequence = sequence;
    request.computed = tables_->length(sequence);
    std::pop_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
    free_sequences_.pop_back();
}

bool Scheduler::evict_kept_request() {
    if (kept_.empty()) {
        return false;
    }
    release_sequence(kept_.begin()->second.sequence);
    kept_.erase(kept_.begin());
    return true;
}

void Scheduler::release_sequence(int32_t sequence) {
    tables_->release(sequence);
    free_sequences_.push_back(sequence);
    std::push_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
}

} // namespace ggml_paged
