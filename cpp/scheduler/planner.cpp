#include "cpp/scheduler/planner.h"

#include "cpp/common/arguments.h"
#include "cpp/common/arithmetic.h"

#include <algorithm>
#include <tuple>

namespace ggml_paged {
namespace {

constexpr int32_t max_running = 1 << 16;

// Admission looks past at most this many waiting requests, because each costs a prefix lookup in every step.
constexpr int32_t max_skipped = 32;

// A request that does not fit holds back those behind it for this many steps.
constexpr int64_t patience_steps = 32;

// A request that is kept out only by those that have passed it waits this many steps for them, and then preempts them.
constexpr int64_t drain_steps = 256;

} // namespace

Planner::Planner(Coordinator & cache, SequenceOwner & sequences, const ggml_paged_scheduler_params & params)
    : cache_(cache), sequences_(sequences), block_size_(cache.block_size()), batch_tokens_(params.batch_tokens),
      ageing_steps_(params.ageing_steps), budget_(params.batch_tokens, params.target_tbt) {
    require_at_least(params.batch_tokens, 1, "batch_tokens");
    require_at_least(params.ageing_steps, 1, "ageing_steps");
    require_range(params.max_sequences, 1, max_running, "max_sequences");
    if (!(params.watermark >= 0 && params.watermark <= 1)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "watermark is ", params.watermark, " but must be from 0 to 1");
    }
    watermark_blocks_ = static_cast<int32_t>(params.watermark * static_cast<float>(cache.max_blocks()));
    grants_.reserve(params.max_sequences);
    prompts_.reserve(params.max_sequences);
    prefilling_.reserve(params.max_sequences);
    overtakers_.reserve(params.max_sequences + max_skipped);
}

Request & Planner::add(Request request, bool is_running) {
    const Rank rank = request.rank;
    request.plan.is_running_ = is_running;
    Queue & queue = queue_of(request);
    return queue.emplace(rank, std::move(request)).first->second;
}

Planner::Queue::node_type Planner::remove(Request & request) {
    Queue::node_type node = queue_of(request).extract(request.rank);
    request.plan = {};
    return node;
}

// If the step's blocks cannot get their memory, the pool shrinks, and the step is planned again for the smaller pool.
const std::vector<Planner::Grant> & Planner::plan(int32_t max_tokens) {
    max_tokens_ = std::min(batch_tokens_, max_tokens);
    cache_.undo_shrink();
    int64_t lacking = 0;
    do {
        lacking = cache_.blocks_without_memory();
        plan_once();
        // The step is empty if the only running request was preempted, or if an admitted one could not be swapped in.
        if (grants_.empty() && !waiting_.empty()) {
            plan_once();
        }
        cache_.commit_free_blocks(promised_blocks_);
    } while (cache_.blocks_without_memory() > lacking);
    const auto by_rank = [](const Grant & a, const Grant & b) { return a.request->rank < b.request->rank; };
    if (!std::is_sorted(grants_.begin(), grants_.end(), by_rank)) {
        std::sort(grants_.begin(), grants_.end(), by_rank);
    }
    return grants_;
}

void Planner::plan_once() {
    begin_step();
    try_or_skip([&] { preempt_for_priority(); });
    continue_decoding();
    continue_prompts();
    try_or_skip([&] { add_drafts(); });
}

void Planner::begin_step() {
    grants_.clear();
    prompts_.clear();
    prefilling_.clear();
    next_prompt_ = 0;
    last_examined_ = {INT64_MIN, INT64_MIN};
    admits_ = true;
    skipped_ = 0;
    has_blocked_ = false;
    is_prefilling_ = false;
    tokens_left_ = max_tokens_;
    promised_blocks_ = 0;
    reserved_blocks_ = 0;
    for (auto & [rank, request] : running_) {
        request.plan.has_grant_ = false;
        if (request.acceptance) {
            request.acceptance->learn(request.length());
        }
        list_if_prompt(request);
    }
}

// True if the request is in prefill, and has a block yet to complete that other requests could then reuse.
bool Planner::will_complete_a_block(const Request & request) const {
    return request.computed() < request.prompt_length &&
           request.computed() / block_size_ < request.length() / block_size_;
}

