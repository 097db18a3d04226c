#include "cpp/scheduler/planner.h"

#include "cpp/common/arguments.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int32_t max_running = 1 << 16;

// Each costs a lookup in every step that it waits.
constexpr int32_t most_passed_over = 32;

} // namespace

Planner::Planner(Runtime & runtime, int32_t blocks, int32_t block_size, const ggml_paged_scheduler_params & params)
    : runtime_(runtime), block_size_(block_size), batch_tokens_(params.batch_tokens),
      ageing_steps_(params.ageing_steps) {
    require_at_least(params.batch_tokens, 1, "batch_tokens");
    require_at_least(params.ageing_steps, 1, "ageing_steps");
    require_range(params.max_sequences, 1, max_running, "max_sequences");
    if (!(params.watermark >= 0 && params.watermark <= 1)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "watermark is ", params.watermark, " but must be from 0 to 1");
    }
    watermark_blocks_ = static_cast<int32_t>(params.watermark * static_cast<float>(blocks));
    grants_.reserve(params.max_sequences);
    prefilling_.reserve(params.max_sequences);
}

Request & Planner::add(Request request) {
    const Rank rank = request.rank;
    Queue & queue = queue_of(request);
    return queue.emplace(rank, std::move(request)).first->second;
}

Planner::Queue::node_type Planner::remove(const Request & request) {
    return queue_of(request).extract(request.rank);
}

const std::vector<Planner::Grant> & Planner::plan() {
    plan_once();
    // The only running request was preempted, or could not be swapped in after all.
    if (grants_.empty() && !waiting_.empty()) {
        plan_once();
    }
    return grants_;
}

void Planner::plan_once() {
    grants_.clear();
    prefilling_.clear();
    tokens_left_ = batch_tokens_;
    promised_blocks_ = 0;

    try_or_skip([&] { make_way_for_priority(); });
    const int64_t earlier_preemptions = preemptions_;
    continue_running(); // may preempt
    try {
        if (preemptions_ == earlier_preemptions) {
            admit_waiting();
        }
    } catch (const std::bad_alloc &) { // those that run go on, and will free some memory
        if (grants_.empty()) {
            throw;
        }
    }
}

// Only a higher priority takes a place from a running request. Among equals, one that has started goes on.
void Planner::make_way_for_priority() {
    while (!waiting_.empty() && !running_.empty()) {
        const Request & first = waiting_.begin()->second;
        const Request & last = running_.rbegin()->second;
        if (first.priority <= last.priority || last.rank < first.rank || has_room_for(runtime_.find_start(first))) {
            return;
        }
        if (!runtime_.evict_kept_request()) {
            preempt_last();
        }
    }
}

void Planner::continue_running() {
    for (auto entry = running_.begin(); entry != running_.end() && tokens_left_ > 0; ++entry) {
        while (!next_chunk_fits(entry->second)) {
            if (runtime_.evict_kept_request()) {
                continue;
            }
            const bool is_last = std::next(entry) == running_.end();
            preempt_last();
            if (is_last) {
                return;
            }
        }
        grant(entry->second);
    }
}

// Asks room for the whole prompt, though a step may compute only a chunk: a prefill that had to be preempted half way
// would be work thrown away. No earlier prompt is still owed blocks, or it would have used up the token budget.
void Planner::admit_waiting() {
    int32_t passed_over = 0;
    for (auto entry = waiting_.begin();
         entry != waiting_.end() && tokens_left_ > 0 && passed_over < most_passed_over;) {
        const Start start = runtime_.find_start(entry->second);
        if (start.waits || waits_for_another(entry->second, start)) {
            ++passed_over;
            ++entry;
        } else if (has_room_for(start)) {
            if (!admit((entry++)->second, start)) {
                return;
            }
        } else if (!runtime_.evict_kept_request()) {
            return;
        }
    }
}

// One that is about to compute its next block.
bool Planner::waits_for_another(const Request & request, const Start & start) const {
    const int32_t tokens = (start.tokens / block_size_ + 1) * block_size_;
    const auto computes_them = [&](const Request * other) {
        return other->computed < tokens && request.text.common_length(other->text) >= tokens;
    };
    return start.shares && tokens < request.length() &&
           std::any_of(prefilling_.begin(), prefilling_.end(), computes_them);
}

bool Planner::has_room_for(const Start & start) const {
    const int32_t headroom = running_.empty() ? 0 : watermark_blocks_;
    return start.has_sequence && start.blocks + headroom <= spare_blocks();
}

bool Planner::admit(Request & request, const Start & start) {
    runtime_.start(request, start);
    move(request, Request::State::running);

    // If a block could not be swapped in, those after it are lost too, and their places were not counted.
    if (!next_chunk_fits(request)) {
        pause(request);
        return false;
    }
    grant(request);
    return true;
}

bool Planner::next_chunk_fits(const Request & request) const {
    return runtime_.blocks_for(request, std::min(request.uncomputed(), tokens_left_)) <= spare_blocks();
}

// Drafts take only what is left over: nothing is preempted for them.
void Planner::grant(Request & request) {
    const int32_t tokens = std::min(request.uncomputed(), tokens_left_);
    int32_t drafts = request.uncomputed() == 1 ? runtime_.drafts_of(request) : 0;
    const auto others = static_cast<int32_t>(running_.size() - grants_.size() - 1);
    drafts = std::clamp(tokens_left_ - 1 - others, 0, drafts);
    while (drafts > 0 && runtime_.blocks_for(request, 1 + drafts) >
                             std::max(runtime_.blocks_for(request, 1), spare_blocks() - others)) {
        --drafts;
    }
    grants_.push_back({&request, tokens, drafts});
    if (request.computed < request.prompt_length && request.computed / block_size_ < request.length() / block_size_) {
        prefilling_.push_back(&request);
    }
    promised_blocks_ += runtime_.blocks_for(request, tokens + drafts);
    tokens_left_ -= tokens + drafts;
}

void Planner::pause(Request & request) {
    runtime_.stop(request);
    request.computed = 0;
    move(request, Request::State::waiting);
}

void Planner::preempt_last() {
    pause(running_.rbegin()->second);
    ++preemptions_;
}

void Planner::free_up(int64_t blocks) {
    while (runtime_.available_blocks() < blocks) {
        if (runtime_.evict_kept_request()) {
            continue;
        }
        if (running_.empty()) {
            return;
        }
        preempt_last();
    }
}

void Planner::move(Request & request, Request::State state) {
    Queue::node_type node = remove(request);
    request.state = state;
    queue_of(request).insert(std::move(node));
}

} // namespace ggml_paged
