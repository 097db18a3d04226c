#include "cpp/llama/fingerprint.h"

#include "cpp/cache/swap/store.h"
#include "cpp/common/error.h"
#include "cpp/common/extra_buffers.h"
#include "cpp/common/file.h"
#include "cpp/common/hash.h"
#include "cpp/llama/exact/exact_graphs.h"
#include "cpp/llama/paged_context.h"

#include <llama-adapter.h>
#include <llama-context.h>
#include <llama-model.h>
#include <llama.h>

#include <algorithm>
#include <cstdlib>
#include <fstream>
#include <vector>

namespace ggml_paged {
namespace {

// Returns the paths of all the shards of a split model, given the first (NAME-00001-of-00003.gguf). Any other path is
// returned alone.
std::vector<std::string> shards_of(const std::string & path) {
    const size_t at = path.rfind("-00001-of-");
    const auto count = at == std::string::npos ? 0 : static_cast<int32_t>(std::strtol(&path[at + 10], nullptr, 10));
    std::vector<std::string> shards = {path};
    std::vector<char> name(path.size() + 1);
    if (count > 1 && llama_split_prefix(name.data(), name.size(), path.c_str(), 0, count) > 0) {
        for (int32_t i = 1; i < count; ++i) {
            llama_split_path(name.data(), name.size(), path.substr(0, at).c_str(), i, count);
            shards.emplace_back(name.data());
        }
    }
    return shards;
}

// A LongRoPE model has two sets of RoPE factors, and llama.cpp chooses between them by the size of the context.
const char * rope_factors_of(const llama_context & context) {
    const llama_model & model = context.get_model();
    const auto chooses = [](const llama_layer & layer) { return !layer.rope_freqs && layer.rope_long; };
    if (std::none_of(model.layers.begin(), model.layers.end(), chooses)) {
        return "";
    }
    return llama_n_ctx_seq(&context) > model.hparams.n_ctx_orig_yarn ? ", long RoPE factors" : ", short RoPE factors";
}

// If RoPE has an attention factor, stock's K-shift scales every key in the cache by it again. A store whose keys lack
// this text may hold blocks that were damaged in that way, and so must give no hit.
const char * attention_factor_of(const llama_context & context) {
    const llama_cparams & params = context.get_cparams();
    return params.yarn_ext_factor != 0 || params.yarn_attn_factor != 1 ? ", keys scaled once" : "";
}

// Two environment variables of llama.cpp change the KV: one turns off the rotation of quantised KV, and the other
// routes tokens to random experts.
std::string kv_variables_of(const llama_context & context) {
    const char * unrotated = std::getenv("LLAMA_ATTN_ROT_DISABLE");
    const char * misrouted = std::getenv("LLAMA_MOE_RANDOM_ROUTING");
    const bool routes_at_random =
        misrouted != nullptr && std::strtol(misrouted, nullptr, 10) != 0 && context.get_model().hparams.n_expert > 0;
    return (unrotated != nullptr ? std::string(", ") + unrotated : "") + rope_factors_of(context) +
           attention_factor_of(context) + (routes_at_random ? ", random experts" : "");
}

} // namespace

bool has_weights_to_repack(const llama_model & model) {
    for (const auto & [name, tensor] : model.tensors_by_name) {
        if (name.rfind("blk.", 0) == 0 && tensor->ne[1] > 1 &&
            !extra_buffer_types_for(tensor->type, tensor->ne[0], tensor->ne[1]).empty()) {
            return true;
        }
    }
    return false;
}

std::string fingerprint_of(const std::string & path) {
    uint64_t hash = 0;
    std::vector<char> piece(size_t{1} << 20);
    for (const std::string & shard : shards_of(path)) {
        std::ifstream file(path_from_utf8(shard), std::ios::binary);
        while (file.read(piece.data(), static_cast<std::streamsize>(piece.size())).gcount() > 0) {
            hash = hash_bytes(hash, piece.data(), file.gcount());
        }
        if (!file.eof()) {
            fail(GGML_PAGED_BAD_MODEL, "cannot read ", shard);
        }
    }
    return std::to_string(hash);
}

// Stored KV without the suffix comes from a release that summed an adapter for experts in another order. Its last bits
// differ, so exact mode must not reuse it.
std::string fingerprint_of_adapter(const std::string & file_fingerprint, const llama_adapter_lora & adapter,
                                   const llama_context & context) {
    const auto is_for_experts = [](const auto & entry) { return entry.second.a->ne[2] > 1; };
    const PagedContext * paged = PagedContext::of(context);
    const bool rounds_differently = paged != nullptr && paged->is_exact() &&
                                    std::any_of(adapter.ab_map.begin(), adapter.ab_map.end(), is_for_experts);
    return file_fingerprint + (rounds_differently ? "+experts" : "");
}

// In exact mode the id ends in a digest of the arithmetic. Older releases wrote ids without one. If the folder has such
// files, and this context computes one of their blocks to the same bits, their id is returned so that they still hit.
std::string bind_to_store(const std::string & folder, const std::string & model_path, const std::string & kv_type,
                          const std::string & settings, llama_context & context) {
    const std::string model = fingerprint_of(model_path) + ", " + kv_type + kv_variables_of(context);
    const PagedContext * paged = PagedContext::of(context);
    if (paged == nullptr || !paged->is_exact()) {
        return model + settings;
    }
    static const std::string ggml_build = llama_print_system_info() + std::string(ggml_version());
    const std::string exact = exact_store_key(paged->first_layer().detail, paged->exact_graphs().matmuls(),
                                              paged->matmul().kernel_name(), ggml_build);
    std::string described = model + exact + settings;
    if (const KvBlocks * blocks = paged->content()) {
        const auto has_no_adapter = [](std::string_view scope) { return scope.empty() || scope[0] == '/'; };
        const std::optional<FirstBlock> block =
            find_first_block(path_from_utf8(folder), store_model(described, blocks->block_size()),
                             blocks->block_bytes(), has_no_adapter);
        if (block && reproduces(context, *block)) {
            return described;
        }
    }
    return described + ", arithmetic " + digest_of_arithmetic(context);
}

} // namespace ggml_paged