void Planner::list_if_prompt(Request & request) {
    if (!request.is_decoding()) {
        prompts_.push_back(&request);
        if (will_complete_a_block(request)) {
            prefilling_.push_back(&request);
        }
        reserved_blocks_ += sequences_.blocks_for(request, request.uncomputed());
    }
}

void Planner::preempt_for_priority() {
    while (first_waiting_should_preempt()) {
        evict_or_preempt();
        begin_step();
    }
}

// A waiting request preempts a running request only if it ranks ahead, cannot be admitted otherwise, and has a higher
// priority. Among equal priorities the request that has started goes on, unless the waiting one has been overtaken by
// all that run, or has waited long for those that passed it.
bool Planner::first_waiting_should_preempt() const {
    if (waiting_.empty() || running_.empty()) {
        return false;
    }
    const Request & first = waiting_.begin()->second;
    const Request & last = running_.rbegin()->second;
    const bool is_overtaken = first.priority == last.priority && first.rank < running_.begin()->first;
    const bool outranks = first.priority > last.priority && first.rank < last.rank;
    const bool has_waited = first.id() == blocked_id_ && first.priority == last.priority && first.rank < last.rank &&
                            steps_ - held_since_ >= drain_steps;
    if (!outranks && !is_overtaken && !has_waited) {
        return false;
    }
    const Start start = sequences_.find_start(first);
    return !can_admit(start) && (outranks || is_overtaken || fits_without_later_ranks(first, start));
}

// Grants each decoding request its next token, in order of rank, and then limits what is left for the prompts.
void Planner::continue_decoding() {
    const int32_t step_tokens = tokens_left_;
    bool has_token_budget = false;
    for (auto entry = running_.begin(); entry != running_.end() && tokens_left_ > 0; ++entry) {
        Request & request = entry->second;
        if (request.is_decoding()) {
            grant_or_preempt(request);
            if (!request.is_running()) { // The request ranked last, and was itself preempted.
                break;
            }
            has_token_budget |= request.has_token_budget;
        }
    }
    if (has_token_budget) {
        const int32_t decode_tokens = step_tokens - tokens_left_;
        tokens_left_ = std::min(step_tokens, budget_.step_tokens(decode_tokens)) - decode_tokens;
    }
}

void Planner::continue_prompts() {
    while (tokens_left_ > 0) {
        Request * request = next_prompt();
        if (request == nullptr) {
            return;
        }
        if (request->can_split && request->uncomputed() > tokens_left_) {
            let_others_overtake(*request);
        }
        grant_or_preempt(*request);
    }
}

// Drafters get only steps that would do nothing but decode, since a prompt's token is worth more than any guess. A step
// that keeps prompts out in order to time the decoding gets no drafts either. Drafts take only spare blocks.
void Planner::add_drafts() {
    const auto is_one_token = [](const Grant & grant) { return grant.is_decode && grant.tokens + grant.drafts == 1; };
    if (!speculation_ || grants_.empty() || !std::all_of(grants_.begin(), grants_.end(), is_one_token) ||
        (tokens_left_ <= 0 && !(waiting_.empty() && prompts_.empty()))) {
        return;
    }
    std::vector<Speculation::Share> shares;
    shares.reserve(grants_.size());
    for (const Grant & grant : grants_) {
        shares.push_back(
            {grant.request, grant.request->has_planned_drafts() ? sequences_.drafts_of(*grant.request) : 0});
    }
    speculation_->choose(shares, max_tokens_);
    for (size_t i = 0; i < shares.size(); ++i) {
        Grant & grant = grants_[i];
        grant.drafts = drafts_within(*grant.request, shares[i].drafts, grant.blocks + spare_blocks());
        const int64_t blocks =
            grant.drafts > 0 ? sequences_.blocks_for(*grant.request, 1 + grant.drafts) : grant.blocks;
        promised_blocks_ += blocks - std::exchange(grant.blocks, blocks);
        if (std::optional<Acceptance> & acceptance = grant.request->acceptance) {
            acceptance->expect(grant.request->length(), grant.drafts);
        }
    }
}

