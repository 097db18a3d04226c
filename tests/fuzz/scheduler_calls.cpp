// Fuzzes the scheduler. Every request that is not aborted must end, with the tokens that it would get alone.
#include "calls.h"

#include <map>
#include <utility>

namespace {

// Returns the made-up model's next token.
int32_t token_after(const Tokens & history) {
    return static_cast<int32_t>(contents_of(history).back() >> 8 & 3);
}

class SchedulerCalls {
public:
    explicit SchedulerCalls(World & world) : world_(world), input_(world.input) {
        while (world_.scheduler == nullptr) {
            create(0);
        }
    }

    void run() {
        using S = SchedulerCalls;
        while (!input_.is_exhausted()) {
            const auto call = input_.one_of({&S::submit, &S::submit, &S::step, &S::step, &S::step, &S::step, &S::open,
                                             &S::compute, &S::cancel, &S::take, &S::abort, &S::draft, &S::stop_after,
                                             &S::meddle, &S::swap, &S::create});
            (this->*call)(input_.or_bad(static_cast<int32_t>(latest_) - input_.below(4)));
        }
        cancel(0);
        for (int32_t steps = 0; !requests_.empty(); ++steps) {
            CHECK(steps < 100000);
            step(0);
        }
        ggml_paged_scheduler_free(std::exchange(world_.scheduler, nullptr));
        CHECK_OK(ggml_paged_cache_append(world_.cache, 0, World::cells, nullptr, nullptr));
    }

private:
    struct Request {
        Tokens history; // the prompt, then max_tokens tokens of the right answer
        int32_t prompt_length;
        int32_t new_tokens;
    };

    ggml_paged_scheduler * scheduler() { return input_.or_null(world_.scheduler); }

    template <typename Call>
    bool succeeds(const Call & call) {
        return world_.attempt(call) == GGML_PAGED_OK;
    }

    void create(int64_t) {
        ggml_paged_scheduler_params params;
        ggml_paged_scheduler_defaults(&params, sizeof(params));
        params.batch_tokens = input_.or_bad(input_.one_of({16, 1, 3}));
        params.max_sequences = input_.or_bad(1 + input_.below(World::sequences));
        params.watermark = input_.one_of({0.0F, 0.2F, 1.0F, -1.0F, __builtin_nanf("")});
        params.ageing_steps = input_.or_bad(3);
        params.prefix_cache = !input_.one_in(6);
        params.target_tbt = input_.one_of({0.0, 0.0, 1e-12, -2.0}); // None of these makes the steps depend on time.
        ggml_paged_scheduler * made = nullptr;
        if (succeeds([&] { return ggml_paged_scheduler_create(world_.cache, &params, input_.or_null(&made)); })) {
            CHECK(std::exchange(world_.scheduler, made) == nullptr);
            own_sequences_ = params.max_sequences;
        }
    }

    void submit(int64_t parent) {
        Tokens history = some_tokens(input_);
        const int32_t stop = 3;
        ggml_paged_request request;
        ggml_paged_request_defaults(&request, sizeof(request));
        request.prompt = input_.or_null(history.data());
        request.prompt_length = input_.or_bad(static_cast<int32_t>(history.size()));
        request.max_tokens = input_.or_bad(1 + input_.below(24));
        request.stop_tokens = input_.or_null(&stop);
        request.stop_token_count = input_.or_bad(input_.below(2));
        request.priority = input_.or_bad(input_.below(3));
        request.share = !input_.one_in(6);
        request.keep = input_.one_in(3);
        request.parent = input_.one_in(2) ? parent : -1;
        if (!succeeds([&] { return ggml_paged_scheduler_submit(scheduler(), &request, input_.or_null(&latest_)); })) {
            return;
        }
        int32_t new_tokens = request.max_tokens;
        for (int32_t i = 1; i <= request.max_tokens; ++i) {
            history.push_back(token_after(history));
            new_tokens = request.stop_token_count > 0 && history.back() == stop ? std::min(new_tokens, i) : new_tokens;
        }
        requests_[latest_] = {history, request.prompt_length, new_tokens};
    }

    void step(int64_t) {
        open(0);
        compute(0);
        take(0);
    }

    void open(int64_t) {
        int32_t count = 0;
        const auto call = [&] { return ggml_paged_scheduler_next_step(scheduler(), input_.or_null(&count)); };
        if (world_.attempt(call, true) != GGML_PAGED_OK) {
            return;
        }
        CHECK(chunks_.empty());
        chunks_.resize(count);
        appended_ = 0;
        sampled_.clear();
        for (int32_t i = 0; i < count; ++i) {
            CHECK_OK(ggml_paged_scheduler_get_chunk(world_.scheduler, i, &chunks_[i], sizeof(chunks_[i])));
        }
        ggml_paged_chunk none;
        CHECK(!succeeds([&] { return ggml_paged_scheduler_get_chunk(scheduler(), count, &none, sizeof(none)); }));
    }

