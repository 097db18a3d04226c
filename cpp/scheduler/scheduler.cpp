#include "cpp/scheduler/scheduler.h"

#include "cpp/common/arguments.h"
#include "cpp/common/stopwatch.h"

#include <algorithm>

namespace ggml_paged {

Scheduler::Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params)
    : tables_(std::move(tables)), kv_(Coordinator(*tables_), params.batch_tokens, params.prefix_cache),
      sequences_(*tables_, kv_, by_id_), planner_(kv_.cache(), sequences_, params), batch_tokens_(params.batch_tokens) {
    if (tables_->pool().used_cells() > 0) {
        fail(GGML_PAGED_EXISTS, "a scheduler needs an empty cache, but this one holds ", tables_->pool().used_cells(),
             " tokens");
    }
    sequences_.add_sequences(params.max_sequences); // The Planner has checked this number by now.
    step_.reserve(params.max_sequences);
}

Scheduler::~Scheduler() {
    for (const auto & [id, request] : by_id_) {
        sequences_.abort(*request);
    }
}

int64_t Scheduler::submit(const ggml_paged_request & given, Extras extras) {
    // The last generated token needs no KV.
    const int64_t needed = int64_t{given.prompt_length} + given.max_tokens - 1;
    if (tables_->most_blocks_held(needed, batch_tokens_) > tables_->pool().blocks()) {
        fail(GGML_PAGED_TOO_LARGE, "a prompt of ", given.prompt_length, " tokens with max_tokens ", given.max_tokens,
             " needs ", needed, " tokens of KV but the pool holds ", tables_->pool().cells(),
             ": shorten the request or enlarge the pool");
    }
    require_within_limit(needed, Prefix::max_length, "the length of the prompt with its new tokens");
    Request request(given);
    request.prefix.tokens.reserve(needed + 1); // Reserve now, so that a commit cannot fail half way.
    request.rank = {planner_.arrival(request.priority), next_id_};
    request.last_token_time = now_in_seconds();
    request.has_token_budget = extras.has_token_budget;
    request.max_reuse = extras.max_reuse;
    request.can_split = extras.can_split;
    if (extras.images != nullptr) {
        request.prefix.inputs = extras.images->inputs;
        request.prefix.input_ends = extras.images->input_ends;
        request.prefix.positions_after_inputs = extras.images->positions_after_inputs;
    }
    request.drafter = std::move(extras.drafter);
    request.draft_chunk.reserve(request.drafter ? 1 + request.drafter->limit() : 0);

    const auto entry = by_id_.emplace(next_id_, nullptr).first;
    try {
        entry->second = &planner_.add(std::move(request));
    } catch (...) {
        by_id_.erase(entry);
        throw;
    }
    return next_id_++;
}

void Scheduler::abort(int64_t id) {
    require_step(false, "abort a request");
    const bool was_kept = sequences_.release_kept(id);
    if (was_kept && by_id_.count(id) == 0) { // The request's result has already been taken.
        return;
    }
    Request & request = find(id);
    sequences_.abort(request);
    by_id_.erase(id);
    if (request.is_done()) {
        finished_.extract(request.rank);
    } else {
        planner_.remove(request);
    }
}

void Scheduler::set_draft(int64_t id, const int32_t * tokens, int32_t count) {
    require_step(false, "set a draft");
    require_array(tokens, count, "the draft");
    Request & request = find(id);
    // Rejected drafts are rolled back, which a sequence's state does not allow.
    if (tables_->can_share() && !kv_.cache().has_state() && !request.is_done()) {
        std::vector<int32_t> draft_chunk = {request.prefix.tokens.back()};
        draft_chunk.insert(draft_chunk.end(), tokens,
                           tokens + std::min(count, request.max_tokens - request.generated() - 1));
        request.draft_chunk = std::move(draft_chunk);
    }
}

void Scheduler::stop_after(int64_t id, int32_t generated) {
    Request & request = find(id);
    require_range(generated, request.generated() + 1, request.max_tokens, "the number of tokens to stop after");
    request.max_tokens = generated;
    request.stops_at_max = true;
}

