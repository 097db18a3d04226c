#include "cpp/engine/generation.h"

#include "cpp/common/arguments.h"

namespace ggml_paged {

Generation::Generation(const Model & model, const ggml_paged_engine_request & request, Adapter adapter,
                       ChatRequest && chat)
    : model_(model), images_(std::move(chat.images)), reply_(std::move(chat.reply)),
      sampler_(model, request, reply_ ? reply_->tool_rules() : std::nullopt),
      filter_(request, reply_ ? reply_->stops() : std::vector<std::string>()), adapter_(adapter),
      logprobs_(request.logprobs), prompt_logprobs_(request.prompt_logprobs), prompt_length_(request.prompt_length),
      next_scored_(request.prompt_logprobs >= 0 ? request.first_scored : request.prompt_length),
      min_tokens_(request.min_tokens), keep_logits_(request.keep_logits), stream_(request.stream),
      reports_tokens_(stream_ || logprobs_ >= 0 || filter_.is_active() || request.stop_token_count > 0) {
    require_range(request.prompt_logprobs, -1, 1024, "prompt_logprobs");
    require_at_least(request.first_scored, 1, "first_scored");
    require_range(request.min_tokens, 0, std::max(request.max_tokens, 0), "min_tokens");
    model.check_tokens(request.stop_tokens, request.stop_token_count, "stop_token_ids");
    stop_tokens_.assign(request.stop_tokens, request.stop_tokens + request.stop_token_count);
    if (request.json_schema != nullptr) {
        // The grammar allows an end-of-text token only once the JSON is whole. Any other stop token could cut it short.
        const auto is_text = [&](int32_t token) {
            return std::count(model.end_tokens().begin(), model.end_tokens().end(), token) == 0;
        };
        stop_tokens_.erase(std::remove_if(stop_tokens_.begin(), stop_tokens_.end(), is_text), stop_tokens_.end());
    }
    if (!request.ignore_eos) {
        stop_tokens_.insert(stop_tokens_.end(), model.end_tokens().begin(), model.end_tokens().end());
    }
    require_range(request.logprobs, -1, 1024, "logprobs");
    if (filter_.is_active() && !model.has_tokenizer()) {
        fail(GGML_PAGED_UNSUPPORTED, "this model has no tokenizer, so it has no text to stop at");
    }
    if (request.pooling != nullptr) {
        embedding_.emplace(model, request.pooling, request.prompt_length);
    }
    if (request.forced_tokens != nullptr) {
        model.check_tokens(request.forced_tokens, request.max_tokens, "forced_tokens");
        forced_tokens_.assign(request.forced_tokens, request.forced_tokens + request.max_tokens);
    }
}

void Generation::score_next(const Request & request, const float * logits, std::deque<TokenReport> & reports) {
    const int32_t token = request.prefix.tokens[next_scored_];
    reports.push_back({request.id(), token, model_.detokenize(&token, 1),
                       logprobs_of(logits, model_.vocabulary_size(), token, prompt_logprobs_), true});
    ++next_scored_;
}

Generation::Choice Generation::next(const Request & request, int32_t index, const float * logits,
                                    std::vector<llama_token_data> & candidates, std::deque<TokenReport> & reports) {
    static const std::vector<int32_t> none;
    const std::vector<int32_t> & avoided = index < min_tokens_ ? stop_tokens_ : none;
    const std::optional<int32_t> sampled =
        forced_tokens_.empty() ? sampler_.sample(logits, avoided, candidates) : forced_tokens_[index];
    Choice choice{};
    choice.token = sampled.value_or(model_.end_tokens().empty() ? 0 : model_.end_tokens()[0]);
    choice.stops = !sampled;
    is_cut_short_ = !sampled && !model_.end_tokens().empty();
    const bool is_stop_token = std::count(stop_tokens_.begin(), stop_tokens_.end(), choice.token) > 0;
    choice.is_last = choice.stops || is_stop_token || index + 1 == request.max_tokens;
    // Some templates close a tool call with an end-of-text token, so the parser sees those too.
    std::string text;
    if (reply_ && sampled && (!is_stop_token || llama_vocab_is_eog(llama_model_get_vocab(&model_.get()), *sampled))) {
        text = reply_->add(*sampled);
    } else if (reports_tokens_ && sampled) {
        text = model_.detokenize(&*sampled, 1);
    }
    if (is_stop_token) {
        text.clear();
    }
    if (!reports_tokens_) {
        return choice;
    }
    TokenReport & report = reports.emplace_back();
    report.request = request.id();
    report.token = choice.token;
    report.text = index + 1 < min_tokens_ ? text : filter_.add(text, choice.is_last);
    reported_bytes_ += report.text.size();
    if (reply_ && filter_.has_stopped()) {
        reply_->truncate(reported_bytes_);
    }
    if (logprobs_ >= 0) {
        report.logprobs = logprobs_of(logits, model_.vocabulary_size(), choice.token, logprobs_);
    }
    choice.stops |= filter_.has_stopped();
    choice.is_last |= choice.stops;
    return choice;
}

} // namespace ggml_paged
