#include "cpp/scheduler/planner.h"

#include "cpp/common/arguments.h"

#include <algorithm>

namespace ggml_paged {
namespace {

constexpr int32_t max_running = 1 << 16;

// Admission looks past at most this many waiting requests, because each costs a prefix lookup in every step.
constexpr int32_t max_skipped = 32;

} // namespace

Planner::Planner(KvManager & kv, int32_t blocks, int32_t block_size, const ggml_paged_scheduler_params & params)
    : kv_(kv), block_size_(block_size), batch_tokens_(params.batch_tokens), ageing_steps_(params.ageing_steps) {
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
    // The step is empty if the only running request was preempted, or if an admitted request could not be swapped in.
    if (grants_.empty() && !waiting_.empty()) {
        plan_once();
    }
    return grants_;
}

void Planner::plan_once() {
    begin_step();
    try_or_skip([&] { preempt_for_priority(); });

    const int64_t earlier_preemptions = preemptions_;
    continue_running();
    const bool ran_out_of_blocks = preemptions_ > earlier_preemptions;
    if (!ran_out_of_blocks) {
        try_admit_waiting();
    }
}

void Planner::begin_step() {
    grants_.clear();
    prefilling_.clear();
    tokens_left_ = batch_tokens_;
    promised_blocks_ = 0;
    reserved_blocks_ = 0;
}

void Planner::preempt_for_priority() {
    while (first_waiting_should_preempt()) {
        evict_or_preempt();
    }
}

// A waiting request preempts a running request only if it has a higher priority, ranks ahead, and cannot be admitted
// otherwise. Among equal priorities, the request that has started goes on.
bool Planner::first_waiting_should_preempt() const {
    if (waiting_.empty() || running_.empty()) {
        return false;
    }
    const Request & first = waiting_.begin()->second;
    const Request & last = running_.rbegin()->second;
    return first.priority > last.priority && first.rank < last.rank && !can_admit(kv_.find_start(first));
}

// Grants each running request its next chunk, in order of rank. If a chunk does not fit, requests are preempted from
// the back of the queue until it does.
void Planner::continue_running() {
    for (auto entry = running_.begin(); entry != running_.end() && tokens_left_ > 0; ++entry) {
        Request & request = entry->second;
        while (!next_chunk_fits(request)) {
            evict_or_preempt();
            if (!request.is_running()) { // The request ranked last, and was itself preempted.
                return;
            }
        }
        grant(request);
    }
}

// If host memory runs out during admission, the step goes ahead with the requests that it has, which will free memory
// as they finish.
void Planner::try_admit_waiting() {
    try {
        admit_waiting();
    } catch (const std::bad_alloc &) {
        if (grants_.empty()) {
            throw;
        }
    }
}

// Admits waiting requests in order of rank, and stops at the first that does not fit. This may evict kept KV, but any
// preemption has already been done by preempt_for_priority.
void Planner::admit_waiting() {
    int32_t skipped = 0;
    auto entry = waiting_.begin();
    while (entry != waiting_.end() && tokens_left_ > 0 && skipped < max_skipped) {
        Request & request = entry->second;
        const Start start = kv_.find_start(request);
        if (start.waits || should_wait_for_prefix(request, start)) {
            ++skipped;
            ++entry;
        } else if (can_admit(start)) {
            ++entry; // Admission takes the request out of this queue.
            if (!admit(request, start)) {
                return;
            }
        } else if (!kv_.evict_kept_request()) {
            return;
        }
    }
}

// Returns how many tokens, in whole blocks, a waiting request could reuse once a running request has computed them.
int32_t Planner::shared_tokens(const Request & waiting, const Request & running) const {
    return std::min(waiting.prefix.common_length(running.prefix), waiting.length() - 1) / block_size_ * block_size_;
}

// True if a running request is about to compute more of this request's blocks, so that waiting saves the work.
bool Planner::should_wait_for_prefix(const Request & request, const Start & start) const {
    const auto computes_more = [&](const Request * other) {
        return shared_tokens(request, *other) > std::max(start.tokens, other->computed);
    };
    return start.shares && std::any_of(prefilling_.begin(), prefilling_.end(), computes_more);
}

// The whole prompt must fit, even though a step may compute only a chunk of it, because preempting a prefill half way
// would waste its work. The watermark leaves blocks for the running requests to grow into.
bool Planner::can_admit(const Start & start) const {
    const int32_t watermark = running_.empty() ? 0 : watermark_blocks_;
    return start.has_sequence && start.blocks + watermark + reserved_blocks_ <= spare_blocks();
}

// Starts the request and grants its first chunk. Returns false if the request had to go back to waiting.
bool Planner::admit(Request & request, const Start & start) {
    kv_.start(request, start);
    move(request, Request::State::running);

    // If a block could not be swapped in, the blocks after it must be recomputed too, which can_admit did not count.
    if (!next_chunk_fits(request)) {
        requeue(request);
        return false;
    }
    grant(request);
    return true;
}

// Returns the next point at which the request takes a snapshot, or INT32_MAX if it takes no more.
int32_t Planner::next_snapshot(const Request & request) const {
    const std::vector<int32_t> & points = request.snapshot_points;
    const auto planned = std::upper_bound(points.begin(), points.end(), request.computed);
    int32_t next = planned != points.end() ? *planned : INT32_MAX;
    if (request.snapshots_branches && request.computed < request.prompt_length) {
        auto entry = waiting_.begin();
        for (int32_t seen = 0; entry != waiting_.end() && seen < max_skipped; ++entry, ++seen) {
            const int32_t branch = shared_tokens(entry->second, request);
            if (branch > request.computed && branch <= request.prompt_length && !request.prefix.splits_input(branch)) {
                next = std::min(next, branch);
            }
        }
    }
    return next;
}

// A chunk holds at most one run of images, which comes first and is computed whole, whatever the budget.
int32_t Planner::next_chunk(const Request & request) const {
    if (!request.can_split) {
        return request.uncomputed();
    }
    const int32_t limit = std::min(tokens_left_, next_snapshot(request) - request.computed);
    const int32_t images = request.prefix.input_tokens_at(request.computed);
    return std::max(images, std::min(limit, request.prefix.next_input(request.computed + images) - request.computed));
}

bool Planner::next_chunk_fits(const Request & request) const {
    return kv_.blocks_for(request, next_chunk(request)) <= spare_blocks();
}

// Adds the request's next chunk to the step, and sets aside its tokens and blocks.
void Planner::grant(Request & request) {
    const int32_t tokens = next_chunk(request);
    request.next_snapshot = next_snapshot(request);
    const int32_t drafts = drafts_that_fit(request);
    grants_.push_back({&request, tokens, drafts});
    if (request.computed < request.prompt_length && request.computed / block_size_ < request.length() / block_size_) {
        prefilling_.push_back(&request);
    }
    promised_blocks_ += kv_.blocks_for(request, tokens + drafts);
    tokens_left_ -= tokens + drafts;

    // A prompt that leaves none of the budget needs no reserve, because nothing more is admitted.
    if (tokens < request.uncomputed() && tokens_left_ > 0) {
        reserved_blocks_ += kv_.blocks_for(request, request.uncomputed()) - kv_.blocks_for(request, tokens);
    }
}

// Draft tokens must never cause a preemption, so they leave one token and one block for each running request that has
// no grant yet.
int32_t Planner::drafts_that_fit(const Request & request) const {
    const int32_t wanted = request.uncomputed() == 1 ? kv_.drafts_of(request) : 0;
    const auto others = static_cast<int32_t>(running_.size() - grants_.size() - 1);
    int32_t drafts = std::clamp(tokens_left_ - 1 - others, 0, wanted);
    while (drafts > 0 &&
           kv_.blocks_for(request, 1 + drafts) > std::max(kv_.blocks_for(request, 1), spare_blocks() - others)) {
        --drafts;
    }
    return drafts;
}

void Planner::preempt_until_available(int64_t blocks) {
    while (kv_.available_blocks() < blocks) {
        if (!evict_or_preempt()) {
            return;
        }
    }
}

// Takes the KV of one request: a kept request if there is one, else the running request that ranks last. Returns false
// if there is neither.
bool Planner::evict_or_preempt() {
    if (kv_.evict_kept_request()) {
        return true;
    }
    if (running_.empty()) {
        return false;
    }
    preempt_last();
    return true;
}

// A preempted request keeps its tokens and its rank. When it is admitted again, it reuses whatever is still cached or
// swapped out of its KV, and recomputes the rest.
void Planner::preempt_last() {
    requeue(running_.rbegin()->second);
    ++preemptions_;
}

void Planner::requeue(Request & request) {
    kv_.stop(request);
    request.computed = 0;
    move(request, Request::State::waiting);
}

// The request keeps its address, and the move allocates nothing.
void Planner::move(Request & request, Request::State state) {
    Queue::node_type node = remove(request);
    request.state = state;
    queue_of(request).insert(std::move(node));
}

} // namespace ggml_paged
