// The attention benchmark's command-line settings, and the sizes that follow from them.
#pragma once

#include "cpp/common/error.h"
#include "cpp/common/threads.h"
#include "ggml_paged/attention.h"

#include <map>
#include <string>
#include <vector>

namespace ggml_paged {

constexpr int32_t block_size = 16;

// Each field can be set by an argument of the form NAME=VALUE.
struct Settings {
    int32_t sequences = 1;
    int32_t context = 256;
    int32_t queries = 1; // per sequence
    int32_t heads = 1;
    int32_t kv_heads = 1;
    int32_t dim = 64;
    int32_t shared = 0; // tokens in a prefix that all sequences share
    int32_t idle = 0;   // tokens of one more sequence, which has no query
    int32_t threads = 0;
    int32_t layers = 1;  // Each layer has its own KV.
    int32_t repeats = 1; // passes over all the layers in one timing
    std::string type = "f16";
    std::string device = "CPU"; // ggml's name for the device

    explicit Settings(const std::vector<std::string> & arguments) {
        const std::map<std::string, int32_t *> numbers = {
            {"sequences", &sequences}, {"context", &context}, {"queries", &queries}, {"heads", &heads},
            {"kv_heads", &kv_heads},   {"dim", &dim},         {"shared", &shared},   {"threads", &threads},
            {"idle", &idle},           {"layers", &layers},   {"repeats", &repeats}};
        for (const std::string & argument : arguments) {
            const std::string name = argument.substr(0, argument.find('='));
            const std::string value = argument.substr(argument.find('=') + 1);
            if (name == "type" || name == "device") {
                (name == "type" ? type : device) = value;
            } else if (numbers.count(name) > 0) {
                *numbers.at(name) = std::stoi(value);
            } else {
                fail(GGML_PAGED_INVALID_ARGUMENT, "there is no setting ", name);
            }
        }
        threads = resolve_threads(threads);
    }

    int64_t cells() const { return shared + int64_t{sequences} * (context - shared); }
    int64_t pool_cells() const { return cells() + idle; }

    // Returns the cell that holds a token in the KV of stock attention.
    int64_t stock_cell(int32_t sequence, int32_t key) const {
        return key + (key < shared ? 0 : int64_t{sequence} * (context - shared));
    }

    ggml_paged_plan_params plan_params() const {
        ggml_paged_plan_params params;
        ggml_paged_plan_defaults(&params, sizeof(params));
        params.queries = sequences * queries;
        params.slots = static_cast<int32_t>(pool_cells());
        params.heads = heads;
        params.kv_heads = kv_heads;
        params.k_dim = params.v_dim = dim;
        params.threads = threads;
        return params;
    }
};

} // namespace ggml_paged
