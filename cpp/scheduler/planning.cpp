// The policy: what the next step holds.
#include "cpp/common/arithmetic.h"
#include "cpp/scheduler/scheduler.h"

#include <algorithm>
#include <functional>

namespace ggml_paged {
namespace {

// Each costs a lookup in every step that it waits.
constexpr int32_t most_passed_over = 32;

} // namespace

void Scheduler::plan_step() {
    Budget budget{batch_tokens_};
    make_way_for_priority();
    const int64_t earlier_preemptions = stats_.preemptions;
    continue_running(budget); // may preempt
    if (stats_.preemptions == earlier_preemptions) {
        admit_waiting(budget);
    }
    tables_->prefixes().make_room(budget.promised_blocks);
}

// Only a higher priority takes a place from a running request. Among equals, one that has started goes on.
void Scheduler::make_way_for_priority() {
    while (!waiting_.empty() && !running_.empty()) {
        const Request & first = waiting_.begin()->second;
        Request & last = running_.rbegin()->second;
        if (first.priority <= last.priority || last.rank < first.rank || has_room_for(find_start(first), {})) {
            return;
        }
        if (!drop_a_kept_one()) {
            preempt(last);
        }
    }
}

void Scheduler::continue_running(Budget & budget) {
    for (auto entry = running_.begin(); entry != running_.end() && budget.tokens > 0; ++entry) {
        Request & request = entry->second;
        while (blocks_for(request, std::min(request.uncomputed(), budget.tokens)) > spare_blocks(budget)) {
            if (drop_a_kept_one()) {
                continue;
            }
            const bool is_last = std::next(entry) == running_.end();
            preempt(running_.rbegin()->second);
            if (is_last) {
                return;
            }
        }
        schedule(request, budget);
    }
}

// Asks room for the whole prompt, though a step may compute only a chunk: a prefill that had to be preempted half way
// would be work thrown away. No earlier prompt is still owed blocks, or it would have used up the token budget.
void Scheduler::admit_waiting(Budget & budget) {
    int32_t passed_over = 0;
    for (auto entry = waiting_.begin();
         entry != waiting_.end() && budget.tokens > 0 && passed_over < most_passed_over;) {
        if (free_sequences_.empty() && kept_.empty()) {
            return;
        }
        const Start start = find_start(entry->second);
        if (start.waits) {
            ++passed_over;
            ++entry;
        } else if (has_room_for(start, budget)) {
            if (!admit((entry++)->second, start, budget)) {
                return;
            }
        } else if (!drop_a_kept_one()) {
            return;
        }
    }
}

Scheduler::Start Scheduler::find_start(const Request & request) const {
    using Place = PrefixCache::Place;
    const int32_t block_size = tables_->pool().block_size();
    const int32_t most_blocks = (request.length() - 1) / block_size; // the last token is computed, for its logits
    Start start;
    int64_t blocks_in_use = 0;
    if (shares_) {
        const std::vector<Place> places = tables_->prefixes().locate(request.text, most_blocks);
        const int32_t blocks = tables_->prefixes().longest_resumable(places);
        start.tokens = blocks * block_size;
        start.waits = blocks < most_blocks && another_computes(request, start.tokens + block_size);
        consider_parent(request, start);
        blocks_in_use = start.fork_of ? start.tokens / block_size
                                      : std::count(places.begin(), places.begin() + blocks, Place::in_use);
    }
    start.blocks = tables_->window() > 0 ? tables_->most_blocks_held(request.length(), batch_tokens_)
                                         : ceil_div(request.length(), block_size) - blocks_in_use;
    return start;
}

// A fork also has the tokens of the parent's last, unfilled block.
void Scheduler::consider_parent(const Request & request, Start & start) const {
    const auto consider = [&](const Prefix & text, int32_t sequence, int32_t computed) {
        const int32_t common = std::min(request.text.common_length(text), request.length() - 1);
        if (std::min(common, computed) > start.tokens && tables_->window() == 0) {
            start.tokens = std::min(common, computed);
            start.fork_of = sequence;
        }
        return common;
    };
    if (const auto kept = kept_.find(request.parent); kept != kept_.end()) {
        consider(kept->second.text, kept->second.sequence, kept->second.computed);
    } else if (const Request * parent = unfinished(request.parent);
               parent && parent->state == Request::State::running) {
        start.waits |= consider(parent->text, parent->sequence, parent->computed) > parent->computed;
    }
}

bool Scheduler::another_computes(const Request & request, int32_t tokens) const {
    return std::any_of(prefilling_.begin(), prefilling_.end(), [&](const Request * other) {
        return other->computed < tokens && request.text.common_length(other->text) >= tokens;
    });
}

bool Scheduler::has_room_for(const Start & start, const Budget & budget) const {
    const int32_t headroom = running_.empty() ? 0 : watermark_blocks_;
    return !free_sequences_.empty() && start.blocks + headroom <= spare_blocks(budget);
}

bool Scheduler::admit(Request & request, const Start & start, Budget & budget) {
    const int32_t block_size = tables_->pool().block_size();
    const int32_t sequence = free_sequences_.front();
    if (start.fork_of) {
        tables_->fork(*start.fork_of, sequence, start.tokens);
    } else if (start.tokens > 0) {
        tables_->prefixes().attach(sequence, request.text, start.tokens / block_size);
    }
    request.sequence = sequence;
    request.computed = tables_->length(sequence);

    // If a block could not be swapped in, those after it are lost too, and their places were not counted.
    if (blocks_for(request, std::min(request.uncomputed(), budget.tokens)) > spare_blocks(budget)) {
        tables_->release(sequence);
        request.computed = 0;
        return false;
    }
    std::pop_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
    free_sequences_.pop_back();
    if (request.cached_tokens < 0) {
        request.cached_tokens = request.computed;
        stats_.prompt_tokens += request.prompt_length;
        stats_.cached_tokens += request.computed;
    }
    move(request, Request::State::running);
    schedule(request, budget);
    return true;
}

int64_t Scheduler::spare_blocks(const Budget & budget) const {
    return tables_->pool().available_blocks() - budget.promised_blocks;
}

int64_t Scheduler::blocks_for(const Request & request, int32_t tokens) const {
    return tables_->pool().blocks_to_append(tables_->tail(request.sequence), tokens);
}

// Drafts take only what is left over: nothing is preempted for them.
void Scheduler::schedule(Request & request, Budget & budget) {
    const int32_t known = std::min(request.uncomputed(), budget.tokens);
    int32_t drafts = 0;
    if (request.uncomputed() == 1 && !request.guess.empty()) {
        const auto others = static_cast<int32_t>(running_.size() - step_.size() - 1);
        drafts = std::clamp(budget.tokens - 1 - others, 0, static_cast<int32_t>(request.guess.size()) - 1);
        while (drafts > 0 &&
               blocks_for(request, 1 + drafts) > std::max(blocks_for(request, 1), spare_blocks(budget) - others)) {
            --drafts;
        }
    }
    const int32_t * tokens = drafts > 0 ? request.guess.data() : &request.text.tokens[request.computed];
    step_.push_back({request.id(), request.sequence, request.computed, tokens, known + drafts,
                     known == request.uncomputed(), drafts});
    step_requests_.push_back(&request);
    const int32_t block_size = tables_->pool().block_size();
    if (request.computed < request.prompt_length && request.computed / block_size < request.length() / block_size) {
        prefilling_.push_back(&request);
    }
    budget.promised_blocks += blocks_for(request, known + drafts);
    budget.tokens -= known + drafts;
}

} // namespace ggml_paged
