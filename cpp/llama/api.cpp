// Implements ggml_paged/llama.h, the C API of the paged path inside libllama.
#include "cpp/common/arguments.h"
#include "cpp/llama/options.h"
#include "cpp/llama/paged_context.h"
#include "ggml_paged/llama.h"

#include <llama-context.h>
#include <llama-model.h>

using namespace ggml_paged;

void ggml_paged_llama_defaults(ggml_paged_llama_params * params, size_t size) {
    const Options options = default_options();
    ggml_paged_llama_params defaults{};
    defaults.enabled = options.enabled;
    defaults.block_size = options.block_size;
    defaults.exact = options.exact;
    write_defaults(defaults, params, size);
}

void ggml_paged_llama_enable_by_default(bool enabled) {
    enable_by_default(enabled);
}

void ggml_paged_llama_set_exact_by_default(bool exact) {
    set_exact_by_default(exact);
}

void ggml_paged_llama_set_on_demand_by_default(bool on_demand) {
    set_on_demand_by_default(on_demand);
}

ggml_paged_status ggml_paged_llama_set_default_block_size(int32_t block_size) {
    return guard([&] { set_default_block_size(block_size); });
}

llama_context * ggml_paged_llama_init(llama_model * model, llama_context_params context_params,
                                      const ggml_paged_llama_params * paged_params) {
    llama_context * context = nullptr;
    guard([&] {
        const auto chosen = read_params(paged_params, ggml_paged_llama_defaults);
        context = init_context(
            required(model, "model"), context_params,
            {chosen.enabled || chosen.exact, chosen.exact, default_options().on_demand, chosen.block_size});
        if (context == nullptr) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "llama.cpp could not create the context: its log says why");
        }
    });
    return context;
}

ggml_paged_status ggml_paged_llama_get_stats(const llama_context * context, ggml_paged_llama_stats * stats,
                                             size_t size) {
    return guard([&] {
        const PagedContext * paged = PagedContext::of(required(context, "context"));
        write_struct(paged != nullptr ? paged->stats() : ggml_paged_llama_stats{}, stats, size, "stats");
    });
}

ggml_paged_status ggml_paged_llama_check(const llama_context * context) {
    return guard([&] {
        const PagedContext * paged = PagedContext::of(required(context, "context"));
        if (paged == nullptr || !paged->has_pools()) {
            fail(GGML_PAGED_UNSUPPORTED, "this context has no pool to check");
        }
        paged->check();
    });
}
