#include "cpp/engine/generation.h"

#include "cpp/common/arguments.h"

namespace ggml_paged {

Generation::Generation(const Model & model, const ggml_paged_engine_request & request, Adapter adapter)
    : model_(model), sampler_(model, request), filter_(request), adapter_(adapter), logprobs_(request.logprobs),
      draft_tokens_(request.draft_tokens), keep_logits_(request.keep_logits), stream_(request.stream) {
    require_range(request.logprobs, -1, 1024, "logprobs");
    require_range(request.draft_tokens, 0, 64, "draft_tokens");
    if (filter_.is_active() && !model.has_tokenizer()) {
        fail(GGML_PAGED_UNSUPPORTED, "this model has no tokenizer, so it has no text to stop at");
    }
    if (request.forced_tokens != nullptr) {
        model.check_tokens(request.forced_tokens, request.max_tokens, "forced_tokens");
        forced_tokens_.assign(request.forced_tokens, request.forced_tokens + request.max_tokens);
    }
}

Generation::Choice Generation::next(const Request & request, int32_t index, const float * logits,
                                    std::vector<llama_token_data> & candidates, std::deque<TokenReport> & reports) {
    const std::optional<int32_t> sampled =
        forced_tokens_.empty() ? sampler_.sample(logits, candidates) : forced_tokens_[index];
    Choice choice{};
    choice.token = sampled.value_or(model_.end_tokens().empty() ? 0 : model_.end_tokens()[0]);
    choice.stops = !sampled;
    choice.is_last = choice.stops || index + 1 == request.max_tokens ||
                     std::count(request.stop_tokens.begin(), request.stop_tokens.end(), choice.token) > 0;
    if (!stream_ && logprobs_ < 0 && !filter_.is_active()) {
        return choice;
    }
    TokenReport & report = reports.emplace_back();
    report.request = request.id();
    report.token = choice.token;
    report.text = filter_.add(sampled ? model_.detokenize(&choice.token, 1) : "", choice.is_last);
    if (logprobs_ >= 0) {
        report.add_logprobs(logits, model_.vocabulary_size(), logprobs_);
    }
    choice.stops |= filter_.has_stopped();
    choice.is_last |= choice.stops;
    return choice;
}

} // namespace ggml_paged
