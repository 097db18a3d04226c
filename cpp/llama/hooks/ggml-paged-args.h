// The flag, for llama.cpp's common/arg.cpp.
#pragma once

#include "arg.h"
#include "common.h"
#include "ggml_paged/llama.h"

namespace ggml_paged::hooks {

// libllama reads the variable. With set_env, a name that lacks LLAMA_ARG_ would be taken for its own negation.
inline common_arg kv_paged_option() {
    return {{"--kv-paged"},
            {"--no-kv-paged"},
            "keep the KV cache in blocks and use paged attention; implies --kv-unified and flash attention "
            "(default: disabled)\n(env: LLAMA_KV_PAGED)",
            [](common_params &, bool enabled) { ggml_paged_llama_enable_by_default(enabled); }};
}

// The programs size their work by their own copy of kv_unified, so it must agree with the context's.
inline void after_parsing(common_params & params) {
    ggml_paged_llama_params paged;
    ggml_paged_llama_defaults(&paged, sizeof(paged));
    params.kv_unified = params.kv_unified || paged.enabled;
}

} // namespace ggml_paged::hooks
