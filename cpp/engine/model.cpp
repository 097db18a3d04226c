#include "cpp/engine/model.h"

#include "cpp/common/arguments.h"
#include "cpp/engine/errors.h"
#include "cpp/llama/continuation.h"
#include "cpp/llama/fingerprint.h"

#include <common.h>

#include <cmath>
#include <filesystem>

namespace ggml_paged {
namespace {

constexpr size_t max_text_bytes = size_t{64} << 20;

llama_model_ptr load(const char * path, int32_t gpu_layers, Model::Weights weights) {
    require_at_least(gpu_layers, -1, "gpu_layers");
    required(path, "model_path");
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(path, ignored)) {
        fail(GGML_PAGED_BAD_MODEL, "cannot load the model ", path, ": ",
             std::filesystem::exists(path, ignored) ? "it is not a file" : "there is no such file");
    }
    llama_model_params params = llama_model_default_params();
    if (weights == Model::Weights::loaded) {
        params.check_tensors = true;
    } else {
        params.no_alloc = true;
        params.load_mode = LLAMA_LOAD_MODE_NONE;
    }
    params.n_gpu_layers = gpu_layers;

    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    llama_model_ptr model;
    std::string cause;
    try {
        model.reset(llama_model_load_from_file(path, params));
        cause = errors.cause();
    } catch (const std::runtime_error & error) {
        cause = error.what();
    }
    if (!model) {
        fail(GGML_PAGED_BAD_MODEL, "cannot load the model ", path, ", which is damaged or of an unknown kind: ", cause);
    }
    if (llama_model_has_encoder(model.get()) || !llama_model_has_decoder(model.get())) {
        fail(GGML_PAGED_BAD_MODEL, "the model ", path, " has an encoder, but the engine runs decoder-only models");
    }
    return model;
}

} // namespace

Model::Model(const char * path, int32_t gpu_layers, Weights weights)
    : model_(load(path, gpu_layers, weights)), vocabulary_(llama_model_get_vocab(model_.get())) {
    for (int32_t token = 0; token < vocabulary_size(); ++token) {
        if (llama_vocab_is_eog(vocabulary_, token)) {
            end_tokens_.push_back(token);
        }
        if (has_tokenizer()) {
            longest_token_bytes_ =
                std::max<int64_t>(longest_token_bytes_, -llama_token_to_piece(vocabulary_, token, nullptr, 0, 0, true));
        }
    }
}

void Model::check_tokens(const int32_t * tokens, int32_t count, const char * name) const {
    require_array(tokens, count, name);
    for (int32_t i = 0; i < count; ++i) {
        if (tokens[i] < 0 || tokens[i] >= vocabulary_size()) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "token ", tokens[i], " at position ", i, " of ", name,
                 " is outside the vocabulary, which runs from 0 to ", vocabulary_size() - 1);
        }
    }
}

std::vector<int32_t> Model::tokenize(std::string_view text, bool adds_ends) const {
    if (!has_tokenizer()) {
        fail(GGML_PAGED_UNSUPPORTED, "this model has no tokenizer: give it token ids");
    }
    if (text.size() > max_text_bytes) {
        fail(GGML_PAGED_TOO_LARGE, "a text of ", text.size(), " bytes is past the limit of ", max_text_bytes);
    }
    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    return common_tokenize(vocabulary_, std::string(text), adds_ends, true);
}

std::vector<int32_t> Model::tokenize_pieces(const std::vector<std::string> & pieces) const {
    std::vector<int32_t> tokens = tokenize(pieces.at(0));
    const bool has_added_end =
        llama_vocab_get_add_eos(vocabulary_) && !tokens.empty() && tokens.back() == llama_vocab_eos(vocabulary_);
    for (size_t i = 1; i < pieces.size(); ++i) {
        const std::vector<int32_t> more = tokenize_continuation(pieces[i]);
        tokens.insert(tokens.end() - (has_added_end ? 1 : 0), more.begin(), more.end());
    }
    return tokens;
}

std::vector<int32_t> Model::tokenize_continuation(const std::string & text) const {
    if (auto tokens = tokens_of_continuation(text, [&](const std::string & all) { return tokenize(all, false); })) {
        return std::move(*tokens);
    }
    fail(GGML_PAGED_UNSUPPORTED, "this model's tokenizer cannot keep a special token in a message as text: remove it");
}

// This goes token by token, because llama_detokenize would drop the space that starts a continuation.
std::string Model::detokenize(const int32_t * tokens, int32_t count) const {
    check_tokens(tokens, count, "the tokens");
    std::string text;
    if (!has_tokenizer()) {
        return text;
    }
    for (int32_t i = 0; i < count; ++i) {
        text += common_token_to_piece(vocabulary_, tokens[i], false);
    }
    return text;
}

std::string Model::piece_of(int32_t token) const {
    return common_token_to_piece(vocabulary_, token, true);
}

const char * Model::text_of(llama_token (*special)(const llama_vocab *)) const {
    const llama_token token = has_tokenizer() ? special(vocabulary_) : -1;
    return token >= 0 && token < vocabulary_size() ? llama_vocab_get_text(vocabulary_, token) : "";
}

int32_t Model::load_adapter(const char * path) {
    std::error_code ignored;
    if (!std::filesystem::is_regular_file(&required(path, "path"), ignored)) {
        fail(GGML_PAGED_BAD_MODEL, "cannot load the adapter ", path, ": there is no such file");
    }
    const std::string fingerprint = fingerprint_of(path);
    for (size_t id = 0; id < loras_.size(); ++id) {
        if (loras_[id].fingerprint == fingerprint) {
            return static_cast<int32_t>(id);
        }
    }
    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    llama_adapter_lora_ptr weights(llama_adapter_lora_init(model_.get(), path));
    if (!weights) {
        fail(GGML_PAGED_BAD_MODEL, "cannot load the adapter ", path, ": ", errors.cause());
    }
    if (llama_adapter_get_alora_n_invocation_tokens(weights.get()) > 0) {
        fail(GGML_PAGED_UNSUPPORTED, "the adapter ", path,
             " applies only after certain tokens, which the engine cannot do");
    }
    loras_.push_back({std::move(weights), fingerprint});
    return static_cast<int32_t>(loras_.size()) - 1;
}

Adapter Model::adapter(int32_t id, float scale) const {
    require_range(id, -1, static_cast<int64_t>(loras_.size()) - 1, "adapter");
    if (!std::isfinite(scale)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the adapter's scale is ", scale);
    }
    return id < 0 || scale == 0 ? Adapter{} : Adapter{&loras_[id], scale};
}

} // namespace ggml_paged
