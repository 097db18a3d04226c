// A stand-in for llama-server's slots, to test the policy in cpp/server with no HTTP and one step at a time. It builds
// batches as the server does and computes them on the tiny model, but its answers are made-up tokens.
#pragma once

#include "cpp/server/dispatcher.h"
#include "tests/llama/contexts.h"

#include <map>
#include <optional>
#include <stdexcept>

namespace ggml_paged {

// An inference task, and what has become of it.
struct Job {
    std::vector<int32_t> prompt;
    int32_t max_tokens = 1;
    RequestOptions options;
    std::optional<int32_t> slot; // It is asked for, or else set at the launch.
    int32_t slots_needed = 1;
    bool is_first_prompt = true;
    bool fails_to_launch = false;
    int32_t min_shifted_run = 0; // This affects only the choice of a slot, because this server shifts nothing.
    int kind = 0;                // Jobs of different kinds cannot be in one batch.

    bool shares = true;
    int32_t cached_tokens = 0;
    std::vector<int32_t> answer;
    std::vector<float> last_logits;
    int error_status = 0;

    bool is_done() const { return static_cast<int32_t>(answer.size()) == max_tokens; }
};

class FakeServer final : public Slots {
public:
    std::map<int, Job> jobs; // [task id]
    std::vector<int> ran;    // These are the ids of inference tasks and slot actions, in the order of their start.
    Context context{true};
    std::unique_ptr<Dispatcher> dispatcher;

    FakeServer(int32_t slots, const ServerSetup & setup) : slots_(slots) { wake(setup); }
    ~FakeServer() override { dispatcher.reset(); }

    // As llama-server does after a sleep, this makes a new dispatcher.
    void wake(ServerSetup setup) {
        dispatcher.reset();
        setup.slots = count();
        setup.slot_tokens = static_cast<int32_t>(llama_n_ctx(context.get()));
        setup.contexts = {context.get()};
        setup.stats = &stats_;
        setup.owners = &owners_;
        dispatcher = std::make_unique<Dispatcher>(*this, setup);
    }

    int submit(const Job & job) {
        PendingTask task;
        task.kind = PendingTask::Kind::inference;
        task.slot = job.slot;
        task.prompt_tokens = static_cast<int32_t>(job.prompt.size());
        task.slots_needed = job.slots_needed;
        task.is_divisible = true;
        task.is_first_prompt = job.is_first_prompt;
        task.options = job.options;
        task.min_shifted_run = job.min_shifted_run;
        task.prompt.tokens = job.prompt;
        jobs[next_id_] = job;
        return submit(task);
    }

    int submit(PendingTask task) {
        task.id = next_id_++;
        run(task);
        return task.id;
    }

    void step() {
        dispatcher->before_step();
        batch_.clear();
        dispatcher->scheduler().start_batch();
        std::map<int32_t, size_t> rows_to_sample; // [slot]
        for (int32_t id = 0; id < count(); ++id) {
            if (slots_[id].phase != Phase::idle && !slots_[id].budget.waits && add_next_tokens(id)) {
                rows_to_sample[id] = batch_.size() - 1;
            }
        }
        const std::vector<float> logits = batch_.empty() ? std::vector<float>() : context.decode(batch_);
        CHECK(logits.size() == batch_.size() * vocabulary_size()); // The policy has promised that the batch fits.
        for (const auto & [id, row] : rows_to_sample) {
            const float * first = &logits[row * vocabulary_size()];
            job_in(id).last_logits.assign(first, first + vocabulary_size());
            sample(id);
        }
        ++steps_;
    }

    void run_until_idle() {
        const auto is_busy = [](const Slot & slot) { return slot.phase != Phase::idle; };
        while (dispatcher->held_tasks() > 0 || std::any_of(slots_.begin(), slots_.end(), is_busy)) {
            CHECK(steps_ < 2000);
            step();
        }
        step();
    }

    void run(const PendingTask & task) override {
        if (dispatcher->intercepts(task, false)) {
            dispatcher->hold(task);
        } else if (task.kind == PendingTask::Kind::inference) {
            launch(task);
        } else if (task.is_slot_action()) {
            ran.push_back(task.id);
        }
    }

    int32_t count() const { return static_cast<int32_t>(slots_.size()); }
    Scope scope(const PendingTask & task) const override { return {"", task.options.salt, true}; }
    int32_t common_prefix(int32_t id, const PendingTask & task) const override { return common(id, jobs.at(task.id)); }
    Prefix held(int32_t id) const override { return {slots_[id].tokens, "", {}}; }
    void apply_adapters(int32_t) override {}
    int32_t max_drafts(int32_t) const override { return 0; }
    bool can_batch_together(int32_t id, int32_t other) const override {
        return jobs.at(slots_[id].task).kind == jobs.at(slots_[other].task).kind;
    }
    void set_budget(int32_t id, const SlotBudget & budget) override { slots_[id].budget = budget; }
    void fail(int32_t, const std::string & message) override { check_that(false, message.c_str(), __FILE__, __LINE__); }
    PromptCounts prompt_counts() const override { return prompt_counts_; }
    std::vector<Checkpoint> checkpoints(int32_t) const override { return {}; }

