// A request as the scheduler sees it: its tokens, its settings, its rank and its progress.
#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/scheduler/drafts/acceptance.h"
#include "cpp/scheduler/drafts/drafter.h"
#include "cpp/scheduler/snapshot_plan.h"
#include "ggml_paged/scheduler.h"

#include <algorithm>
#include <utility>

namespace ggml_paged {

// The request with the lower rank runs first, and is preempted last. A higher priority counts as an earlier arrival, so
// that waiting long enough makes up for any priority.
struct Rank {
    int64_t arrival; // in steps
    int64_t id;

    bool operator<(const Rank & other) const { return std::pair(arrival, id) < std::pair(other.arrival, other.id); }
};

constexpr int32_t max_priority = 1000;

// Returns a random scope that no other request has, in this process or in a later one that opens the same store.
GGML_PAGED_API std::string private_scope();

// How far a request's KV has come. Only the KvManager changes it.
class KvProgress {
public:
    // The cache has the KV of this many of the request's tokens.
    int32_t computed() const { return computed_; }

    const SnapshotPlan & snapshots() const { return snapshots_; }

private:
    friend class KvManager;

    int32_t computed_ = 0;
    bool is_published_ = false; // The request's blocks and snapshots enter the index.
    SnapshotPlan snapshots_;
};

// A request's part in the plan. Only the Planner changes it.
class PlanStatus {
public:
    bool is_running() const { return is_running_; }

    // This is the first snapshot point that the request's latest chunk could reach.
    int32_t next_snapshot() const { return next_snapshot_; }

private:
    friend class Planner;

    bool is_running_ = false;
    bool has_grant_ = false; // The request is in the step that was planned last.
    int32_t next_snapshot_ = 0;
};

// The request's SequenceOwner sets `sequence`. Apart from that, `kv` and `plan`, the fields belong to the scheduler
// that made the request.
struct Request {
    Request() = default;

    // Copies the C API's struct, and throws if it is invalid.
    explicit Request(const ggml_paged_request & given);

    int64_t id() const { return rank.id; }
    int32_t length() const { return prefix.length(); }
    int32_t computed() const { return kv.computed(); }
    int32_t uncomputed() const { return length() - computed(); }
    int32_t generated() const { return length() - prompt_length; }
    int32_t reusable() const { return std::min(max_reuse, length() - 1); } // The last token must give logits.
    bool is_running() const { return plan.is_running(); }
    bool is_decoding() const { return uncomputed() <= pending_tokens; }
    bool is_done() const { return generated() == max_tokens || stopped(); }
    bool has_planned_drafts() const { return drafter || acceptance; }

    // True if the request has generated a stop token, or has reached the length given to Scheduler::stop_after.
    bool stopped() const;

    Prefix prefix; // the prompt, then the generated tokens
    std::vector<int32_t> stop_tokens;
    int32_t prompt_length = 0;
    int32_t max_tokens = 0;
    int32_t priority = 0;
    int64_t parent = -1;
    bool keep = false;
    bool share = true;         // If false, only this request can reuse its cached blocks, after a preemption.
    bool stops_at_max = false; // Scheduler::stop_after has set max_tokens, so reaching it counts as a stop.

    // While a request with a token budget decodes, the target for the time between tokens limits each step's prefill.
    bool has_token_budget = true;

    // These serve a prompt whose tokens need logits: a reused token has none, and a batch has room for only so many.
    int32_t max_reuse = INT32_MAX;
    int32_t max_chunk = INT32_MAX;

    // False if the prompt must be computed in one step, as for a pooled embedding.
    bool can_split = true;

    MessageStarts message_starts;

    // llama-server has a checkpoint a micro-batch before the one near a prompt's end, for an edit close to that end.
    int32_t micro_batch_tokens = 512;

    // The planner chooses the number of drafts if the request has a drafter, or an acceptance for its owner's draft
    // model. With neither, all of the owner's drafts that fit are taken.
    std::optional<Drafter> drafter;
    std::optional<Acceptance> acceptance;

    Rank rank{};
    int32_t sequence = 0;             // The request has this sequence while it runs.
    int32_t pending_tokens = 0;       // This many last tokens were sampled or drafted, and have never been computed.
    int32_t cached_tokens = -1;       // The request reused this many tokens when it first ran. It is -1 until then.
    std::vector<int32_t> draft_chunk; // This has the last token and its drafts, until the next token is sampled.
    double last_token_time = 0;       // Until the first token, this is the time of submission, in seconds.

    KvProgress kv;
    PlanStatus plan;
};

} // namespace ggml_paged
