// The --kv-* flags. This file is compiled into llama.cpp's common library, which parses the command line.
#include "cpp/server/hooks/ggml-paged-args.h"

#include "cpp/common/host/share.h"
#include "cpp/common/threads.h"
#include "cpp/llama/options.h"
#include "cpp/schema/check.h"
#include "cpp/versions/params.h"
#include "ggml_paged/llama.h"

#include <json-schema-to-grammar.h>
#include <log.h>

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <fstream>
#include <sstream>
#include <stdexcept>

namespace ggml_paged::hooks {
namespace {

constexpr int32_t max_queue = 16384;

// Under `patch --no-server` the server's flags are left out, because the server would accept and ignore them.
#ifdef GGML_PAGED_NO_SERVER
constexpr bool server_has_hooks = false;
#else
constexpr bool server_has_hooks = true;
#endif

int32_t require_within(int32_t lowest, int32_t highest, int32_t value) {
    if (value < lowest || value > highest) {
        throw std::invalid_argument("it is " + std::to_string(value) + " but must be from " + std::to_string(lowest) +
                                    " to " + std::to_string(highest));
    }
    return value;
}

float parse_fraction(const std::string & text) {
    std::istringstream stream(text);
    float share = -1;
    if (!(stream >> share) || !stream.eof() || share < 0 || share > 1) {
        throw std::invalid_argument("it is '" + text + "' but must be a number from 0 to 1");
    }
    return share;
}

std::vector<common_arg> server_options() {
    const ServerOptions defaults;
    return {
        common_arg(
            {"--kv-watermark"}, "F",
            string_format("with --kv-paged, the share of the pool that a new request leaves for running ones to "
                          "grow into (default: %g)",
                          defaults.watermark),
            [](common_params & params, const std::string & value) { params.paged.watermark = parse_fraction(value); })
            .set_env("LLAMA_ARG_KV_WATERMARK"),
        common_arg(
            {"--kv-swap"}, "N",
            "with --kv-paged, MiB of host memory to swap evicted KV blocks to; 0: recompute them (default: "
            "--cache-ram, but at most half of the memory that the weights and the pool leave)",
            [](common_params & params, int value) { params.paged.swap_mib = require_within(0, INT32_MAX, value); })
            .set_env("LLAMA_ARG_KV_SWAP"),
        common_arg(
            {"--kv-snapshots"}, "N",
            "with --kv-paged, MiB of host memory for snapshots of sliding-window and recurrent state, which take the "
            "place of --ctx-checkpoints (default: half of --kv-swap)",
            [](common_params & params, int value) { params.paged.snapshot_mib = require_within(0, INT32_MAX, value); })
            .set_env("LLAMA_ARG_KV_SNAPSHOTS"),
        common_arg({"--kv-store"}, "PATH",
                   "with --kv-paged, a folder that keeps the prefix cache from one run to the next (default: none)",
                   [](common_params & params, const std::string & value) { params.paged.store = value; })
            .set_env("LLAMA_ARG_KV_STORE"),
        common_arg(
            {"--kv-store-size"}, "N",
            string_format("the most MiB that --kv-store keeps (default: %d)", defaults.store_mib),
            [](common_params & params, int value) { params.paged.store_mib = require_within(1, INT32_MAX, value); })
            .set_env("LLAMA_ARG_KV_STORE_SIZE"),
        common_arg({"--kv-queue"}, "N",
                   string_format("with --kv-paged, the most requests that wait for a slot; more are answered with 503 "
                                 "(default: %d)",
                                 defaults.queue),
                   [](common_params & params, int value) { params.paged.queue = require_within(0, max_queue, value); })
            .set_env("LLAMA_ARG_KV_QUEUE"),
        common_arg({"--kv-target-tbt"}, "N",
                   "with --kv-paged, the target for the time between tokens in ms, which limits the prefill in a step "
                   "while requests decode; 0: no target (default: -1, derived from the times of the steps)",
                   [](common_params & params, int value) {
                       params.paged.target_tbt_ms = require_within(-1, INT32_MAX, value);
                   })
            .set_env("LLAMA_ARG_KV_TARGET_TBT"),
        common_arg({"--kv-require-salt"},
                   "with --kv-paged, requests without a cache_salt are private, and do not share one cache "
                   "(default: disabled)",
                   [](common_params & params) { params.paged.requires_salt = true; })
            .set_env("LLAMA_ARG_KV_REQUIRE_SALT"),
    };
}

// llama.cpp aborts unless a batch, and so the context, has room for one token of each sequence.
void fit_batch_to_sequences(common_params & params) {
    const int32_t sequences = params.n_parallel < 0 ? 4 : params.n_parallel; // The server's automatic number is 4.
    if (params.n_ctx > 0 && GGML_PAD(params.n_ctx, cell_padding) < sequences) {
        throw std::invalid_argument(
            string_format("error: -c is %d, which is less than a token for each of -np %d", params.n_ctx, sequences));
    }
    if (params.n_batch < sequences || (params.embedding && params.n_ubatch < sequences)) {
        LOG_WRN("ggml-paged: a batch needs a token for each of -np %d, so it is raised to that\n", sequences);
        params.n_batch = std::max(params.n_batch, sequences);
        params.n_ubatch = params.embedding ? std::max(params.n_ubatch, sequences) : params.n_ubatch;
    }
}

// Returns the lower of llama.cpp's count of cores and ours. llama.cpp ignores the process's affinity and CPU quota, and
// we can tell cores from hyperthreads only on Linux.
int32_t default_threads() {
    return std::min(common_cpu_get_num_math(), resolve_threads(0));
}

bool flag_chose_threads = false;

// This runs as --kv-paged or --kv-exact is parsed, before llama.cpp fills in its own default. A later -t still wins.
void choose_threads(common_params & params) {
    flag_chose_threads = true;
    if (params.cpuparams.n_threads < 0) {
        params.cpuparams.n_threads = default_threads();
    }
}

// Applies our default number of threads when a variable, and no flag, has turned paging on. llama.cpp has filled in its
// own default by then, so any number that equals that default is replaced.
void replace_stock_threads(common_params & params) {
    const int32_t stock = common_cpu_get_num_math();
    if (flag_chose_threads || std::getenv("LLAMA_ARG_THREADS") != nullptr || params.cpuparams.n_threads != stock) {
        return;
    }
    auto & draft = params.speculative.draft;
    for (auto * role : {&params.cpuparams, &params.cpuparams_batch, &draft.cpuparams, &draft.cpuparams_batch}) {
        role->n_threads = role->n_threads == stock ? default_threads() : role->n_threads;
    }
}

bool uses_only_the_host(const common_params & params) {
    if (!params.devices.empty()) {
        return params.devices.front() == nullptr; // The list ends with a null device.
    }
    return ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_GPU) == nullptr &&
           ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_IGPU) == nullptr;
}

