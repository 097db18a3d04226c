#include "cpp/scheduler/scheduler.h"

#include "cpp/common/arguments.h"
#include "cpp/common/stopwatch.h"

#include <algorithm>
#include <numeric>

namespace ggml_paged {
namespace {

using State = Request::State;

} // namespace

Scheduler::Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params)
    : tables_(std::move(tables)), planner_(*this, tables_->pool().blocks(), tables_->pool().block_size(), params),
      batch_tokens_(params.batch_tokens), shares_(params.prefix_cache && tables_->can_share()) {
    if (tables_->pool().used_cells() > 0) {
        fail(GGML_PAGED_EXISTS, "a scheduler needs an empty cache, but this one holds ", tables_->pool().used_cells(),
             " tokens");
    }
    free_sequences_.resize(params.max_sequences);
    std::iota(free_sequences_.begin(), free_sequences_.end(), 0);
    step_.reserve(params.max_sequences);
}

Scheduler::~Scheduler() {
    for (const auto & [rank, request] : planner_.running()) {
        purge_if_private(request);
        tables_->release(request.sequence);
    }
    for (const auto & [rank, request] : planner_.waiting()) {
        purge_if_private(request);
    }
    for (const auto & [id, kept] : kept_) {
        tables_->release(kept.sequence);
    }
}

int64_t Scheduler::submit(const ggml_paged_request & given) {
    const int64_t needed = int64_t{given.prompt_length} + given.max_tokens - 1; // the last token is never computed
    if (tables_->most_blocks_held(needed, batch_tokens_) > tables_->pool().blocks()) {
        fail(GGML_PAGED_TOO_LARGE, "a prompt of ", given.prompt_length, " tokens with max_tokens ", given.max_tokens,
             " needs ", needed, " tokens of KV but the pool holds ", tables_->pool().cells(),
             ": shorten the request or enlarge the pool");
    }
    require_within_limit(needed, Prefix::max_length, "the length of the prompt with its new tokens");
    Request request(given);
    request.text.tokens.reserve(needed + 1); // so that a commit cannot fail half way
    request.rank = {planner_.arrival(request.priority), next_id_};
    request.last_token_time = now_in_seconds();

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
    if (const auto kept = kept_.find(id); kept != kept_.end()) {
        release_sequence(kept->second.sequence);
        kept_.erase(kept);
        if (by_id_.count(id) == 0) {
            return;
        }
    }
    const Request & request = find(id);
    purge_if_private(request);
    if (request.is_running()) {
        release_sequence(request.sequence);
    }
    by_id_.erase(id);
    request.state == State::finished ? finished_.extract(request.rank) : planner_.remove(request);
}

void Scheduler::set_draft(int64_t id, const int32_t * tokens, int32_t count) {
    require_step(false, "set a draft");
    require_array(tokens, count, "the draft");
    Request & request = find(id);
    if (tables_->can_share() && request.state != State::finished) {
        std::vector<int32_t> guess = {request.text.tokens.back()};
        guess.insert(guess.end(), tokens, tokens + std::min(count, request.max_tokens - request.generated() - 1));
        request.guess = std::move(guess);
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
    tables_->prefixes().make_room(planner_.promised_blocks());
    if (step_.empty() && !planner_.waiting().empty()) {
        fail(GGML_PAGED_POOL_FULL, "request ", planner_.waiting().begin()->first.id, " cannot run, because sequences ",
             "that the scheduler did not start hold ", tables_->pool().used_blocks(), " blocks: release them");
    }
    step_start_ = now_in_seconds();
    return step_;
}

void Scheduler::add_chunk(const Planner::Grant & grant) {
    Request & request = *grant.request;
    if (request.cached_tokens < 0) {
        request.cached_tokens = request.computed;
        stats_.prompt_tokens += request.prompt_length;
        stats_.cached_tokens += request.computed;
    }
    const int32_t * tokens = grant.drafts > 0 ? request.guess.data() : &request.text.tokens[request.computed];
    step_.push_back({request.id(), request.sequence, request.computed, tokens, grant.tokens + grant.drafts,
                     grant.tokens == request.uncomputed(), grant.drafts});
}

void Scheduler::commit(const int32_t * sampled, int32_t count) {
    check_commit(sampled, count);
    const Stopwatch stopwatch(stats_.scheduling_seconds);
    const double now = now_in_seconds();
    planner_.count_step();
    stats_.step_seconds += now - step_start_;
    stats_.peak_running = std::max(stats_.peak_running, static_cast<int32_t>(planner_.running().size()));
    stats_.peak_used_blocks = std::max(stats_.peak_used_blocks, tables_->pool().used_blocks());

    int32_t tokens = 0;
    for (size_t i = 0; i < step_.size(); ++i) {
        advance(*planner_.grants()[i].request, step_[i], sampled, now);
        sampled += step_[i].samples ? 1 + step_[i].drafts : 0;
        tokens += step_[i].length;
    }
    // A recompute is a prefill, whose tokens are far cheaper than a lone one.
    if (Swap * swap = tables_->prefixes().swap(); swap != nullptr && planner_.is_prefilling()) {
        swap->note_token_seconds((now - step_start_) / tokens);
    }
    step_.clear();
}

void Scheduler::advance(Request & request, const ggml_paged_chunk & chunk, const int32_t * sampled, double now) {
    const int32_t known = chunk.length - chunk.drafts;
    const int32_t before = request.generated();
    request.computed += known;
    stats_.prefill_tokens += known - (chunk.samples && before > 0 ? 1 : 0);
    if (chunk.samples) {
        request.text.tokens.push_back(sampled[0]);
        for (int32_t i = 1; i <= chunk.drafts && sampled[i - 1] == request.guess[i] && !request.is_done(); ++i) {
            request.text.tokens.push_back(sampled[i]);
            ++request.computed;
            ++stats_.accepted_tokens;
        }
        stats_.drafted_tokens += chunk.drafts;
        stats_.generated_tokens += request.generated() - before;
        stats_.first_tokens += before == 0 ? 1 : 0;
        (before == 0 ? stats_.first_token_seconds : stats_.later_token_seconds) += now - request.last_token_time;
        request.last_token_time = now;
        request.guess.clear();
    }
    if (request.computed < chunk.position + chunk.length) {
        tables_->truncate(request.sequence, request.computed);
    }
    const int32_t block_size = tables_->pool().block_size();
    if (shares_ && chunk.position / block_size < request.computed / block_size) {
        try_or_skip([&] { tables_->prefixes().publish(request.sequence, request.text, request.computed); });
    }
    tables_->slide(request.sequence);
    if (chunk.samples && request.is_done()) {
        finish(request);
    }
}

void Scheduler::purge_if_private(const Request & request) {
    if (!request.share) {
        tables_->prefixes().purge(request.text, request.is_running() ? std::optional(request.sequence) : std::nullopt);
    }
}

void Scheduler::finish(Request & request) {
    purge_if_private(request);
    const auto keep = [&] { kept_.emplace(request.id(), Kept{request.text, request.sequence, request.computed}); };
    if (!request.keep || !shares_ || !try_or_skip(keep)) {
        release_sequence(request.sequence);
    }
    Planner::Queue::node_type node = planner_.remove(request);
    request.state = State::finished;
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
    return found != by_id_.end() && found->second->state != State::finished ? found->second : nullptr;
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
    taken_tokens_ = std::move(request.text.tokens);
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
