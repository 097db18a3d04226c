#include "cpp/scheduler/snapshot_points.h"

#include <algorithm>

namespace ggml_paged {
namespace {

// A prompt that is sent again needs its last token computed, and chat templates rewrite the few tokens that open an
// answer. llama-server's own checkpoints lie at the same distances from a prompt's end.
constexpr int32_t near_end = 4;
constexpr int32_t far_from_end = near_end + 512;

// Most points are worth a snapshot only if it would save this many tokens.
constexpr int32_t min_gain = 16;

} // namespace

void choose_snapshot_points(const Coordinator & cache, const Start & start, Request & request) {
    std::vector<int32_t> & points = request.snapshot_points;
    points.clear();
    request.snapshots_branches = false;
    if (cache.snapshots() == nullptr || cache.snapshots()->max_bytes() == 0) {
        return;
    }
    const auto add = [&](int32_t point, int32_t gain) {
        if (point - request.computed >= gain && point <= request.prompt_length && !request.prefix.splits_input(point)) {
            points.push_back(point);
        }
    };
    // An image seldom ends with a block, and a hit that ended inside it would have to encode it again.
    if (!request.prefix.input_ends.empty()) {
        add(request.prefix.input_ends.back(), 1);
    }
    if (cache.has_state()) {
        request.snapshots_branches = true;
        add(request.prompt_length - near_end, 1);
        add(request.prompt_length - far_from_end, min_gain);
        add(start.branch_point, min_gain);
        for (const int32_t message_start : request.message_starts) {
            add(message_start, min_gain);
        }
    }
    std::sort(points.begin(), points.end());
}

} // namespace ggml_paged
