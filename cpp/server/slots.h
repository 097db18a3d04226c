// The interface through which the policy reads and drives llama-server. hooks/ggml-paged-slots.h implements it for the
// real server, and tests/server/fake_server.h for tests. A slot's number is also its llama_seq_id.
#pragma once

#include "cpp/server/drafters.h"
#include "cpp/server/metrics.h"
#include "cpp/server/tasks.h"

#include <array>
#include <functional>
#include <map>

struct llama_context;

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
        int32_t pending_tokens; // The server has sampled or drafted this many more.
        bool will_shift;        // The server will shift the slot's context before the next token.
        int64_t last_used;
    };

    // A copy of a slot's sliding-window or recurrent state, which the server took after `tokens` of the prompt.
    struct Checkpoint {
        int32_t min_position;
        int32_t max_position;
        int64_t tokens;
        std::array<std::pair<const uint8_t *, size_t>, 2> states; // [context]: the saved bytes, and their number
    };

    // A context shift keeps a slot's first tokens, drops the next ones, and moves the rest up.
    struct ContextShift {
        int32_t kept;
        int32_t dropped;
    };

    // [slot] The last prefix that the slot published, and its scope.
    using PublishedPrefixes = std::map<int32_t, std::pair<Scope, Prefix>>;

    struct PromptCounts {
        int64_t prefilled_tokens;
        int64_t cached_tokens;
    };

    Slots() = default;
    Slots(const Slots &) = delete;
    Slots & operator=(const Slots &) = delete;
    virtual ~Slots() = default;

    virtual int32_t count() const = 0;

    // Returns the model's context, and then the draft model's if there is one.
    virtual std::vector<llama_context *> contexts() const = 0;

    // Returns null unless the server drafts tokens, with or without a draft model.
    virtual Drafters * drafters() const = 0;

    // Makes the server trust that a slot can resume after whatever tokens set_kv_tokens gives it. The server goes on
    // taking checkpoints only if `keeps_checkpoints`, and never loads one by itself.
    virtual void take_over_reuse(bool keeps_checkpoints) = 0;

    // These functions handle tasks that have no slot yet.

    virtual Scope scope(const PendingTask & task) const = 0;

    // Returns how many of the first tokens that the slot holds are also those of the task's prompt.
    virtual int32_t common_prefix(int32_t slot, const PendingTask & task) const = 0;

    // Leaves a divisible task with only its first `answers`, and returns a task for its other answers.
    virtual PendingTask divide(PendingTask & task, int32_t answers) = 0;

    // Gives a held task back to llama-server, which offers it to Dispatcher::intercepts again.
    virtual void run(const PendingTask & task) = 0;

    // Returns a function that makes an idle server take a step. Any thread may call it, even after this object is gone.
    virtual std::function<void()> waker() = 0;

    // Answers a task's client with status 503 if `is_temporary`, and otherwise with 500.
    virtual void refuse(int task, const std::string & message, bool is_temporary) = 0;

    // These functions read a slot.

    virtual Status status(int32_t slot) const = 0;
    virtual SlotTask task(int32_t slot) const = 0;
    virtual int32_t context_size(int32_t slot) const = 0;

    // Returns the shift that Status::will_shift announces.
    virtual ContextShift context_shift(int32_t slot) const = 0;

    // Returns Scope::adapters for the slot's last task, or for the server's own adapters if the slot has had no task.
    virtual std::string adapters(int32_t slot) const = 0;

    // Returns the slot's token at `index`, or the last sampled token if `index` is `kv_tokens` or more.
    virtual int32_t token(int32_t slot, int32_t index) const = 0;

    // Returns the position that follows the slot's first `tokens`. With images under M-RoPE the two numbers differ.
    virtual int32_t position_after(int32_t slot, int32_t tokens) const = 0;

    // Returns the tokens and images that the slot holds, with no scope.
    virtual Prefix held(int32_t slot) const = 0;

    // Returns how many of the first tokens that the slot holds have the KV that its prompt needs.
    virtual int32_t reusable_prefix(int32_t slot) const = 0;

    // A drafter such as MTP keeps a few bytes for each slot, besides its context's memory.
    virtual std::string drafter_state(int32_t slot) const = 0;
    virtual void set_drafter_state(int32_t slot, const std::string & bytes) = 0;

    virtual int32_t max_drafts(int32_t slot) const = 0;

    // True if the slot's prompt may be prefilled in chunks of any size.
    virtual bool can_split(int32_t slot) const = 0;
    virtual bool can_batch_together(int32_t slot, int32_t other) const = 0;

    // These functions change a slot.

    // Lets the slot's task share batches with tasks that have other adapters, if its own adapters allow that. If they
    // do, this also takes off the context any adapters that the server has set for an earlier batch.
    virtual void apply_adapters(int32_t slot) = 0;

    virtual void set_budget(int32_t slot, const SlotBudget & budget) = 0;

    // Adds some of the slot's `kv_tokens` to the batch, to recompute KV that a preemption has dropped.
    virtual void add_to_batch(int32_t slot, int32_t first, int32_t count) = 0;

    // Tells the server that the cache holds just the first `count` tokens of the slot's prompt.
    virtual void set_kv_tokens(int32_t slot, int32_t count) = 0;

    // Makes the server forget the slot's tokens and checkpoints. The KV cache is not touched.
    virtual void clear(int32_t slot) = 0;

    // These end the task of one slot, or of every slot, with an error.
    virtual void fail(int32_t slot, const std::string & message) = 0;
    virtual void fail_all(const std::string & message) = 0;

    // These functions reach the server's checkpoints and its prompt cache.

    virtual std::vector<Checkpoint> checkpoints(int32_t slot) const = 0;
    virtual void drop_checkpoints(int32_t slot, const std::function<bool(const Checkpoint &)> & should_drop) = 0;

    virtual std::vector<CachedPrompt> cached_prompts(int32_t slot) const = 0;
    virtual void save_to_prompt_cache(int32_t slot) = 0;

    // Replaces the slot's KV with the entry that the server finds best for its prompt, or with nothing.
    virtual void load_from_prompt_cache(int32_t slot) = 0;

    virtual PromptCounts prompt_counts() const = 0;

    // The server keeps these while it sleeps, when the model is unloaded and the policy's objects are destroyed.
    virtual ServerStats & persistent_stats() = 0;
    virtual PublishedPrefixes & persistent_prefixes() = 0;
};

} // namespace ggml_paged