    // Appends the open step's chunks and commits. After a failure, the next call resumes at the chunk that failed.
    void compute(int64_t) {
        while (appended_ < chunks_.size() && compute(chunks_[appended_])) {
            ++appended_;
        }
        const int32_t count = input_.or_bad(static_cast<int32_t>(sampled_.size()));
        if (succeeds(
                [&] { return ggml_paged_scheduler_commit(scheduler(), input_.or_null(sampled_.data()), count); })) {
            CHECK(!chunks_.empty() && appended_ == chunks_.size());
            chunks_.clear();
        }
    }

    bool compute(const ggml_paged_chunk & chunk) {
        const Tokens & right = requests_.at(chunk.request).history;
        CHECK(std::equal(chunk.tokens, chunk.tokens + chunk.length - chunk.drafts, &right.at(chunk.position)));
        Tokens history(right.begin(), right.begin() + chunk.position);
        world_.check_reads(chunk.sequence, history);
        history.insert(history.end(), chunk.tokens, chunk.tokens + chunk.length);
        const ggml_paged_status status = world_.append(chunk.sequence, history, chunk.length);
        CHECK(status != GGML_PAGED_POOL_FULL && status != GGML_PAGED_OUT_OF_ORDER);
        for (int32_t i = chunk.drafts; status == GGML_PAGED_OK && chunk.samples && i >= 0; --i) {
            sampled_.push_back(token_after({history.begin(), history.end() - i}));
        }
        return status == GGML_PAGED_OK;
    }

    void cancel(int64_t) {
        if (succeeds([&] { return ggml_paged_scheduler_cancel_step(scheduler()); })) {
            CHECK(!chunks_.empty());
            chunks_.clear();
        }
    }

    void take(int64_t) {
        ggml_paged_result result{};
        bool found = false;
        const size_t size = input_.one_in(16) ? 0 : sizeof(result);
        succeeds([&] { return ggml_paged_scheduler_take_result(scheduler(), input_.or_null(&result), size, &found); });
        if (found) {
            const Request & request = requests_.at(result.request);
            CHECK(result.length == request.new_tokens);
            CHECK(std::equal(result.tokens, result.tokens + result.length, &request.history[request.prompt_length]));
            requests_.erase(result.request);
        }
    }

    void abort(int64_t id) {
        if (succeeds([&] { return ggml_paged_scheduler_abort(scheduler(), id); })) {
            requests_.erase(id);
        }
    }

    void draft(int64_t id) {
        const Tokens drafts = some_tokens(input_);
        const int32_t count = input_.or_negative(drafts.size());
        succeeds([&] { return ggml_paged_scheduler_set_draft(scheduler(), id, input_.or_null(drafts.data()), count); });
    }

    void stop_after(int64_t id) {
        const int32_t tokens = input_.or_bad(input_.below(12));
        if (succeeds([&] { return ggml_paged_scheduler_stop_after(scheduler(), id, tokens); })) {
            requests_.at(id).new_tokens = std::min(requests_.at(id).new_tokens, tokens);
        }
    }

    // Tries to change a sequence that the scheduler owns, which must fail.
    void meddle(int64_t) {
        const int32_t sequence = input_.below(own_sequences_);
        const Tokens tokens = some_tokens(input_);
        const ggml_paged_prefix prefix = prefix_of(tokens);
        ggml_paged_cache * cache = world_.cache;
        int32_t length = 0;
        CHECK(!succeeds([&] {
            switch (input_.below(5)) {
                case 0: return ggml_paged_cache_append(cache, sequence, chunks_.empty() ? 1 : 100, nullptr, nullptr);
                case 1: return ggml_paged_cache_fork(cache, 0, sequence);
                case 2: return ggml_paged_cache_truncate(cache, sequence, input_.below(3));
                case 3: return ggml_paged_cache_publish(cache, sequence, &prefix);
                default: return ggml_paged_cache_attach(cache, sequence, &prefix, &length);
            }
        }));
    }

    void swap(int64_t) { call_swap(world_); }

    World & world_;
    Input & input_;
    int32_t own_sequences_ = 0;
    int64_t latest_ = 0;
    std::map<int64_t, Request> requests_;

    // These describe the open step.
    std::vector<ggml_paged_chunk> chunks_;
    size_t appended_ = 0;
    Tokens sampled_;
};

} // namespace

void call_scheduler(World & world) {
    SchedulerCalls(world).run();
}