// Without -c, llama.cpp's --fit shrinks the context until it fits the host's total memory less a margin. Widening the
// margin makes the weights and the pool fit nine tenths of what this process can really have.
void fit_context_to_host(common_params & params) {
    ggml_backend_dev_t cpu = ggml_backend_dev_by_type(GGML_BACKEND_DEVICE_TYPE_CPU);
    if (params.n_ctx != 0 || cpu == nullptr || !uses_only_the_host(params)) {
        return;
    }
    size_t free = 0;
    size_t total = 0;
    ggml_backend_dev_memory(cpu, &free, &total);
    const auto usable = static_cast<size_t>(host_memory_bytes() / replica_count() / 10 * 9);
    size_t & margin = params.fit_params_target.at(0);
    margin = std::max(margin, total - std::min(total, usable));
}

// Replaces the grammar of --json-schema with one that enforces the whole schema. llama.cpp keeps only its grammar, so
// the schema is read from the command line again.
void enforce_schema_flag(common_params & params, const std::vector<std::string> & arguments) {
    if (params.sampling.grammar.type != COMMON_GRAMMAR_TYPE_OUTPUT_FORMAT) {
        return;
    }
    std::string schema;
    for (size_t i = 1; i + 1 < arguments.size(); ++i) {
        std::string flag = arguments[i];
        std::replace(flag.begin(), flag.end(), '_', '-');
        if (flag == "-j" || flag == "--json-schema") {
            schema = arguments[++i];
        } else if (flag == "-jf" || flag == "--json-schema-file") {
            std::ifstream file(arguments[++i]);
            schema.assign(std::istreambuf_iterator<char>(file), {});
        }
    }
    if (schema.empty()) {
        throw std::invalid_argument(
            "error: with --kv-paged, give the JSON schema on the command line or in a regular file");
    }
    try {
        params.sampling.grammar.grammar = json_schema_to_grammar(enforceable_schema(by_version::Json::parse(schema)));
    } catch (const std::exception & error) {
        throw std::invalid_argument(std::string("error: the JSON schema cannot be followed: ") + error.what());
    }
    if (!params.interactive) {
        params.antiprompt.clear();
    }
}

