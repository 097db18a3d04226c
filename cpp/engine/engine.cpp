#include "cpp/engine/engine.h"

#include "cpp/common/arguments.h"
#include "cpp/common/stopwatch.h"
#include "cpp/llama/drafts.h"
#include "cpp/llama/fingerprint.h"
#include "cpp/llama/pool_size.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>

namespace ggml_paged {
namespace {

ggml_paged_scheduler_params scheduler_params(const ggml_paged_engine_params & engine, const Context & context) {
    ggml_paged_scheduler_params params;
    ggml_paged_scheduler_defaults(&params, sizeof(params));
    params.batch_tokens = context.batch_tokens();
    params.max_sequences = engine.max_sequences;
    params.prefix_cache = engine.prefix_cache;
    params.target_tbt = engine.target_tbt;
    return params;
}

std::string scope_of(const Adapter & adapter, const char * salt, const llama_context & context) {
    const Lora * lora = adapter.lora;
    const std::string scope =
        lora != nullptr
            ? adapter_scope(fingerprint_of_adapter(lora->fingerprint, *lora->weights, context), adapter.scale)
            : "";
    return scope + (salt != nullptr ? std::string("/") + salt : "");
}

// True if the logits have no NaN or +infinity, and at least one is finite. A model may rule tokens out with -infinity.
bool can_choose_from(const float * logits, int32_t count) {
    int32_t finite = 0;
    int32_t broken = 0;
    for (int32_t i = 0; i < count; ++i) {
        finite |= logits[i] > -INFINITY ? 1 : 0;
        broken |= logits[i] < INFINITY ? 0 : 1;
    }
    return finite != 0 && broken == 0;
}

// A limit on the tokens of KV that one request may have, with the words for an error that cites it.
struct LengthLimit {
    int32_t tokens;
    const char * source;
    const char * remedy;
};

std::array<LengthLimit, 3> length_limits(const Model & model, const Context & context) {
    return {{
        {context.tables()->pool().cells(), "the pool holds ", " or raise kv_tokens"},
        {context.sequence_tokens(), "a sequence's share of the cache is ", " or raise kv_tokens"},
        {llama_model_n_ctx_train(&model.get()), "the model was trained for ", ""},
    }};
}

} // namespace

Engine::Engine(const ggml_paged_engine_params & params)
    : model_(params.model_path, params.gpu_layers), context_(model_, params),
      scheduler_(context_.tables(), scheduler_params(params, context_)), paces_all_(params.target_tbt > 0),
      shares_(params.prefix_cache) {
    if (context_.takes_drafts()) {
        scheduler_.enable_drafters(draft_support_of(context_.get()));
    }
    if (context_.runs_on_one_gpu()) {
        scheduler_.budget().use_micro_batches(context_.batch_tokens());
    }
}

int32_t Engine::max_length() const {
    int32_t kv_tokens = INT32_MAX;
    for (const LengthLimit & limit : length_limits(model_, context_)) {
        kv_tokens = std::min(kv_tokens, limit.tokens);
    }
    return kv_tokens + 1; // The last token is never computed, and so needs no KV.
}

int32_t Engine::max_embedding_length() const {
    return std::min(max_length() - 1, embeds_in_one_batch(model_) ? context_.batch_capacity() : INT32_MAX);
}

ggml_paged_engine_info Engine::info() const {
    ggml_paged_engine_info info{};
    context_.describe(info);
    info.vocabulary_size = model_.vocabulary_size();
    info.max_length = max_length();
    info.max_prompt_bytes = max_length() * model_.longest_token_bytes();
    info.embedding_size = llama_model_n_embd_out(&model_.get());
    info.max_embedding_length = max_embedding_length();
    info.has_tokenizer = model_.has_tokenizer();
    info.chat_template = llama_model_chat_template(&model_.get(), nullptr);
    info.end_tokens = model_.end_tokens().data();
    info.end_token_count = static_cast<int32_t>(model_.end_tokens().size());
    info.start_text = model_.text_of(llama_vocab_bos);
    info.end_text = model_.text_of(llama_vocab_eos);
    info.adds_start = model_.has_tokenizer() && llama_vocab_get_add_bos(llama_model_get_vocab(&model_.get()));
    info.start_token = model_.has_tokenizer() ? llama_vocab_bos(llama_model_get_vocab(&model_.get())) : -1;
    info.end_token = model_.has_tokenizer() ? llama_vocab_eos(llama_model_get_vocab(&model_.get())) : -1;
    return info;
}

void Engine::load_projector(const char * path) {
    if (projector_) {
        fail(GGML_PAGED_EXISTS, "the engine has a projector already");
    }
    projector_.emplace(model_, context_, path);
}

// Checks the request's length and prompt; the scheduler and Generation check its other fields. The scheduler tests the
// pool's size too, but its error cannot name the engine's kv_tokens.
void Engine::check(const ggml_paged_engine_request & request) const {
    if (request.pooling == nullptr && !context_.keeps_a_cache()) {
        fail(GGML_PAGED_UNSUPPORTED, "this model keeps no cache, so it can embed a text but cannot generate");
    }
    if (request.pooling != nullptr && request.prompt_length > max_embedding_length()) {
        fail(GGML_PAGED_TOO_LARGE, "a text of ", request.prompt_length, " tokens is longer than the ",
             max_embedding_length(), " that can be embedded: truncate it",
             max_embedding_length() < max_length() - 1 ? " or raise batch_tokens" : "");
    }
    const int64_t needed = int64_t{request.prompt_length} + request.max_tokens - 1;
    for (const LengthLimit & limit : length_limits(model_, context_)) {
        if (needed > limit.tokens) {
            fail(GGML_PAGED_TOO_LARGE, "a prompt of ", request.prompt_length, " tokens with max_tokens ",
                 request.max_tokens, " needs ", needed, " tokens of KV but ", limit.source, limit.tokens,
                 ": shorten it", limit.remedy);
        }
    }
    if (request.chat == nullptr) {
        require_range(request.image_count, 0, 0, "image_count, in a request with no chat,");
        model_.check_tokens(request.prompt, request.prompt_length, "the prompt");
    }
}

std::optional<Drafter> Engine::drafter_for(const ggml_paged_engine_request & request, AnswerGrammar grammar,
                                           std::optional<std::string> scope) const {
    require_range(request.draft_tokens, -1, 64, "draft_tokens");
    require_range(request.prediction_length, 0, max_length(), "the length of the prediction");
    model_.check_tokens(request.prediction, request.prediction_length, "the prediction");
    const int32_t by_default = uses_only_the_cpu(context_.get()) ? Drafter::max_drafts : 0;
    const int32_t limit = request.draft_tokens < 0 ? by_default : request.draft_tokens;
    if (limit == 0 || !context_.takes_drafts()) {
        return std::nullopt;
    }
    return Drafter(limit, shares_ ? std::move(scope) : std::nullopt,
                   {request.prompt, request.prompt + request.prompt_length},
                   {request.prediction, request.prediction + request.prediction_length},
                   lookahead_for(*llama_model_get_vocab(&model_.get()), std::move(grammar), request.prompt_length));
}

int64_t Engine::submit(ggml_paged_engine_request request) {
    ChatRequest chat;
    std::vector<int32_t> chat_tokens;
    if (request.chat != nullptr) {
        chat = ChatRequest(model_, projector_ ? &*projector_ : nullptr, context_, request, max_length());
        chat_tokens = std::move(chat.tokens);
        request.prompt = chat_tokens.data();
        request.prompt_length = static_cast<int32_t>(chat_tokens.size());
    }
    if (request.pooling != nullptr) {
        request.max_tokens = 1; // The scheduler ends a request at a sampled token.
    } else if (request.clips_max_tokens && request.prompt_length >= 0) {
        request.max_tokens = std::min(request.max_tokens, std::max(max_length() - request.prompt_length, 1));
    }
    check(request);
    Generation generation(model_, request, model_.adapter(request.adapter, request.adapter_scale), std::move(chat));
    const std::string scope = scope_of(generation.adapter(), request.cache_salt, context_.get());

    ggml_paged_request queued;
    ggml_paged_request_defaults(&queued, sizeof(queued));
    queued.prompt = request.prompt;
    queued.prompt_length = request.prompt_length;
    queued.max_tokens = request.max_tokens;
    queued.stop_tokens = generation.stop_tokens().data();
    queued.stop_token_count = static_cast<int32_t>(generation.stop_tokens().size());
    queued.scope = scope.data();
    queued.scope_bytes = scope.size();
    queued.priority = request.priority;
    queued.share = request.share < 0 ? !request.keep_logits : request.share > 0;
    queued.keep = request.keep;
    queued.parent = request.parent;
    const Embedding * embedding = generation.embedding();
    const ImagePrompt * images = generation.images();
    const int64_t id = scheduler_.submit(
        queued,
        {paces_all_ || request.stream, embedding != nullptr ? embedding->max_reuse() : generation.first_unscored(),
         drafter_for(request, generation.take_grammar_source(), queued.share ? std::optional(scope) : std::nullopt),
         embedding == nullptr || !embeds_in_one_batch(model_), images != nullptr ? &images->prefix() : nullptr});
    try {
        generations_.emplace(id, std::move(generation));
    } catch (...) {
        scheduler_.abort(id);
        throw;
    }
    return id;
}

void Engine::abort(int64_t id) {
    scheduler_.abort(id);
    generations_.erase(id);
    const auto is_aborted = [&](const TokenReport & report) { return report.request == id; };
    reports_.erase(std::remove_if(reports_.begin(), reports_.end(), is_aborted), reports_.end());
}

void Engine::run(double seconds) {
    const double end = now_in_seconds() + seconds;
    do {
        step();
    } while (!logits_.empty() && !streamed_ && kept_logits_.empty() && !scheduler_.has_result() &&
             now_in_seconds() < end);
}

// Everything that can fail happens before any sampler's state advances, so that a failed step can be run again.
void Engine::step() {
    kept_logits_.clear();
    logits_.clear();
    saved_logits_.clear();
    sampled_.clear();
    failed_.clear();
    streamed_ = false;
    const Scheduler::Step & step = scheduler_.next_step();
    if (step.empty()) {
        if (scheduler_.waits_for_memory()) {
            pause_for_memory();
        }
        return;
    }
    try {
        compute(step);
        if (!failed_.empty()) {
            fail(GGML_PAGED_BAD_MODEL, "the logits hold nan or inf: the model or the adapter may be damaged, or the "
                                       "adapter's scale too large");
        }
        for (size_t i = 0; i < step.size(); ++i) {
            if (generations_.at(step[i].request).embeds()) {
                pool(step[i], &logits_[first_logits_[i]]);
            } else {
                sample(step[i], &logits_[first_logits_[i]]);
            }
        }
        scheduler_.commit(sampled_.data(), static_cast<int32_t>(sampled_.size()));
    } catch (...) {
        kept_logits_.clear();
        scheduler_.cancel_step();
        if (!failed_.empty()) {
            context_.erase_overflow();
        }
        throw;
    }
    if (scheduler_.is_idle()) {
        try_or_skip([&] { context_.on_idle(); });
    }
}

// Computes the step as one batch, plus a batch for each adapter that cannot be set for single sequences. Embeddings
// have batches of their own. A batch's
// chunks are sorted by sequence id, because a cache that is not unified computes only neighbouring sequences together.
void Engine::compute(const Scheduler::Step & step) {
    if (context_.takes_drafts()) {
        expect_drafts(context_.get(), step[0].drafts);
    }
    batch_adapters_.clear();
    for (const ggml_paged_chunk & chunk : step) {
        const Adapter & adapter = generations_.at(chunk.request).adapter();
        batch_adapters_.push_back(context_.try_set_adapter(chunk.sequence, adapter) ? Adapter() : adapter);
    }
    const auto batch_of = [&](size_t i) {
        return std::pair(generations_.at(step[i].request).embeds(), batch_adapters_[i].key());
    };
    order_.resize(step.size());
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) {
        return std::pair(batch_of(a), step[a].sequence) < std::pair(batch_of(b), step[b].sequence);
    });
    first_logits_.resize(step.size());
    for (size_t first = 0, last = 0; first < step.size(); first = last) {
        int32_t room = context_.batch_capacity();
        do {
            room -= step[order_[last++]].length;
        } while (last < step.size() && batch_of(order_[last]) == batch_of(order_[first]) &&
                 step[order_[last]].length <= room);
        compute_batch(step, first, last);
    }
}

