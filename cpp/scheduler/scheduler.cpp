#include "cpp/scheduler/scheduler.h"

#include "cpp/common/arguments.h"

#include <algorithm>
#include <functional>
#include <numeric>

namespace ggml_paged {
namespace {

constexpr int32_t max_running = 1 << 16;

} // namespace

Scheduler::Scheduler(std::shared_ptr<Tables> tables, const ggml_paged_scheduler_params & params)
    : tables_(std::move(tables)), batch_tokens_(params.batch_tokens) {
    require_at_least(params.batch_tokens, 1, "batch_tokens");
    require_range(params.max_sequences, 1, max_running, "max_sequences");
    if (!(params.watermark >= 0 && params.watermark <= 1)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "watermark is ", params.watermark, " but must be from 0 to 1");
    }
    if (tables_->pool().used_slots() > 0) {
        fail(GGML_PAGED_EXISTS, "a scheduler needs an empty cache, but this one holds ", tables_->pool().used_slots(),
             " tokens");
    }
    watermark_blocks_ = static_cast<int32_t>(params.watermark * static_cast<float>(tables_->pool().blocks()));
    free_sequences_.resize(params.max_sequences);
    std::iota(free_sequences_.begin(), free_sequences_.end(), 0);
    step_.reserve(params.max_sequences);
}

Scheduler::~Scheduler() {
    for (const Request & request : running_) {
        tables_->release(request.sequence);
    }
}

int64_t Scheduler::submit(const ggml_paged_request & request) {
    require_array(request.prompt, request.prompt_length, "prompt");
    require_array(request.stop_tokens, request.stop_token_count, "stop_tokens");
    require_at_least(request.max_tokens, 1, "max_tokens");
    if (request.prompt_length == 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the prompt is empty: it needs at least one token");
    }
    // The last token sampled is never computed.
    const int64_t needed = int64_t{request.prompt_length} + request.max_tokens - 1;
    if (needed > tables_->pool().slots()) {
        fail(GGML_PAGED_TOO_LARGE, "a prompt of ", request.prompt_length, " tokens with max_tokens ",
             request.max_tokens, " needs ", needed, " tokens of KV but the pool holds ", tables_->pool().slots(),
             ": shorten the request or enlarge the pool");
    }

    Queue arrival(1);
    Request & queued = arrival.front();
    queued.id = next_id_;
    queued.tokens.reserve(needed + 1);
    queued.tokens.assign(request.prompt, request.prompt + request.prompt_length);
    queued.stop_tokens.assign(request.stop_tokens, request.stop_tokens + request.stop_token_count);
    queued.prompt_length = request.prompt_length;
    queued.max_tokens = request.max_tokens;
    by_id_.emplace(queued.id, arrival.begin());
    waiting_.splice(waiting_.end(), arrival);
    return next_id_++;
}

void Scheduler::abort(int64_t id) {
    require_step(false, "abort a request");
    const auto found = by_id_.find(id);
    if (found == by_id_.end()) {
        fail(GGML_PAGED_NOT_FOUND, "there is no request ", id);
    }
    const auto request = found->second;
    switch (request->state) {
        case State::waiting: waiting_.erase(request); break;
        case State::finished: finished_.erase(request); break;
        case State::running:
            release_sequence(*request);
            running_.erase(request);
            break;
    }
    by_id_.erase(found);
}

const Scheduler::Step & Scheduler::next_step() {
    require_step(false, "open a step");
    Budget budget{batch_tokens_};
    const int64_t earlier_preemptions = stats_.preemptions;
    continue_running(budget); // may preempt
    if (stats_.preemptions == earlier_preemptions) {
        admit_waiting(budget);
    }
    if (step_.empty() && !waiting_.empty()) {
        fail(GGML_PAGED_POOL_FULL, "request ", waiting_.front().id, " cannot run, because sequences that the ",
             "scheduler did not start hold ", tables_->pool().used_blocks(), " blocks: release them");
    }
    return step_;
}

void Scheduler::continue_running(Budget & budget) {
    for (auto request = running_.begin(); request != running_.end() && budget.tokens > 0; ++request) {
        while (blocks_for_chunk(*request, budget) > spare_blocks(budget)) {
            const bool is_youngest = std::next(request) == running_.end();
            preempt_youngest();
            if (is_youngest) {
                return;
            }
        }
        schedule(*request, budget);
    }
}

// Asks room for the whole prompt, though a step may compute only a chunk: a prefill that had to be preempted half way
// would be work thrown away. No earlier prompt is still owed blocks, or it would have used up the token budget.
void Scheduler::admit_waiting(Budget & budget) {
    while (!waiting_.empty() && budget.tokens > 0 && !free_sequences_.empty()) {
        Request & request = waiting_.front();
        const int32_t headroom = running_.empty() ? 0 : watermark_blocks_;
        if (tables_->pool().blocks_to_append(std::nullopt, request.uncomputed()) + headroom > spare_blocks(budget)) {
            return;
        }
        std::pop_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
        request.sequence = free_sequences_.back();
        free_sequences_.pop_back();
        request.state = State::running;
        running_.splice(running_.end(), waiting_, waiting_.begin());
        schedule(request, budget);
    }
}