// libllama takes the size of the pool for that of one sequence's context, and warns if it exceeds the trained one. The
// server holds each slot to the trained context, so there the warning is false.
void drop_overflow_warning() {
    static ggml_log_callback next = nullptr;
    void * data = nullptr;
    if (next == nullptr) {
        llama_log_get(&next, &data);
        llama_log_set(
            [](ggml_log_level level, const char * text, void * user_data) {
                if (level != GGML_LOG_LEVEL_WARN || std::strstr(text, "training context overflow") == nullptr) {
                    next(level, text, user_data);
                }
            },
            data);
    }
}

} // namespace

// llama-bench hides libllama's log, and its table has no column for the flag, so a line says what is being timed.
bool takes_flag(const std::string & argument) {
    if (argument == "--kv-paged") {
        ggml_paged_llama_enable_by_default(true);
    } else if (argument == "--kv-exact") {
        ggml_paged_llama_set_exact_by_default(true);
    } else {
        return false;
    }
    std::fprintf(stderr, "ggml-paged: %s is on in every test; -v shows which layers are paged\n", argument.c_str());
    return true;
}

std::vector<common_arg> options() {
    const auto set_block_size = [](common_params &, int value) {
        if (ggml_paged_llama_set_default_block_size(value) != GGML_PAGED_OK) {
            throw std::invalid_argument(ggml_paged_last_error());
        }
    };
    std::vector<common_arg> all = {
        // set_env is not used, because libllama reads LLAMA_KV_PAGED itself, and common_arg would also take a name
        // without the LLAMA_ARG_ prefix for the variable of the --no- form.
        common_arg({"--kv-paged"}, {"--no-kv-paged"},
                   "keep the KV cache in blocks and use paged attention; implies --kv-unified and flash attention "
                   "(default: disabled)\n(env: LLAMA_KV_PAGED)",
                   [](common_params & params, bool enabled) {
                       ggml_paged_llama_enable_by_default(enabled);
                       if (enabled) {
                           choose_threads(params);
                       }
                   }),
        common_arg({"--kv-exact"}, {"--no-kv-exact"},
                   "--kv-paged, with batch-invariant logits: the same bits in any batch; CPU only "
                   "(default: disabled)\n(env: LLAMA_KV_EXACT)",
                   [](common_params & params, bool exact) {
                       ggml_paged_llama_set_exact_by_default(exact);
                       if (exact) {
                           choose_threads(params);
                       }
                   }),
        common_arg({"--kv-on-demand"}, {"--no-kv-on-demand"},
                   "with --kv-paged, take a CUDA GPU's memory for the KV cache as it is needed; the server gives it "
                   "back when idle (default: disabled)\n(env: LLAMA_KV_ON_DEMAND)",
                   [](common_params &, bool on_demand) { ggml_paged_llama_set_on_demand_by_default(on_demand); }),
        common_arg({"--kv-block-size"}, "N",
                   "with --kv-paged, the tokens in a block: a power of two up to 256 (default: 16)", set_block_size)
            .set_env("LLAMA_ARG_KV_BLOCK_SIZE"),
    };
    if (server_has_hooks) {
        for (common_arg & option : server_options()) {
            all.push_back(option.set_examples({LLAMA_EXAMPLE_SERVER}));
        }
    }
    return all;
}

void after_parsing(common_params & params, llama_example program, int argc, char ** argv) {
    if (!default_options().enabled) {
        if (params.paged.requires_salt) {
            throw std::invalid_argument("error: --kv-require-salt needs --kv-paged, since stock ignores cache_salt");
        }
        return;
    }
    set_stock_is_unified(params.kv_unified || params.n_parallel < 0);
    // The programs size their work by their own copy of kv_unified, so it must agree with the context's.
    params.kv_unified = true;
    fit_batch_to_sequences(params);
    replace_stock_threads(params);
    fit_context_to_host(params);
    enforce_schema_flag(params, {argv, argv + argc});
    if (program == LLAMA_EXAMPLE_SERVER) {
        drop_overflow_warning();
    }

    if (default_options().exact && params.n_cache_reuse > 0) {
        throw std::invalid_argument(
            "error: --cache-reuse gives a prompt KV that was computed for another, so it cannot go with --kv-exact");
    }
    if (default_options().exact && by_version::samples_drafts(params, by_version::best)) {
        throw std::invalid_argument("error: under --spec-draft-sampling probabilistic a seed's answer depends on the "
                                    "load, so it cannot go with --kv-exact");
    }

    // A waiting request holds one of the server's HTTP threads, and the 503 needs another. The server starts up to
    // 1,024 more on demand, which is enough for the default queue.
    const int32_t over_default = params.paged.queue - ServerOptions().queue;
    if (params.n_threads_http < 1 && over_default > 0) {
        params.n_threads_http = std::max(params.n_parallel, 4) + 4 + over_default;
    }
}

} // namespace ggml_paged::hooks