// Returns the prompt that ranks first among those without a grant, or null. A waiting prompt is admitted for that.
Request * Planner::next_prompt() {
    const auto is_settled = [](const Request * request) { return request->plan.has_grant_ || !request->is_running(); };
    while (next_prompt_ < prompts_.size() && is_settled(prompts_[next_prompt_])) {
        ++next_prompt_;
    }
    Request * running = next_prompt_ < prompts_.size() ? prompts_[next_prompt_] : nullptr;
    while (admits_) {
        const auto entry = waiting_.upper_bound(last_examined_);
        if (entry == waiting_.end() || (running != nullptr && running->rank < entry->first)) {
            break;
        }
        last_examined_ = entry->first;
        if (Request & waiting = entry->second; try_admit(waiting)) {
            return &waiting;
        }
    }
    return running;
}

// `leader` is the prompt whose turn it is, and would take all of the budget that is left. It keeps a quarter, so that
// it finishes however many others arrive. They rank behind it, so they never preempt it.
void Planner::let_others_overtake(const Request & leader) {
    const int32_t kept_tokens = ceil_div(tokens_left_, 4);
    tokens_left_ -= kept_tokens;
    overtakers_.clear();
    try_or_skip([&] { find_overtakers(leader); });
    const auto order = [](const Overtaker & o) {
        return std::tuple(-o.request->priority, o.uncomputed, o.request->rank);
    };
    std::sort(overtakers_.begin(), overtakers_.end(),
              [&](const Overtaker & a, const Overtaker & b) { return order(a) < order(b); });
    for (const Overtaker & overtaker : overtakers_) {
        if (tokens_left_ > 0 && (overtaker.request->is_running() || (admits_ && try_admit(*overtaker.request)))) {
            grant_or_preempt(*overtaker.request);
        }
    }
    tokens_left_ = std::max(tokens_left_, 0) + kept_tokens;
}

// A prompt overtakes if it has a higher priority, or the same priority and at most half as much left to compute.
void Planner::find_overtakers(const Request & leader) {
    const auto consider = [&](Request & request, int32_t uncomputed) {
        const bool is_shorter = request.priority == leader.priority && uncomputed <= leader.uncomputed() / 2;
        if (request.can_split && (is_shorter || request.priority > leader.priority)) {
            overtakers_.push_back({&request, uncomputed});
        }
    };
    for (Request * request : prompts_) {
        if (request->is_running() && !request->plan.has_grant_ && leader.rank < request->rank) {
            consider(*request, request->uncomputed());
        }
    }
    auto entry = waiting_.upper_bound(leader.rank);
    for (int32_t seen = 0; admits_ && entry != waiting_.end() && seen < max_skipped; ++entry, ++seen) {
        const Start start = sequences_.find_start(entry->second);
        consider(entry->second, entry->second.length() - start.tokens);
        if (!start.has_sequence) { // At most a kept request's sequence could be had.
            break;
        }
    }
}

// If host memory runs out during admission, the step goes ahead with the running requests, which will free memory as
// they finish.
bool Planner::try_admit(Request & request) {
    try {
        return admit_if_it_fits(request);
    } catch (const std::bad_alloc &) {
        if (running_.empty()) {
            throw;
        }
        admits_ = false;
        return false;
    }
}

// True if running requests rank behind the waiting one, and it may fit once they have ended. Blocks that they share
// are counted more than once.
bool Planner::fits_without_later_ranks(const Request & waiting, const Start & start) const {
    int64_t blocks = 0;
    for (auto entry = running_.upper_bound(waiting.rank); entry != running_.end(); ++entry) {
        blocks += ceil_div(entry->second.length(), block_size_);
    }
    return blocks > 0 && start.blocks + watermark_blocks_ <= spare_blocks() + blocks;
}

// A request that does not fit holds back those behind it, so that smaller requests cannot starve it. But it may be
// waiting for a stream that never ends, so after a while they may pass, for as long as they are not what keeps it out.
bool Planner::lets_others_pass(const Request & blocked, const Start & start) {
    if (std::exchange(has_blocked_, true)) {
        return true;
    }
    if (std::exchange(blocked_id_, blocked.id()) != blocked.id()) {
        blocked_since_ = held_since_ = steps_;
    }
    const bool lets_pass = steps_ - blocked_since_ >= patience_steps && !running_.empty() &&
                           running_.begin()->first < blocked.rank && !fits_without_later_ranks(blocked, start);
    held_since_ = lets_pass ? steps_ : held_since_;
    return lets_pass;
}

