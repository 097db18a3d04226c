// What our side needs of llama-server. A slot's number is its sequence. hooks/ggml-paged-slots.h is the other side.
#pragma once

#include <ggml-paged-options.h>

#include <string>
#include <vector>

struct llama_context;

namespace ggml_paged {

// Who may reuse some KV.
struct Scope {
    std::string adapters;
    std::string salt;
    bool shares = true; // cache_prompt

    bool operator==(const Scope & other) const {
        return adapters == other.adapters && salt == other.salt && shares == other.shares;
    }
};

class Slots {
public:
    enum class Phase : uint8_t {
        idle,
        awaits_parent, // one of a request's `n` answers, until the first has the prompt
        seated,        // the server has not looked at its prompt yet
        prompt,
        generating,
    };

    struct Status {
        Phase phase;
        int task;        // -1 when idle
        int32_t held;    // the tokens whose KV the server believes to be there
        int32_t pending; // those that it has chosen since
        bool shifts;     // its context, before its next token
        int64_t last_used;
    };

    struct Order {
        // None for a task that we leave alone: the server is about to refuse it, or it decodes by itself.
        std::vector<int32_t> prompt;
        Scope scope;
        RequestOptions options;
        int parent; // the task whose prompt it forks from, or -1
    };

    Slots() = default;
    Slots(const Slots &) = delete;
    Slots & operator=(const Slots &) = delete;
    virtual ~Slots() = default;

    virtual int32_t count() const = 0;

    // The model's, then the draft's if there is one.
    virtual std::vector<llama_context *> contexts() const = 0;

    virtual Status status(int32_t slot) const = 0;
    virtual Order order(int32_t slot) const = 0;

    // A held token, or else the first that is pending.
    virtual int32_t token(int32_t slot, int32_t index) const = 0;

    virtual int32_t most_drafts(int32_t slot) const = 0;

    // Whether any cut of its prompt into steps will do.
    virtual bool can_split(int32_t slot) const = 0;
    virtual bool batch_together(int32_t slot, int32_t other) const = 0;
    virtual void set_budget(int32_t slot, const SlotBudget & turn) = 0;

    // Has the batch compute held tokens again.
    virtual void add_to_batch(int32_t slot, int32_t first, int32_t count) = 0;

    // Tells the server that the slot holds just the first tokens of its prompt.
    virtual void set_held(int32_t slot, int32_t count) = 0;
    virtual void clear(int32_t slot) = 0;

    // Ends its task with an error.
    virtual void fail(int32_t slot, const std::string & message) = 0;

    // What `from` holds of the prompt of `to`.
    virtual int32_t common_length(int32_t from, int32_t to) const = 0;

    // Of its first `tokens`, those after which every layer could go on: a window or a recurrent state may have passed.
    virtual int32_t resumable_length(int32_t from, int32_t tokens) const = 0;

    // Drops those of its checkpoints that the server would wrongly take to be enough to go on after `tokens`.
    virtual void drop_unsound_checkpoints(int32_t slot, int32_t tokens) = 0;

    // All its KV and checkpoints. The server then keeps what it can use.
    virtual void copy(int32_t from, int32_t to, int32_t tokens) = 0;

    // The server's own prompt cache, in host memory.
    struct Stashed {
        int32_t common = 0;
        int32_t length = 0;
    };
    virtual void stash(int32_t slot) = 0;
    virtual Stashed best_stashed(int32_t slot) const = 0;
    virtual void load_stashed(int32_t slot) = 0;
};

} // namespace ggml_paged
