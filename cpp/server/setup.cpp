// This file reads llama.cpp's common_params, so it is compiled into llama-server and not into libllama.
#include "cpp/server/setup.h"

#include "cpp/llama/fingerprint.h"
#include "cpp/llama/memory/llama_state.h"
#include "cpp/llama/options.h"
#include "cpp/server/page/props.h"
#include "cpp/versions/params.h"

#include <common.h>
#include <log.h>

#include <algorithm>
#include <sstream>

namespace ggml_paged {
namespace {

void write_value(std::ostream & text, const llama_model_kv_override & entry) {
    if (entry.tag == LLAMA_KV_OVERRIDE_TYPE_STR) {
        text << entry.val_str;
    } else if (entry.tag == LLAMA_KV_OVERRIDE_TYPE_BOOL) {
        text << entry.val_bool;
    } else {
        text << entry.val_i64;
    }
}

// Lists the flags that change a token's KV. The text is part of a store's key, so its format must not change.
std::string kv_settings(const common_params & params) {
    std::ostringstream text;
    text << std::hexfloat << params.rope_freq_base << params.rope_freq_scale << params.yarn_ext_factor
         << params.yarn_attn_factor << params.yarn_beta_fast << params.yarn_beta_slow << ' ' << params.yarn_orig_ctx
         << ' ' << params.rope_scaling_type << ' ' << params.control_vector_layer_start << ' '
         << params.control_vector_layer_end;
    for (const auto & vector : params.control_vectors) {
        text << ' ' << fingerprint_of(vector.fname) << vector.strength;
    }
    for (const llama_model_kv_override & entry : params.kv_overrides) {
        text << ' ' << entry.key << '=';
        if (entry.key[0] != '\0') { // An empty key ends the list, and has no value.
            write_value(text, entry);
        }
    }
    if (!params.mmproj.path.empty()) {
        text << " projector " << fingerprint_of(params.mmproj.path) << ' ' << params.image_min_tokens << ' '
             << params.image_max_tokens << by_version::video_settings(params, by_version::best);
    }
    return text.str();
}

// With default flags the model id equals the one that the engine computes, so that the server and the engine can share
// a store.
std::string model_id(const common_params & params, llama_context & context, bool exact) {
    std::string kv = ggml_type_name(params.cache_type_k);
    kv += params.cache_type_v != params.cache_type_k ? std::string("/") + ggml_type_name(params.cache_type_v) : "";
    const std::string settings = kv_settings(params);
    const bool rounds_differently = params.no_extra_bufts && exact && has_weights_to_repack(*llama_get_model(&context));
    const std::string flags = (rounds_differently ? ", not repacked" : "") +
                              (settings != kv_settings(common_params()) ? ", " + settings : "");
    return bind_to_store(params.paged.store, params.model.path, kv, flags, context);
}

// The planner cannot tell a rejected draft from one that a flag has dropped. Drafts that are sampled use up random
// draws, so their lengths would change a seed's answer.
bool lets_drafts_be_sized(const common_params & params) {
    const auto is_model = [](common_speculative_type type) {
        return type == COMMON_SPECULATIVE_TYPE_NONE || type == COMMON_SPECULATIVE_TYPE_DRAFT_SIMPLE ||
               type == COMMON_SPECULATIVE_TYPE_DRAFT_MTP;
    };
    const common_params_speculative & given = params.speculative;
    return std::all_of(given.types.begin(), given.types.end(), is_model) && given.draft.n_min <= 0 &&
           given.draft.p_min <= 0 && !by_version::samples_drafts(params, by_version::best);
}

} // namespace

ServerSetup setup_of(const common_params & params, const std::vector<llama_context *> & contexts, Drafters * drafters,
                     bool has_projector) {
    ServerSetup setup;
    setup.options = params.paged;
    setup.cache_ram_mib = params.cache_ram_mib;
    setup.slot_similarity = params.slot_prompt_similarity;
    setup.saves_slots = !params.slot_save_path.empty();
    setup.reports_metrics = params.endpoint_metrics;
    setup.reports_slots = params.endpoint_slots;
    setup.activity = params.endpoint_metrics ? &server_activity() : nullptr;
    setup.exact = default_options().exact;
    setup.has_projector = has_projector;
    setup.contexts = contexts;
    setup.drafters = drafters;
    setup.wants_default_drafts =
        drafters == nullptr && !params.embedding && params.speculative.types == common_params_speculative().types;
    setup.wants_sized_drafts = drafters != nullptr && contexts.size() > 1 && lets_drafts_be_sized(params);
    setup.why_opaque = why_opaque(contexts, drafters != nullptr, has_projector);
    setup.model_id = params.paged.store.empty() ? "" : model_id(params, *contexts[0], setup.exact);
    setup.log = [](const std::string & line) { LOG_INF("ggml-paged: %s\n", line.c_str()); };
    return setup;
}

} // namespace ggml_paged