// This may evict kept KV, but any preemption has already been done by preempt_for_priority.
bool Planner::admit_if_it_fits(Request & request) {
    Start start;
    do {
        start = sequences_.find_start(request);
        if (start.waits || should_wait_for_prefix(request, start)) {
            admits_ = ++skipped_ < max_skipped;
            return false;
        }
        if (start.restores) {
            cache_.commit_free_blocks(promised_blocks_ + start.blocks);
        }
    } while (!can_admit(start) && sequences_.evict_kept_request());
    if (!can_admit(start)) {
        admits_ = start.has_sequence && lets_others_pass(request, start) && ++skipped_ < max_skipped;
        return false;
    }
    sequences_.start(request, start);
    move(request, true);

    // If a block could not be swapped in, the blocks after it must be recomputed too, which can_admit did not count.
    if (!next_chunk_fits(request)) {
        requeue(request);
        admits_ = false;
        return false;
    }
    list_if_prompt(request);
    return true;
}

// Returns how many tokens, in whole blocks, a waiting request could reuse once a running request has computed them.
int32_t Planner::shared_tokens(const Request & waiting, const Request & running) const {
    return std::min(waiting.prefix.common_length(running.prefix), waiting.reusable()) / block_size_ * block_size_;
}

// True if a running request is about to compute more of this request's blocks, so that waiting saves the work.
bool Planner::should_wait_for_prefix(const Request & request, const Start & start) const {
    const auto computes_more = [&](const Request * other) {
        return shared_tokens(request, *other) > std::max(start.tokens, other->computed());
    };
    return start.can_follow && std::any_of(prefilling_.begin(), prefilling_.end(), computes_more);
}

// The whole prompt must fit, even though a step may compute only a chunk of it, because preempting a prefill half way
// would waste its work. The watermark leaves blocks for the running requests to grow into.
bool Planner::can_admit(const Start & start) const {
    const int32_t watermark = running_.empty() ? 0 : watermark_blocks_;
    return start.has_sequence && start.blocks + watermark + reserved_blocks_ <= spare_blocks();
}

// Returns the next point at which the request takes a snapshot, or INT32_MAX if it takes no more.
int32_t Planner::next_snapshot(const Request & request) const {
    const std::vector<int32_t> & points = request.kv.snapshots().points();
    const auto planned = std::upper_bound(points.begin(), points.end(), request.computed());
    int32_t next = planned != points.end() ? *planned : INT32_MAX;
    if (request.kv.snapshots().covers_branches() && request.computed() < request.prompt_length) {
        auto entry = waiting_.begin();
        for (int32_t seen = 0; entry != waiting_.end() && seen < max_skipped; ++entry, ++seen) {
            const int32_t branch = shared_tokens(entry->second, request);
            if (branch > request.computed() && branch <= request.prompt_length &&
                !request.prefix.splits_input(branch)) {
                next = std::min(next, branch);
            }
        }
    }
    return next;
}

// A chunk holds at most one run of images, which comes first and is computed whole, whatever the budget. The server
// computes an answer's pending tokens together, so no snapshot falls among them.
int32_t Planner::next_chunk(const Request & request) const {
    if (!request.can_split) {
        return request.uncomputed();
    }
    const int32_t until_snapshot = request.is_decoding() ? INT32_MAX : next_snapshot(request) - request.computed();
    const int32_t limit = std::min({tokens_left_, request.max_chunk, until_snapshot});
    const int32_t images = request.prefix.input_tokens_at(request.computed());
    return std::max(images,
                    std::min(limit, request.prefix.next_input(request.computed() + images) - request.computed()));
}

bool Planner::next_chunk_fits(const Request & request) const {
    return sequences_.blocks_for(request, next_chunk(request)) <= spare_blocks();
}

// If the request's next chunk does not fit, requests are preempted from the back of the queue until it does, or until
// the request itself is preempted.
void Planner::grant_or_preempt(Request & request) {
    while (request.is_running() && !next_chunk_fits(request)) {
        evict_or_preempt();
    }
    if (request.is_running()) {
        grant(request);
    }
}

