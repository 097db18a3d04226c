#include "cpp/scheduler/snapshot_plan.h"

#include "cpp/scheduler/request.h"

#include <algorithm>

namespace ggml_paged {
namespace {

// Most points are worth a snapshot only if it would save this many tokens.
constexpr int32_t min_gain = 16;

// A long prefill leaves about this many snapshots, but no closer together than `min_spacing`.
constexpr int32_t spaced_snapshots = 8;
constexpr int32_t min_spacing = 2048;

// llama-server has checkpoints at messages of the user that are further apart than this. Those get a snapshot too.
constexpr int32_t stock_spacing = 8192;

// These are chances, as in Forecast.
constexpr double certain = 1;
constexpr double likely = 0.3;
constexpr double possible = 0.1;
constexpr double rare = 0.05;

} // namespace

// Each snapshot costs a copy and may cost a step, so they are taken only where a later request may resume. The end of
// an answer and a preemption get a snapshot too, and cost no step.
SnapshotPlan::SnapshotPlan(const Request & request, int32_t branch_point, bool has_state)
    : covers_branches_(has_state) {
    // An image seldom ends with a block, and a hit that ended inside it would have to encode it again.
    if (!request.prefix.input_ends.empty()) {
        take(request, request.prefix.input_ends.back(), 1);
        expect(request.prefix.input_ends.back(), likely);
    }
    if (!has_state) {
        return;
    }
    take(request, request.prompt_length - near_end, 1);
    take(request, request.prompt_length - near_end - request.micro_batch_tokens, min_gain);
    take(request, branch_point, min_gain);
    expect(request.computed(), possible); // The request may be an aside, after which its chat goes on from there.
    const MessageStarts & messages = request.message_starts;
    shared_point_ = messages.answers.empty() || branch_point <= messages.answers.front() ? branch_point : 0;
    if (messages.users.empty()) {
        expect(request.prompt_length - near_end, certain);
    } else {
        plan_chat(request);
    }
    space_out(request);
}

void SnapshotPlan::take(const Request & request, int32_t point, int32_t gain) {
    const auto place = std::lower_bound(points_.begin(), points_.end(), point);
    if (point - request.computed() >= gain && point <= request.prompt_length && !request.prefix.splits_input(point)) {
        points_.insert(place, point);
    }
}

// The template of a thinking model drops the reasoning of all answers before the user's last message, and some clients
// never send reasoning back. A later prompt then differs a few tokens after the start of an answer.
void SnapshotPlan::plan_chat(const Request & request) {
    const auto & [all, users, answers] = request.message_starts;
    const auto expect_rewriting = [&](int32_t answer, double chance) {
        if (request.prompt_length - answer > 2 * near_end) { // Else the snapshot near the prompt's end serves.
            take(request, answer, 1);
        }
        expect(std::min(answer + near_end, request.prompt_length), chance);
    };
    const bool is_new_chat = answers.size() < 2;
    take(request, users.front(), min_gain);
    expect(users.front(), is_new_chat ? certain : rare); // Other chats have the same system prompt.
    take(request, users.back(), min_gain);
    expect(users.back(), rare);
    expect(request.prompt_length - near_end, rare);
    if (const auto turn = std::upper_bound(answers.begin(), answers.end(), users.back()); turn != answers.end()) {
        expect_rewriting(*turn, possible);
    }

    // A request that has to compute an earlier answer did not get it back as it was generated.
    const bool rewrites = !is_new_chat && request.computed() <= answers[answers.size() - 2] + near_end;
    if (rewrites && request.computed() >= answers.front() - near_end) {
        forecast_.rewritten_from = request.computed();
    }
    answer_chance_ = rewrites || is_new_chat ? likely : certain;
    const bool opens_answer = !answers.empty() && answers.back() == all.back();
    expect_rewriting(opens_answer ? answers.back() : request.prompt_length - near_end,
                     rewrites || is_new_chat ? certain : likely);
}

// Edits start at messages, so those get the snapshots. Only a very long message gets some inside it.
void SnapshotPlan::space_out(const Request & request) {
    const auto & [all, users, answers] = request.message_starts;
    int32_t last = users.empty() ? 0 : users.front();
    for (const int32_t start : users) {
        if (start - last > stock_spacing) {
            take(request, start, min_gain);
            last = start;
        }
    }
    const int32_t spacing = std::max(min_spacing, (request.prompt_length - request.computed()) / spaced_snapshots);
    const auto last_up_to = [&](int32_t length) {
        const auto next = std::upper_bound(points_.begin(), points_.end(), length);
        return next != points_.begin() ? *std::prev(next) : request.computed();
    };
    for (size_t i = 1; i < all.size(); ++i) {
        if (all[i] - last_up_to(all[i]) > spacing && all[i - 1] - last_up_to(all[i - 1]) >= spacing / 8) {
            take(request, all[i - 1], min_gain);
        }
    }
    for (int32_t point = request.computed(); point < request.prompt_length - spacing; point += spacing) {
        if (last_up_to(point + spacing) <= point - spacing) {
            take(request, point, min_gain);
        }
    }
}

// A point past the request's next snapshot will have that one, so it gives no chance to this one.
Forecast SnapshotPlan::forecast_at(int32_t length) const {
    const auto next = std::upper_bound(points_.begin(), points_.end(), length);
    const auto is_served_later = [&](const Forecast::Point & point) {
        return next != points_.end() && point.length >= *next;
    };
    Forecast forecast = forecast_;
    forecast.points.erase(std::remove_if(forecast.points.begin(), forecast.points.end(), is_served_later),
                          forecast.points.end());
    // A snapshot that is not in the plan is for a waiting request.
    forecast.is_shared = length == shared_point_ || !std::binary_search(points_.begin(), points_.end(), length);
    return forecast;
}

Forecast SnapshotPlan::forecast_at_end(int32_t length) const {
    Forecast forecast = forecast_;
    forecast.points.push_back({length, answer_chance_});
    return forecast;
}

} // namespace ggml_paged