int64_t Scheduler::spare_blocks(const Budget & budget) const {
    return tables_->pool().free_blocks() - budget.promised_blocks;
}

int64_t Scheduler::blocks_for_chunk(const Request & request, const Budget & budget) const {
    return tables_->pool().blocks_to_append(tables_->tail(request.sequence),
                                            std::min(request.uncomputed(), budget.tokens));
}

void Scheduler::schedule(const Request & request, Budget & budget) {
    const int32_t length = std::min(request.uncomputed(), budget.tokens);
    step_.push_back({request.id, request.sequence, request.computed, &request.tokens[request.computed], length,
                     length == request.uncomputed()});
    budget.promised_blocks += blocks_for_chunk(request, budget);
    budget.tokens -= length;
}

void Scheduler::preempt_youngest() {
    Request & request = running_.back();
    release_sequence(request);
    request.state = State::waiting;
    waiting_.splice(waiting_.begin(), running_, std::prev(running_.end()));
    ++stats_.preemptions;
}

void Scheduler::release_sequence(Request & request) {
    tables_->release(request.sequence);
    request.computed = 0;
    free_sequences_.push_back(request.sequence);
    std::push_heap(free_sequences_.begin(), free_sequences_.end(), std::greater<>());
}

void Scheduler::commit(const int32_t * sampled, int32_t count) {
    check_commit(sampled, count);
    ++stats_.steps;
    stats_.peak_running = std::max(stats_.peak_running, static_cast<int32_t>(running_.size()));
    stats_.peak_used_blocks = std::max(stats_.peak_used_blocks, tables_->pool().used_blocks());

    auto next = running_.begin();
    for (const ggml_paged_chunk & chunk : step_) {
        const auto request = next++;
        request->computed += chunk.length;
        const bool ends_on_new_token = chunk.samples && request->generated() > 0;
        stats_.prefill_tokens += chunk.length - (ends_on_new_token ? 1 : 0);
        if (!chunk.samples) {
            continue;
        }
        request->tokens.push_back(*sampled++);
        ++stats_.generated_tokens;
        if (request->stopped() || request->generated() == request->max_tokens) {
            release_sequence(*request);
            request->state = State::finished;
            finished_.splice(finished_.end(), running_, request);
        }
    }
    step_.clear();
}

void Scheduler::check_commit(const int32_t * sampled, int32_t count) const {
    require_step(true, "commit");
    require_array(sampled, count, "sampled");
    int32_t expected = 0;
    for (const ggml_paged_chunk & chunk : step_) {
        expected += chunk.samples ? 1 : 0;
        if (tables_->length(chunk.sequence) != chunk.position + chunk.length) {
            fail(GGML_PAGED_OUT_OF_ORDER, "sequence ", chunk.sequence, " holds ", tables_->length(chunk.sequence),
                 " tokens where the step expects ", chunk.position + chunk.length,
                 ": append each chunk once before the commit");
        }
    }
    if (count != expected) {
        fail(GGML_PAGED_INVALID_ARGUMENT, count, " tokens were given but ", expected, " chunks sample");
    }
}

void Scheduler::cancel_step() {
    require_step(true, "cancel a step");
    while (!running_.empty()) {
        preempt_youngest();
    }
    step_.clear();
}

std::optional<ggml_paged_result> Scheduler::take_result() {
    if (finished_.empty()) {
        return std::nullopt;
    }
    Request & request = finished_.front();
    ggml_paged_result result{};
    result.request = request.id;
    result.length = request.generated();
    result.finish_reason = request.stopped() ? GGML_PAGED_FINISH_STOP : GGML_PAGED_FINISH_LENGTH;
    taken_tokens_ = std::move(request.tokens);
    result.tokens = &taken_tokens_[request.prompt_length];
    by_id_.erase(request.id);
    finished_.pop_front();
    return result;
}

ggml_paged_scheduler_stats Scheduler::stats() const {
    ggml_paged_scheduler_stats stats = stats_;
    stats.waiting = static_cast<int32_t>(waiting_.size());
    stats.running = static_cast<int32_t>(running_.size());
    return stats;
}

void Scheduler::require_step(bool open, const char * action) const {
    if (step_.empty() == open) {
        fail(GGML_PAGED_OUT_OF_ORDER, "cannot ", action,
             open ? ": no step is open" : " while a step is open: commit or cancel it first");
    }
}

bool Scheduler::Request::stopped() const {
    return std::find(stop_tokens.begin(), stop_tokens.end(), tokens.back()) != stop_tokens.end();
}

} // namespace ggml_paged
