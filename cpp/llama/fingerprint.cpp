#include "cpp/llama/fingerprint.h"

#include "cpp/cache/swap/store.h"
#include "cpp/common/error.h"
#include "cpp/common/extra_buffers.h"
#include "cpp/common/file.h"
#include "cpp/common/hash.h"
#include "cpp/llama/exact/exact_graphs.h"
#include "cpp/llama/paged_context.h"

#include <llama-context.h>
#include <llama-impl.h>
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

// Two environment variables of llama.cpp change the KV: one turns off the rotation of quantised KV, and the other
// routes tokens to random experts.
std::string kv_variables_of(const llama_context & context) {
    const char * unrotated = std::getenv("LLAMA_ATTN_ROT_DISABLE");
    const char * misrouted = std::getenv("LLAMA_MOE_RANDOM_ROUTING");
    const bool routes_at_random =
        misrouted != nullptr && std::strtol(misrouted, nullptr, 10) != 0 && context.get_model().hparams.n_expert > 0;
    return (unrotated != nullptr ? std::string(", ") + unrotated : "") + rope_factors_of(context) +
           (routes_at_random ? ", random experts" : "");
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

std::string bind_to_store(const std::string & folder, const std::string & model_path, const std::string & kv_type,
                          const std::string & settings, const llama_context & context) {
    const std::string model = fingerprint_of(model_path) + ", " + kv_type + kv_variables_of(context);
    PagedContext * paged = context.get_cparams().paged.get();
    if (paged == nullptr || !paged->is_exact()) {
        return model + settings;
    }
    ExactGraphs & graphs = paged->exact_graphs();
    const auto id_with = [&](const std::string & matmuls) { return model + paged->arithmetic(matmuls) + settings; };
    const auto is_stored = [&](const std::string & matmuls) {
        const KvBlocks & blocks = *paged->content();
        return store_holds(path_from_utf8(folder), store_model(id_with(matmuls), paged->tables()->pool().block_size()),
                           blocks.block_bytes());
    };
    std::error_code error;
    const bool may_hold_any =
        paged->content() != nullptr && !std::filesystem::is_empty(path_from_utf8(folder), error) && !error;
    if (may_hold_any && !is_stored(graphs.describe()) && is_stored(graphs.describe_without_our_matmul())) {
        graphs.give_up_our_matmul();
        LLAMA_LOG_WARN("ggml-paged: the prefix store %s was written with ggml's matmuls, so exact mode uses those: %s. "
                       "An empty store would get our faster matmul\n",
                       folder.c_str(), graphs.describe().c_str());
    }
    return id_with(graphs.describe());
}

} // namespace ggml_paged
