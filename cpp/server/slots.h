// The interface through which the policy reads and drives llama-server. hooks/ggml-paged-slots.h implements it for the
// real server, and tests/server/fake_server.h for tests. A slot's number is also its llama_seq_id.
#pragma once

#include "cpp/server/tasks.h"

namespace ggml_paged {

class Slots {
public:
    enum class Phase : uint8_t {
        idle,
        awaits_parent, // The slot has one of a request's `n` answers, and the first of them is computing the prompt.
        started,       // The slot has a task, but the server has not looked at its prompt yet.
        prefill,
        decode,
    };

    struct Status {
        Phase phase;
        int task;               // This is -1 for an idle slot.
        int32_t kv_tokens;      // The server believes that the KV of this many tokens is in the cache.
        int32_t next_position;  // This position follows those tokens. With images under M-RoPE the two numbers differ.
        int32_t pending_tokens; // The server has sampled or drafted this many more.
        bool will_shift;        // The server will shift the slot's context before the next token.
        int64_t last_used;
    };

    using Checkpoint = PromptCheckpoint;

    struct PromptCounts {
        int64_t prefilled_tokens;
        int64_t cached_tokens;
    };

    Slots() = default;
    Slots(const Slots &) = delete;
    Slots & operator=(const Slots &) = delete;
    virtual ~Slots() = default;

    // These functions handle tasks that have no slot yet.

    // For the restore of a slot, this returns the scope of a file that names none.
    virtual Scope scope(const PendingTask & task) const = 0;

    // Returns how many of the first tokens that the slot holds are also those of the task's prompt.
    virtual int32_t common_prefix(int32_t slot, const PendingTask & task) const = 0;

    // Leaves a divisible task with only its first `answers`, and returns a task for its other answers.
    virtual PendingTask divide(PendingTask & task, int32_t answers) = 0;

    // Gives a held task back to llama-server, which offers it to Dispatcher::intercepts again.
    virtual void run(const PendingTask & task) = 0;

    // Answers a task's client with status 503 if `is_temporary`, and otherwise with 500.
    virtual void refuse(int task, const std::string & message, bool is_temporary) = 0;

    // These functions read a slot.

    virtual Status status(int32_t slot) const = 0;
    virtual SlotTask task(int32_t slot) const = 0;

    // Returns the slot's token at `index`, or the last sampled token if `index` is `kv_tokens` or more.
    virtual int32_t token(int32_t slot, int32_t index) const = 0;

    // Returns the tokens and images that the slot holds, with no scope.
    virtual Prefix held(int32_t slot) const = 0;

    virtual std::vector<Checkpoint> checkpoints(int32_t slot) const = 0;
    virtual int32_t max_drafts(int32_t slot) const = 0;
    virtual bool can_batch_together(int32_t slot, int32_t other) const = 0;

    // These functions change a slot.

    // Lets the slot's task share batches with tasks that have other adapters, if its own adapters allow that. If they
    // do, this also takes off the context any adapters that the server has set for an earlier batch.
    virtual void apply_adapters(int32_t slot) = 0;

    virtual void set_budget(int32_t slot, const SlotBudget & budget) = 0;

    // Adds some of the slot's `kv_tokens` to the batch, to recompute KV that a preemption has dropped.
    virtual void add_to_batch(int32_t slot, int32_t first, int32_t count) = 0;

    // Tells the server that the cache holds just the first `count` tokens of the slot's prompt, and that decoding can
    // resume there. The server forgets its checkpoints of later tokens. An idle slot's `count` must be 0.
    virtual void set_kv_tokens(int32_t slot, int32_t count) = 0;

    // Ends the slot's task, if it has one, with an error.
    virtual void fail(int32_t slot, const std::string & message) = 0;

    virtual PromptCounts prompt_counts() const = 0;
};

} // namespace ggml_paged
