// Chooses where a request takes snapshots, and forecasts where later prompts will leave its text.
#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/cache/prefix/snapshot_ranking.h"

namespace ggml_paged {

// These are the positions at which a chat's messages start, in order. The last answer is the one still to be generated.
// All are empty for a prompt that is not known to be a chat.
struct MessageStarts {
    std::vector<int32_t> all;
    std::vector<int32_t> users;
    std::vector<int32_t> answers;
};

struct Request;

class SnapshotPlan {
public:
    // A prompt that is sent again needs its last token computed, and chat templates rewrite the few tokens that open an
    // answer. So a snapshot lies this far before a prompt's end, as one of llama-server's own checkpoints does.
    static constexpr int32_t near_end = 4;

    // This plan has no forecast, and its chunks end at the given points.
    explicit SnapshotPlan(std::vector<int32_t> points = {}) : points_(std::move(points)) {}

    // `request` has just started. The index knows its prompt up to `branch_point`. A model that has no state takes a
    // snapshot only after an image.
    SnapshotPlan(const Request & request, int32_t branch_point, bool has_state);

    // A chunk ends at each of these points, so that a snapshot can be taken there.
    const std::vector<int32_t> & points() const { return points_; }

    // True if a chunk also ends where a waiting request's prompt branches off.
    bool covers_branches() const { return covers_branches_; }

    // These return the forecast for a snapshot in the middle of a request, and for one as the request stops or ends.
    Forecast forecast_at(int32_t length) const;
    Forecast forecast_at_end(int32_t length) const;

private:
    void take(const Request & request, int32_t point, int32_t gain);
    void expect(int32_t length, double chance) { forecast_.points.push_back({length, chance}); }
    void plan_chat(const Request & request);
    void space_out(const Request & request);

    std::vector<int32_t> points_;
    Forecast forecast_;
    int32_t shared_point_ = 0; // Another prompt has left this one here.
    double answer_chance_ = 1; // This is the chance that the next prompt has the answer as it was generated.
    bool covers_branches_ = false;
};

} // namespace ggml_paged