// Computes the images that the chunk starts with, if there are any. A failure is the fault of the chunk's request.
void Engine::compute_images(const ggml_paged_chunk & chunk) {
    ImagePrompt * images = generations_.at(chunk.request).images();
    if (images == nullptr || images->prefix().input_tokens_at(chunk.position) == 0) {
        return;
    }
    try {
        images->compute(context_, chunk);
    } catch (...) {
        failed_.push_back(chunk.request);
        throw;
    }
    if (chunk.position + chunk.length >= images->prefix().input_ends.back()) {
        images->release();
    }
}

// Returns how many of the chunk's last tokens need logits, to be sampled from or to score the prompt, or embeddings.
int32_t Engine::needed_logits(const ggml_paged_chunk & chunk) const {
    const Generation & generation = generations_.at(chunk.request);
    const int32_t scored =
        generation.embeds() ? chunk.length : chunk.position + chunk.length - generation.first_unscored();
    return std::max(chunk.samples ? 1 + chunk.drafts : 0, scored);
}

// Computes the chunks order_[first] to order_[last - 1], which make one batch, and appends their logits to
// `logits_`.
void Engine::compute_batch(const Scheduler::Step & step, size_t first, size_t last) {
    const auto outputs_of = [&](const ggml_paged_chunk & chunk) {
        return generations_.at(chunk.request).keeps_logits() ? chunk.length : needed_logits(chunk);
    };
    const auto prefix_of = [&](const ggml_paged_chunk & chunk) -> const Prefix & {
        return scheduler_.unfinished(chunk.request)->prefix;
    };
    context_.start_batch(batch_adapters_[order_[first]], generations_.at(step[order_[first]].request).embeds());
    for (size_t i = first; i < last; ++i) {
        const ggml_paged_chunk & chunk = step[order_[i]];
        compute_images(chunk);
        context_.add(chunk, prefix_of(chunk), outputs_of(chunk));
    }
    context_.compute();

    const int32_t size = context_.output_size();
    int32_t row = 0;
    for (size_t i = first; i < last; ++i) {
        const ggml_paged_chunk & chunk = step[order_[i]];
        const int32_t first_output = chunk.length - outputs_of(chunk);
        const int32_t first_needed = chunk.length - needed_logits(chunk);
        first_logits_[order_[i]] = logits_.size();
        const int32_t image_tokens = prefix_of(chunk).input_tokens_at(chunk.position);
        logits_.resize(logits_.size() + image_tokens);
        for (int32_t t = image_tokens; t < chunk.length; ++t, ++row) {
            const float * logits = t >= first_output ? context_.output(row, chunk.sequence) : nullptr;
            if (t >= first_needed && !can_choose_from(logits, size) &&
                (failed_.empty() || failed_.back() != chunk.request)) {
                failed_.push_back(chunk.request);
            }
            if (logits != nullptr && last < step.size()) {
                logits = saved_logits_.emplace_back(logits, logits + size).data();
            }
            logits_.push_back(logits);
        }
    }
}