    // Only a job's first answer is computed here, so the rest becomes a copy of the job.
    PendingTask divide(PendingTask & task, int32_t answers) override {
        PendingTask rest = task;
        rest.id = next_id_++;
        rest.slots_needed -= answers;
        task.slots_needed = answers;
        jobs[rest.id] = jobs.at(task.id);
        return rest;
    }

    void refuse(int task, const std::string &, bool is_temporary) override {
        jobs[task].error_status = is_temporary ? 503 : 500;
    }

    Status status(int32_t id) const override {
        const Slot & slot = slots_[id];
        return {slot.phase, slot.task,     length(id), length(id), slot.phase == Phase::decode ? 1 : 0,
                false,      slot.last_used};
    }

    SlotTask task(int32_t id) const override {
        const Job & job = jobs.at(slots_[id].task);
        return {{job.prompt, "", {}}, {"", job.options.salt, job.shares}, job.options};
    }

    int32_t token(int32_t id, int32_t index) const override {
        return index < length(id) ? slots_[id].tokens[index] : slots_[id].sampled;
    }

    void add_to_batch(int32_t id, int32_t first, int32_t count) override {
        for (int32_t i = first; i < first + count; ++i) {
            batch_.push_back({token(id, i), i, {id}});
        }
    }

    void set_kv_tokens(int32_t id, int32_t count) override {
        slots_[id].tokens.resize(count);
        if (count > 0) {
            std::copy_n(job_in(id).prompt.begin(), count, slots_[id].tokens.begin());
        }
    }

private:
    struct Slot {
        Phase phase = Phase::idle;
        int task = -1;
        std::vector<int32_t> tokens;
        int32_t sampled = 0;
        SlotBudget budget;
        int64_t last_used = -1;
    };

    Job & job_in(int32_t id) { return jobs.at(slots_[id].task); }
    int32_t length(int32_t id) const { return static_cast<int32_t>(slots_[id].tokens.size()); }

    int32_t common(int32_t id, const Job & job) const {
        const std::vector<int32_t> & tokens = slots_[id].tokens;
        const auto differs = std::mismatch(tokens.begin(), tokens.end(), job.prompt.begin(), job.prompt.end()).first;
        return static_cast<int32_t>(differs - tokens.begin());
    }

    void launch(const PendingTask & task) {
        Job & job = jobs.at(task.id);
        if (job.fails_to_launch) {
            throw std::runtime_error("this task cannot be launched");
        }
        job.slot = task.slot;
        job.options = task.options;
        job.shares = task.allows_sharing;
        Slot & slot = slots_.at(task.slot.value_or(-1));
        CHECK(slot.phase == Phase::idle);
        slot.phase = Phase::started;
        slot.task = task.id;
        ran.push_back(task.id);
    }

    // Returns true if the last of the added tokens is to be sampled from.
    bool add_next_tokens(int32_t id) {
        Slot & slot = slots_[id];
        Job & job = job_in(id);
        const auto prompt_tokens = static_cast<int32_t>(job.prompt.size());
        if (slot.phase == Phase::started) {
            dispatcher->scheduler().before_prompt(id);
            job.cached_tokens = job.shares ? std::min(common(id, job), prompt_tokens - 1) : 0;
            prompt_counts_.cached_tokens += job.cached_tokens;
            prompt_counts_.prefilled_tokens += prompt_tokens - job.cached_tokens;
            slot.tokens.resize(job.cached_tokens);
            llama_memory_seq_rm(context.memory(), id, job.cached_tokens, -1);
            slot.phase = Phase::prefill;
        }
        const int32_t first = length(id);
        if (slot.phase == Phase::decode) {
            slot.tokens.push_back(slot.sampled);
        } else {
            set_kv_tokens(id, first + std::min(prompt_tokens - first, slot.budget.prompt_tokens));
        }
        add_to_batch(id, first, length(id) - first);
        return length(id) >= prompt_tokens;
    }

    void sample(int32_t id) {
        Slot & slot = slots_[id];
        Job & job = job_in(id);
        slot.sampled = (slot.tokens.back() * 7 + length(id)) % 256;
        slot.phase = job.answer.size() + 1 == static_cast<size_t>(job.max_tokens) ? Phase::idle : Phase::decode;
        slot.task = slot.phase == Phase::idle ? -1 : slot.task;
        slot.last_used = steps_;
        job.answer.push_back(slot.sampled);
    }

    std::vector<Slot> slots_;
    std::vector<Token> batch_;
    ServerStats stats_;
    PromptCounts prompt_counts_{};
    std::vector<SlotOwner> owners_;
    int next_id_ = 0;
    int64_t steps_ = 0;
};

} // namespace ggml_paged