// Adds the request's next chunk to the step, and sets aside its tokens and blocks.
void Planner::grant(Request & request) {
    const int32_t tokens = next_chunk(request);
    request.plan.next_snapshot_ = next_snapshot(request);
    const int32_t drafts = drafts_that_fit(request);
    const int64_t blocks = sequences_.blocks_for(request, tokens + drafts);
    grants_.push_back({&request, tokens, drafts, blocks, request.is_decoding()});
    request.plan.has_grant_ = true;
    is_prefilling_ |= will_complete_a_block(request);
    promised_blocks_ += blocks;
    tokens_left_ -= tokens + drafts;
    if (!request.is_decoding()) {
        reserved_blocks_ = std::max<int64_t>(reserved_blocks_ - blocks, 0);
    }
}

void Planner::compact_cache() noexcept {
    std::vector<int32_t> sequences;
    if (!grants_.empty() && try_or_skip([&] { sequences.reserve(running_.size()); })) {
        for (const auto & [rank, request] : running_) {
            sequences.push_back(request.sequence);
        }
        cache_.compact(sequences, promised_blocks_);
    }
}

void Planner::revoke(Request & request) {
    if (std::exchange(request.plan.has_grant_, false)) {
        const auto is_its = [&](const Grant & grant) { return grant.request == &request; };
        const auto grant = std::find_if(grants_.rbegin(), grants_.rend(), is_its).base() - 1;
        promised_blocks_ -= grant->blocks;
        grants_.erase(grant);
    }
}

// A drafter's drafts give way to prompts, so a step that has some says nothing of what decoding costs beside a prompt.
void Planner::count_step(double seconds) {
    int32_t decode_tokens = 0;
    int32_t prefill_tokens = 0;
    for (const Grant & grant : grants_) {
        (grant.is_decode ? decode_tokens : prefill_tokens) += grant.tokens + grant.drafts;
    }
    const auto requests = static_cast<int32_t>(grants_.size());
    if (speculation_) {
        speculation_->cost().record(prefill_tokens == 0 ? requests : 0, decode_tokens, seconds);
    }
    if (!speculation_ || prefill_tokens > 0 || decode_tokens == requests) {
        budget_.record_step(decode_tokens, prefill_tokens, seconds);
    }
    ++steps_;
}

// Draft tokens must never cause a preemption, so they leave the prompts' blocks, and one token and one block for each
// running request that has no grant yet.
int32_t Planner::drafts_that_fit(const Request & request) const {
    const int32_t wanted =
        request.uncomputed() == 1 && !request.has_planned_drafts() ? sequences_.drafts_of(request) : 0;
    const auto others = static_cast<int32_t>(running_.size() - grants_.size() - 1);
    return drafts_within(request, std::clamp(tokens_left_ - 1 - others, 0, wanted),
                         spare_blocks() - reserved_blocks_ - others);
}

// Returns how many of the drafts fit in `blocks`, or in those that the request's last token needs anyway.
int32_t Planner::drafts_within(const Request & request, int32_t drafts, int64_t blocks) const {
    while (drafts > 0 &&
           sequences_.blocks_for(request, 1 + drafts) > std::max(sequences_.blocks_for(request, 1), blocks)) {
        --drafts;
    }
    return drafts;
}

void Planner::preempt_until_available(int64_t blocks) {
    cache_.commit_free_blocks(blocks);
    while (cache_.available_blocks() < blocks) {
        if (!evict_or_preempt()) {
            return;
        }
    }
}

// Takes the KV of one request: a kept request if there is one, else the running request that ranks last. Returns false
// if there is neither.
bool Planner::evict_or_preempt() {
    if (sequences_.evict_kept_request()) {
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
    revoke(running_.rbegin()->second);
    requeue(running_.rbegin()->second);
    ++preemptions_;
    admits_ = false;
}

void Planner::requeue(Request & request) {
    sequences_.stop(request);
    move(request, false);
}

// The request keeps its address, and the move allocates nothing.
void Planner::move(Request & request, bool is_running) {
    Queue::node_type node = remove(request);
    request.plan.is_running_ = is_running;
    queue_of(request).insert(std::move(node));
}

} // namespace ggml_paged