const Scheduler::Step & Scheduler::next_step() {
    require_step(false, "open a step");
    const Stopwatch stopwatch(stats_.scheduling_seconds);
    for (const Planner::Grant & grant : planner_.plan()) {
        add_chunk(grant);
    }
    tables_->prefixes().evict_until_free(planner_.promised_blocks());
    planner_.compact_cache();
    if (step_.empty() && !planner_.waiting().empty() && !planner_.waits_for_memory()) {
        fail(GGML_PAGED_POOL_FULL, "request ", planner_.waiting().begin()->first.id, " cannot run, because sequences ",
             "that the scheduler did not start hold ", tables_->pool().used_blocks(), " blocks: release them");
    }
    step_start_ = now_in_seconds();
    return step_;
}

void Scheduler::add_chunk(const Planner::Grant & grant) {
    Request & request = *grant.request;
    if (request.cached_tokens < 0) {
        request.cached_tokens = request.computed();
        stats_.prompt_tokens += request.prompt_length;
        stats_.cached_tokens += request.computed();
    }
    if (request.drafter && grant.drafts > 0) {
        request.draft_chunk.assign(1, request.prefix.tokens.back());
        std::copy_n(request.drafter->tokens().begin(), grant.drafts, std::back_inserter(request.draft_chunk));
    }
    const int32_t * tokens = grant.drafts > 0 ? request.draft_chunk.data() : &request.prefix.tokens[request.computed()];
    step_.push_back({request.id(), request.sequence, request.computed(), tokens, grant.tokens + grant.drafts,
                     grant.tokens == request.uncomputed(), grant.drafts});
}

void Scheduler::commit(const int32_t * sampled, int32_t count) {
    check_commit(sampled, count);
    const Stopwatch stopwatch(stats_.scheduling_seconds);
    const double now = now_in_seconds();
    planner_.count_step(now - step_start_);
    stats_.step_seconds += now - step_start_;
    stats_.peak_running = std::max(stats_.peak_running, static_cast<int32_t>(planner_.running().size()));
    stats_.peak_used_blocks = std::max(stats_.peak_used_blocks, tables_->pool().used_blocks());

    int32_t tokens = 0;
    for (size_t i = 0; i < step_.size(); ++i) {
        advance(*planner_.grants()[i].request, step_[i], sampled, now);
        sampled += step_[i].samples ? 1 + step_[i].drafts : 0;
        tokens += step_[i].length;
    }
    // Swapping competes with a recompute, which is a prefill. So only prefill steps are timed: a decode step costs far
    // more for each token.
    if (Swap * swap = tables_->prefixes().swap(); swap != nullptr && planner_.is_prefilling()) {
        swap->note_token_seconds((now - step_start_) / tokens);
    }
    step_.clear();
}

// Applies a computed chunk to its request: takes the sampled tokens, rolls back the rejected drafts, publishes the
// completed blocks, and finishes the request if it is done.
void Scheduler::advance(Request & request, const ggml_paged_chunk & chunk, const int32_t * sampled, double now) {
    const int32_t known = chunk.length - chunk.drafts;
    const bool is_decode = chunk.samples && request.generated() > 0;
    int32_t computed = chunk.position + known;
    request.max_reuse = std::max(request.max_reuse, computed); // These tokens have given their logits.
    stats_.prefill_tokens += known - (is_decode ? 1 : 0);
    if (chunk.samples) {
        record_latency(request, now);
        computed += accept_tokens(request, chunk.drafts, sampled);
    }
    if (computed < chunk.position + chunk.length) {
        tables_->truncate(request.sequence, computed);
    }
    kv_.advance(request, computed);
    tables_->slide(request.sequence);
    if (chunk.samples && request.is_done()) {
        finish(request);
    }
}

// Adds to the total for time to first token (TTFT), or to the total for time between tokens.
void Scheduler::record_latency(Request & request, double now) {
    if (request.generated() == 0) {
        ++stats_.first_tokens;
        stats_.first_token_seconds += now - request.last_token_time;
    } else {
        stats_.later_token_seconds += now - request.last_token_time;
    }
    request.last_token_time = now;
}

