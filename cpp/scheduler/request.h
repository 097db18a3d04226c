#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "ggml_paged/scheduler.h"

#include <utility>

namespace ggml_paged {

// Lower runs first. A priority counts as having arrived that much earlier, so waiting makes up for any priority.
struct Rank {
    int64_t arrival;
    int64_t id;

    bool operator<(const Rank & other) const { return std::pair(arrival, id) < std::pair(other.arrival, other.id); }
};

constexpr int32_t max_priority = 1000;

// One that no other request has, in this process or a later one that opens the same store.
GGML_PAGED_API std::string private_scope();

struct Request {
    enum class State : uint8_t { waiting, running, finished };

    Request() = default;

    // Throws on a bad one.
    explicit Request(const ggml_paged_request & given);

    int64_t id() const { return rank.id; }
    int32_t length() const { return text.length(); }
    int32_t uncomputed() const { return length() - computed; }
    int32_t generated() const { return length() - prompt_length; }
    bool is_running() const { return state == State::running; }
    bool stopped() const;
    bool is_done() const { return generated() == max_tokens || stopped(); }

    Prefix text; // the prompt, then the new tokens
    std::vector<int32_t> stop_tokens;
    int32_t prompt_length = 0;
    int32_t max_tokens = 0;
    int32_t priority = 0;
    int64_t parent = -1;
    bool keep = false;
    bool share = true;         // if not, it publishes in a scope of its own, only to resume after a preemption
    bool stops_at_max = false; // the runtime has asked for that end

    Rank rank{};
    State state = State::waiting;
    int32_t sequence = 0;       // while running
    int32_t computed = 0;       // tokens whose KV is in the cache
    int32_t cached_tokens = -1; // at the first admission
    std::vector<int32_t> guess; // the last token and the drafts after it, for the next step alone
    double last_token_time = 0; // or that of its submission
};

} // namespace ggml_paged
