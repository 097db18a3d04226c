// Runs synthetic requests through the cache and the scheduler, with no model, and prints their time and memory as JSON.
// `ggml-paged bench scale` runs it.
//
// All the requests arrive at once. Groups of 8 share the start of their prompts, and the answers outgrow the prompts,
// so there are prefix cache hits, evictions and preemptions.
#include "cpp/bench/program.h"
#include "cpp/common/stopwatch.h"
#include "ggml_paged/scheduler.h"

#include <fstream>
#include <random>

using namespace ggml_paged;

namespace {

int64_t status_bytes(const std::string & label) {
    std::ifstream status("/proc/self/status");
    for (std::string word; status >> word && word != label;) {
    }
    int64_t kibibytes = 0;
    status >> kibibytes;
    return kibibytes << 10;
}

void submit(ggml_paged_scheduler * scheduler, int32_t requests) {
    std::mt19937 random; // NOLINT(bugprone-random-generator-seed): the same requests each time
    std::vector<int32_t> prompt;
    for (int32_t i = 0; i < requests; ++i) {
        prompt.assign(128, i / 8);
        prompt.resize(128 + 16 + random() % 240, -i);
        ggml_paged_request request;
        ggml_paged_request_defaults(&request, sizeof(request));
        request.prompt = prompt.data();
        request.prompt_length = static_cast<int32_t>(prompt.size());
        request.max_tokens = static_cast<int32_t>(32 + random() % 480);
        int64_t id = 0;
        require_ok(ggml_paged_scheduler_submit(scheduler, &request, &id));
    }
}

// Returns the number of results.
int32_t run_to_the_end(ggml_paged_cache * cache, ggml_paged_scheduler * scheduler) {
    int32_t results = 0;
    std::vector<int32_t> sampled;
    for (int32_t chunks = 0; require_ok(ggml_paged_scheduler_next_step(scheduler, &chunks)), chunks > 0;) {
        sampled.clear();
        for (int32_t i = 0; i < chunks; ++i) {
            ggml_paged_chunk chunk;
            ggml_paged_copy copy;
            require_ok(ggml_paged_scheduler_get_chunk(scheduler, i, &chunk, sizeof(chunk)));
            require_ok(ggml_paged_cache_append(cache, chunk.sequence, chunk.length, nullptr, &copy));
            sampled.insert(sampled.end(), chunk.samples ? 1 : 0, chunk.position);
        }
        require_ok(ggml_paged_scheduler_commit(scheduler, sampled.data(), static_cast<int32_t>(sampled.size())));
        for (bool found = true; found; results += found ? 1 : 0) {
            ggml_paged_result result;
            require_ok(ggml_paged_scheduler_take_result(scheduler, &result, sizeof(result), &found));
        }
    }
    return results;
}

void run(const std::vector<std::string> & arguments) {
    if (arguments.size() != 3) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "expected REQUESTS BLOCKS MAX_SEQUENCES");
    }
    const int64_t bytes_before = status_bytes("VmRSS:");
    const double start = now_in_seconds();
    ggml_paged_cache_params cache_params;
    ggml_paged_cache_defaults(&cache_params, sizeof(cache_params));
    cache_params.blocks = std::stoi(arguments[1]);
    ggml_paged_cache * cache = nullptr;
    require_ok(ggml_paged_cache_create(&cache_params, &cache));

    ggml_paged_scheduler_params params;
    ggml_paged_scheduler_defaults(&params, sizeof(params));
    params.max_sequences = std::stoi(arguments[2]);
    params.batch_tokens = 4 * params.max_sequences;
    ggml_paged_scheduler * scheduler = nullptr;
    require_ok(ggml_paged_scheduler_create(cache, &params, &scheduler));

    submit(scheduler, std::stoi(arguments[0]));
    const int32_t completed = run_to_the_end(cache, scheduler);
    ggml_paged_scheduler_stats stats;
    require_ok(ggml_paged_scheduler_get_stats(scheduler, &stats, sizeof(stats)));
    ggml_paged_scheduler_free(scheduler);
    ggml_paged_cache_free(cache);
    std::cout << R"({"seconds": )" << now_in_seconds() - start << R"(, "bytes": )"
              << status_bytes("VmHWM:") - bytes_before << R"(, "completed": )" << completed << R"(, "peak_running": )"
              << stats.peak_running << R"(, "preemptions": )" << stats.preemptions << R"(, "cached_tokens": )"
              << stats.cached_tokens << "}\n";
}

} // namespace

int main(int argc, char ** argv) {
    return run_program(run, argc, argv);
}
