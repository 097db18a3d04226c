#include "cpp/server/metrics.h"

#include <algorithm>
#include <functional>
#include <sstream>

namespace ggml_paged {
namespace {

// The sum and the count have an empty set of labels, because llama.cpp's own tests want a TYPE line for any sample
// that has no braces.
void print_histogram(std::ostream & text, const std::string & short_name, const Histogram & histogram,
                     const char * help) {
    const std::string name = "llamacpp:kv_paged_" + short_name;
    text << "# HELP " << name << ' ' << help << "\n# TYPE " << name << " histogram\n";
    int64_t count = 0;
    for (size_t i = 0; i < Histogram::upper_bounds.size(); ++i) {
        count += histogram.counts[i];
        text << name << "_bucket{le=\"" << Histogram::upper_bounds[i] << "\"} " << count << '\n';
    }
    count += histogram.counts.back();
    text << name << "_bucket{le=\"+Inf\"} " << count << '\n'
         << name << "_sum{} " << histogram.sum << '\n'
         << name << "_count{} " << count << '\n';
}

} // namespace

void Histogram::observe(double seconds) {
    ++counts[std::lower_bound(upper_bounds.begin(), upper_bounds.end(), seconds) - upper_bounds.begin()];
    sum += seconds;
}

void add_earlier(ServerStats & stats, const ServerStats & earlier) {
    stats.peak_running = std::max(stats.peak_running, earlier.peak_running);
    for (const auto counter :
         {&ServerStats::refused, &ServerStats::preemptions, &ServerStats::recomputed_tokens,
          &ServerStats::swapped_out_bytes, &ServerStats::swapped_in_bytes, &ServerStats::op_runs}) {
        stats.*counter += earlier.*counter;
    }
    for (const auto member : {&Latencies::first_token, &Latencies::between_tokens, &Latencies::queue}) {
        Histogram & histogram = stats.latencies.*member;
        const Histogram & before = earlier.latencies.*member;
        std::transform(before.counts.begin(), before.counts.end(), histogram.counts.begin(), histogram.counts.begin(),
                       std::plus<>());
        histogram.sum += before.sum;
    }
}

std::string as_metrics(const ServerStats & s) {
    if (s.blocks == 0) {
        return "";
    }
    std::ostringstream text;
    text.imbue(std::locale::classic());
    const auto add = [&](const std::string & name, auto value, const char * help) {
        const bool counts = name.size() > 6 && name.substr(name.size() - 6) == "_total";
        text << "# HELP llamacpp:kv_paged_" << name << ' ' << help << '\n'
             << "# TYPE llamacpp:kv_paged_" << name << (counts ? " counter\n" : " gauge\n") << "llamacpp:kv_paged_"
             << name << ' ' << value << '\n';
    };
    const auto share = [](int64_t part, int64_t whole) {
        return static_cast<double>(part) / static_cast<double>(std::max<int64_t>(whole, 1));
    };
    add("block_size", s.block_size, "Tokens in a block");
    add("block_bytes", s.block_bytes, "The size of a block's KV");
    add("blocks", s.blocks, "Blocks in the pool");
    add("blocks_used", s.used_blocks, "Blocks that running requests hold");
    add("blocks_shared", s.shared_blocks, "Used blocks that several running requests hold");
    add("blocks_cached", s.cached_blocks(), "Blocks kept for reuse until they are evicted");
    add("blocks_free", s.free_blocks, "Blocks that hold nothing");
    add("pool_usage_ratio", share(s.used_blocks, s.blocks), "Used blocks over all blocks");
    add("prefix_hit_ratio", share(s.cached_tokens, s.cached_tokens + s.prefilled_tokens),
        "Prompt tokens that were reused, over all prompt tokens");
    add("requests_running", s.running, "Requests that hold blocks");
    add("requests_running_peak", s.peak_running, "The most that have held blocks at once");
    add("requests_waiting", s.waiting, "Requests that wait for a slot or for blocks, preempted ones included");
    add("requests_refused_total", s.refused, "Requests answered with 503 because the queue was full");
    add("preemptions_total", s.preemptions, "Times that a request was preempted to free its blocks");
    add("recomputed_tokens_total", s.recomputed_tokens, "Tokens computed again for an answer that had been preempted");
    add("on_demand_bytes", s.on_demand_bytes, "GPU memory that --kv-on-demand has mapped");
    add("swap_bytes", s.swap_bytes, "KV in host memory");
    add("swap_budget_bytes", s.swap_budget_bytes, "The most KV that host memory may hold");
    add("store_bytes", s.store_bytes, "KV in the prefix store");
    add("store_budget_bytes", s.store_budget_bytes, "The most that the prefix store keeps");
    add("snapshots", s.snapshots, "Snapshots of sliding-window and recurrent state in host memory");
    add("snapshot_bytes", s.snapshot_bytes, "The size of those snapshots");
    add("snapshot_budget_bytes", s.snapshot_budget_bytes, "The most that they may take");
    add("swapped_out_bytes_total", s.swapped_out_bytes, "KV copied out of the pool");
    add("swapped_in_bytes_total", s.swapped_in_bytes, "KV copied back");
    add("op_runs_total", s.op_runs, "Runs of the paged attention op");
    text.precision(12); // With fewer digits, a sum over days would not show one more request.
    print_histogram(text, "time_to_first_token_seconds", s.latencies.first_token,
                    "From a request's arrival to its first token");
    print_histogram(text, "inter_token_latency_seconds", s.latencies.between_tokens, "Between two tokens of an answer");
    print_histogram(text, "request_queue_time_seconds", s.latencies.queue,
                    "From a request's arrival to its first step");
    return text.str();
}

} // namespace ggml_paged