// Appends the first sampled token. Each later sampled token is valid only if all the drafts before it were right.
// Returns the number of those drafts.
int32_t Scheduler::accept_tokens(Request & request, int32_t drafts, const int32_t * sampled) {
    request.prefix.tokens.push_back(sampled[0]);
    request.pending_tokens = 1;
    int32_t accepted = 0;
    while (accepted < drafts && sampled[accepted] == request.draft_chunk[accepted + 1] && !request.is_done()) {
        request.prefix.tokens.push_back(sampled[++accepted]);
    }
    stats_.drafted_tokens += drafts;
    stats_.accepted_tokens += accepted;
    stats_.generated_tokens += 1 + accepted;
    request.draft_chunk.clear();
    return accepted;
}

void Scheduler::finish(Request & request) {
    if (Speculation * speculation = planner_.speculation()) {
        try_or_skip([&] { speculation->remember(request); });
    }
    sequences_.finish(request);
    Planner::Queue::node_type node = planner_.remove(request);
    node.key().arrival = request.rank.arrival = planner_.steps();
    finished_.insert(std::move(node));
}

void Scheduler::check_commit(const int32_t * sampled, int32_t count) const {
    require_step(true, "commit");
    require_array(sampled, count, "sampled");
    int32_t expected = 0;
    for (const ggml_paged_chunk & chunk : step_) {
        expected += chunk.samples ? 1 + chunk.drafts : 0;
        if (tables_->length(chunk.sequence) != chunk.position + chunk.length) {
            fail(GGML_PAGED_OUT_OF_ORDER, "sequence ", chunk.sequence, " holds ", tables_->length(chunk.sequence),
                 " tokens where the step expects ", chunk.position + chunk.length,
                 ": append each chunk once before the commit");
        }
    }
    if (count != expected) {
        fail(GGML_PAGED_INVALID_ARGUMENT, count, " tokens were given but ", expected, " chunks sample, drafts counted");
    }
}

void Scheduler::cancel_step() {
    require_step(true, "cancel a step");
    sequences_.distrust_state();
    while (!planner_.running().empty()) {
        planner_.preempt_last();
    }
    step_.clear();
}

Request & Scheduler::find(int64_t id) {
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) {
        fail(GGML_PAGED_NOT_FOUND, "there is no request ", id);
    }
    return *found->second;
}

const Request * Scheduler::unfinished(int64_t id) const {
    const auto found = by_id_.find(id);
    return found != by_id_.end() && !found->second->is_done() ? found->second : nullptr;
}

std::optional<ggml_paged_result> Scheduler::take_result() {
    if (finished_.empty()) {
        return std::nullopt;
    }
    Request & request = finished_.begin()->second;
    ggml_paged_result result{};
    result.request = request.id();
    result.length = request.generated();
    result.cached_tokens = request.cached_tokens;
    result.finish_reason = request.stopped() ? GGML_PAGED_FINISH_STOP : GGML_PAGED_FINISH_LENGTH;
    taken_tokens_ = std::move(request.prefix.tokens);
    result.tokens = &taken_tokens_[request.prompt_length];
    by_id_.erase(request.id());
    finished_.erase(finished_.begin());
    return result;
}

ggml_paged_scheduler_stats Scheduler::stats() const {
    ggml_paged_scheduler_stats stats = stats_;
    stats.waiting = static_cast<int32_t>(planner_.waiting().size());
    stats.running = static_cast<int32_t>(planner_.running().size());
    stats.steps = planner_.steps();
    stats.preemptions = planner_.preemptions();
    return stats;
}

void Scheduler::require_step(bool open, const char * action) const {
    if (step_.empty() == open) {
        fail(GGML_PAGED_OUT_OF_ORDER, "cannot ", action,
             open ? ": no step is open" : " while a step is open: commit or cancel it first");
    }
}

} // namespace ggml_paged