void Engine::pool(const ggml_paged_chunk & chunk, const float * const * embeddings) {
    Embedding & embedding = *generations_.at(chunk.request).embedding();
    for (int32_t t = 0; t < chunk.length; ++t) {
        embedding.add(chunk.position + t, embeddings[t]);
    }
    if (chunk.samples) {
        sampled_.push_back(0);
    }
}

// Samples the chunk's next token, and verifies any draft tokens: sampling continues for as long as each sampled token
// equals the draft. The scheduler's commit applies the same rule.
void Engine::sample(const ggml_paged_chunk & chunk, const float * const * logits) {
    Generation & generation = generations_.at(chunk.request);
    const Request & request = *scheduler_.unfinished(chunk.request);
    while (generation.first_unscored() < chunk.position + chunk.length) {
        generation.score_next(request, logits[generation.first_unscored() - chunk.position], reports_);
    }
    int32_t accepted = chunk.length - chunk.drafts; // How many of the chunk's tokens are known to be correct.
    if (chunk.samples) {
        const size_t end = sampled_.size() + 1 + chunk.drafts;
        for (int32_t index = request.generated();; ++index, ++accepted) {
            const Generation::Choice choice =
                generation.next(request, index, logits[accepted - 1], candidates_, reports_);
            sampled_.push_back(choice.token);
            if (choice.stops) {
                scheduler_.stop_after(chunk.request, index + 1);
            }
            if (choice.is_last || accepted == chunk.length || choice.token != chunk.tokens[accepted]) {
                break;
            }
        }
        sampled_.resize(end, -1);
        streamed_ |= generation.streams();
        if (chunk.drafts > 0) {
            accept_drafts(context_.get(), chunk.sequence, accepted - (chunk.length - chunk.drafts));
        }
    }
    for (int32_t t = 0; generation.keeps_logits() && t < accepted; ++t) {
        kept_logits_.push_back({chunk.request, chunk.position + t, logits[t]});
    }
}

