#include "cpp/engine/sampling/sampler.h"

#include "cpp/common/arguments.h"

#include <cmath>

namespace ggml_paged {
namespace {

// A lower temperature is treated as greedy: dividing the logits by it could overflow, and the draw is all but greedy
// anyway.
constexpr float min_temperature = 1e-5F;

// A greedy request whose grammar refuses the top token tries this many of the next best before all the others.
constexpr int64_t runners_up = 256;

// Biases are clamped, so that the softmax is defined even if they rule out every token. A token that `min_tokens`
// forbids gets a logit far below any biased logit.
constexpr float max_bias = 1e6F;
constexpr float avoided_logit = -1e20F;

void require_between(float value, float low, float high, const char * name) {
    if (!(value >= low && value <= high)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, name, " is ", value, " but must be from ", low, " to ", high);
    }
}

void check(const ggml_paged_engine_request & request) {
    if (!std::isfinite(request.temperature) || request.temperature < 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "temperature is ", request.temperature, " but must be 0 or more");
    }
    require_at_least(request.top_k, 0, "top_k");
    require_between(request.top_p, 0, 1, "top_p");
    require_between(request.min_p, 0, 1, "min_p");
    require_between(request.typical_p, 0, 1, "typical_p");
    require_between(request.repeat_penalty, 0.01F, 100, "repeat_penalty");
    require_between(request.frequency_penalty, -100, 100, "frequency_penalty");
    require_between(request.presence_penalty, -100, 100, "presence_penalty");
    require_range(request.penalty_window, 0, 1 << 20, "penalty_window");
    if (request.grammar != nullptr && request.json_schema != nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "give grammar or json_schema, not both");
    }
    if (request.regex != nullptr && (request.grammar != nullptr || request.json_schema != nullptr)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "give only one of regex, grammar and json_schema");
    }
    if (request.forced_tokens != nullptr && request.json_schema != nullptr) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "give forced_tokens or json_schema, not both");
    }
}

std::vector<llama_logit_bias> biases_of(const Model & model, const ggml_paged_engine_request & request) {
    model.check_tokens(request.bias_tokens, request.bias_count, "logit_bias");
    require_array(request.biases, request.bias_count, "biases");
    std::vector<llama_logit_bias> biases(request.bias_count);
    for (int32_t i = 0; i < request.bias_count; ++i) {
        require_between(request.biases[i], -INFINITY, INFINITY, "a logit's bias");
        biases[i] = {request.bias_tokens[i], std::clamp(request.biases[i], -max_bias, max_bias)};
    }
    return biases;
}

// Builds the sampler chain in llama.cpp's usual order. Returns null if the request just takes the top token.
llama_sampler_ptr make_chain(const ggml_paged_engine_request & r, int32_t vocabulary_size, bool has_grammar) {
    const bool penalises = r.repeat_penalty != 1 || r.frequency_penalty != 0 || r.presence_penalty != 0;
    const bool constrains = has_grammar || r.bias_count > 0 || r.min_tokens > 0;
    if (r.temperature < min_temperature && !penalises && !constrains) {
        return nullptr;
    }
    llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    const auto add = [&](llama_sampler * sampler) { llama_sampler_chain_add(chain.get(), sampler); };
    if (penalises) {
        add(llama_sampler_init_penalties(vocabulary_size, r.penalty_window, r.repeat_penalty, r.frequency_penalty,
                                         r.presence_penalty));
        for (int32_t i = std::max(0, r.prompt_length - r.penalty_window); i < r.prompt_length; ++i) {
            if (r.prompt[i] != LLAMA_TOKEN_NULL) {
                llama_sampler_accept(chain.get(), r.prompt[i]);
            }
        }
    }
    if (r.temperature < min_temperature) {
        add(llama_sampler_init_greedy());
        return chain;
    }
    add(llama_sampler_init_top_k(r.top_k));
    add(llama_sampler_init_typical(r.typical_p, 1));
    add(llama_sampler_init_top_p(r.top_p, 1));
    add(llama_sampler_init_min_p(r.min_p, 1));
    add(llama_sampler_init_temp(r.temperature));
    add(llama_sampler_init_dist(r.seed));
    return chain;
}

} // namespace

