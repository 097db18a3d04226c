#include "cpp/server/memory/prompt_history.h"

#include "cpp/scheduler/snapshot_plan.h"

#include <algorithm>

namespace ggml_paged {
namespace {

// Each prompt is compared with every text, so their number is limited.
constexpr size_t max_texts = 1024;

size_t bytes_of(const Prefix & text) {
    return sizeof(text) + text.scope.size() + sizeof(int32_t) * text.tokens.size() +
           2 * sizeof(ggml_paged_input) * text.inputs.size();
}

} // namespace

PromptHistory::PromptHistory(const Coordinator & cache, int64_t swap_bytes)
    : cache_(cache), max_bytes_(std::clamp<int64_t>(swap_bytes / 64, 1 << 19, 1 << 24)) {}

void PromptHistory::add(Prefix text, int32_t prompt_length) {
    texts_.remove_if([&](const Text & old) { return old.prefix.common_length(text) == old.prefix.length(); });
    text.tokens.shrink_to_fit();
    size_t bytes = bytes_of(text);
    const auto overflows = [&](const Text & old) { return (bytes += bytes_of(old.prefix)) > max_bytes_; };
    texts_.erase(std::find_if(texts_.begin(), texts_.end(), overflows), texts_.end());
    texts_.push_front({std::move(text), prompt_length});
    if (texts_.size() > max_texts) {
        texts_.pop_back();
    }
}

void PromptHistory::erase(const std::string & scope) {
    texts_.remove_if([&](const Text & text) { return text.prefix.scope == scope; });
}

// A hit may end with the last whole block, or with the snapshot near the end of a prompt, and is then no miss. Every
// request takes a snapshot there and one at its end, so if either is lacking, it has been evicted.
CacheReport PromptHistory::explain(const Prefix & prompt, int32_t max_tokens, const Reuse & reuse) const {
    // These are the most tokens in common, and whether they are all of either text.
    std::pair<int32_t, bool> best = {-1, false};
    int32_t had_snapshot = 0;
    for (const auto & [text, prompt_length] : texts_) {
        if (text.scope == prompt.scope) {
            const int32_t common = text.common_length(prompt);
            best = std::max(best, {common, common == text.length() || common == prompt.length()});
            for (const int32_t point : {prompt_length - SnapshotPlan::near_end, text.length()}) {
                had_snapshot = std::max(had_snapshot, point <= std::min(common, max_tokens) ? point : 0);
            }
        }
    }
    const auto [common, continues] = best;
    CacheReport report{std::max(common, reuse.tokens), reuse.tokens};
    const int32_t expected = prompt.whole_inputs_within(std::min(report.matched, max_tokens)) -
                             std::max(cache_.block_size() - 1, SnapshotPlan::near_end);
    if (reuse.tokens < expected) {
        const bool lost_snapshot = had_snapshot > reuse.tokens && cache_.takes_snapshots();
        report.miss = reuse.tokens_in_blocks < expected || lost_snapshot ? "evicted" : "no snapshot";
    } else if (common >= reuse.tokens && !continues) {
        report.miss = "diverged";
    }
    return report;
}

std::string describe(const CacheReport & report) {
    const std::string matched = std::to_string(report.matched);
    const std::string miss = report.miss != nullptr ? std::string(": ") + report.miss : "";
    return matched + " tokens matched, " + std::to_string(report.reused) + " reused" + miss +
           (miss == ": diverged" ? " at token " + matched : "");
}

} // namespace ggml_paged