std::optional<ggml_paged_token> Engine::take_token() {
    if (reports_.empty()) {
        return std::nullopt;
    }
    const TokenReport & r = taken_report_ = std::move(reports_.front());
    reports_.pop_front();
    return ggml_paged_token{r.request,
                            r.token,
                            r.logprobs.chosen,
                            r.text.c_str(),
                            r.text.size(),
                            r.logprobs.top_tokens.data(),
                            r.logprobs.top.data(),
                            static_cast<int32_t>(r.logprobs.top.size()),
                            r.is_prompt};
}

std::optional<ggml_paged_result> Engine::take_result() {
    auto result = scheduler_.take_result();
    if (result) {
        auto entry = generations_.extract(result->request);
        Generation & generation = entry.mapped();
        if (generation.is_cut_short()) {
            result->finish_reason = GGML_PAGED_FINISH_LENGTH;
        } else if (generation.embeds()) {
            result->finish_reason = GGML_PAGED_FINISH_STOP;
            result->length = 0;
        }
        taken_answer_.emplace(generation, result->finish_reason == GGML_PAGED_FINISH_LENGTH);
    }
    return result;
}

const ggml_paged_answer & Engine::taken_answer() const {
    if (!taken_answer_) {
        fail(GGML_PAGED_OUT_OF_ORDER, "there is no answer: take a result first");
    }
    return taken_answer_->get();
}

} // namespace ggml_paged