Sampler::Sampler(const Model & model, const ggml_paged_engine_request & request,
                 const std::optional<ToolRules> & tool_rules)
    : model_(model), vocabulary_size_(model.vocabulary_size()), is_greedy_(request.temperature < min_temperature),
      biases_(biases_of(model, request)) {
    check(request);
    if (request.grammar != nullptr) {
        grammar_.emplace(model, request.grammar);
    } else if (request.json_schema != nullptr || request.regex != nullptr) {
        grammar_.emplace(model, request.regex != nullptr ? grammar_of_text(request.regex)
                                                         : grammar_of_schema(request.json_schema));
        text_.emplace();
        if (model.end_tokens().empty()) {
            fail(GGML_PAGED_UNSUPPORTED, "this model has no end-of-text token, so it cannot end an answer ",
                 request.regex != nullptr ? "that matches a regex" : "in JSON");
        }
    } else if (tool_rules) {
        grammar_.emplace(model, *tool_rules);
    }
    chain_ = make_chain(request, vocabulary_size_, grammar_.has_value());
}

// Applying a grammar to a whole vocabulary is slow, so the grammar first checks only the token that is sampled without
// it.
std::optional<int32_t> Sampler::sample(const float * logits, const std::vector<int32_t> & avoided,
                                       std::vector<llama_token_data> & candidates) {
    if (!chain_) {
        return static_cast<int32_t>(std::max_element(logits, logits + vocabulary_size_) - logits);
    }
    int32_t token = choose(logits, avoided, candidates, false);
    if (grammar_) {
        Grammar & grammar = *grammar_;
        if (!grammar_allows(token)) {
            token = is_greedy_ ? best_allowed(candidates) : -1;
            token = token >= 0 ? token : choose(logits, avoided, candidates, true);
        }
        if (token < 0 || !grammar.accept(token)) {
            return std::nullopt;
        }
        if (text_) {
            text_->add(model_.detokenize(&token, 1));
        }
    }
    llama_sampler_accept(chain_.get(), token);
    return token;
}

int32_t Sampler::choose(const float * logits, const std::vector<int32_t> & avoided,
                        std::vector<llama_token_data> & candidates, bool within_grammar) {
    candidates.resize(vocabulary_size_);
    for (int32_t token = 0; token < vocabulary_size_; ++token) {
        candidates[token] = {token, logits[token], 0};
    }
    for (const llama_logit_bias & bias : biases_) {
        candidates[bias.token].logit += bias.bias;
    }
    for (const int32_t token : avoided) {
        candidates[token].logit = avoided_logit;
    }
    llama_token_data_array array = {candidates.data(), candidates.size(), -1, false};
    if (within_grammar && grammar_) {
        grammar_->apply(array);
        const auto ruled_out = [&](const llama_token_data & candidate) {
            return candidate.logit == -INFINITY || !keeps_text_valid(candidate.id);
        };
        array.size = std::remove_if(array.data, array.data + array.size, ruled_out) - array.data;
        if (array.size == 0) {
            return -1;
        }
    }
    llama_sampler_apply(chain_.get(), &array);
    return array.data[array.selected].id;
}

// Returns the best token that the grammar allows, or -1 if none of the runners-up is allowed. `candidates` must hold
// the logits from which `choose` took the top token.
int32_t Sampler::best_allowed(std::vector<llama_token_data> & candidates) const {
    const auto end = candidates.begin() + std::min<int64_t>(runners_up, vocabulary_size_);
    std::partial_sort(candidates.begin(), end, candidates.end(), [](const auto & a, const auto & b) {
        return std::pair(-a.logit, a.id) < std::pair(-b.logit, b.id);
    });
    const auto best = std::find_if(candidates.begin(), end, [&](const llama_token_data & candidate) {
        return candidate.logit != -INFINITY && grammar_allows(candidate.id);
    });
    return best != end ? best->id : -1;
}

bool Sampler::grammar_allows(int32_t token) const {
    llama_token_data candidate = {token, 0, 0};
    llama_token_data_array array = {&candidate, 1, -1, false};
    if (grammar_) {
        grammar_->apply(array);
    }
    return candidate.logit != -INFINITY && keeps_text_valid(token);
}

// False for the tokens that a grammar accepts but that would break the text: a control token, whose name the grammar
// reads though it adds no text; a token with a NUL, at which the grammar stops reading; and invalid UTF-8.
bool Sampler::keeps_text_valid(int32_t token) const {
    if (!text_ || llama_vocab_is_eog(llama_model_get_vocab(&model_.get()), token)) {
        return true;
    }
    const std::string piece = model_.detokenize(&token, 1);
    return !piece.empty() && piece.find('\0') == std::string::npos && Utf8Check(*text_).add(piece);
}

} // namespace ggml_paged
