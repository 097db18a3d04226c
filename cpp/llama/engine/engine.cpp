#include "cpp/llama/engine/engine.h"

#include "cpp/common/arguments.h"

#include <algorithm>
#include <cmath>
#include <numeric>

namespace ggml_paged {
namespace {

// Below this, dividing the logits could overflow, and the draw is all but greedy anyway.
constexpr float min_temperature = 1e-5F;

ggml_paged_scheduler_params scheduler_params(const ggml_paged_engine_params & engine, const Context & context) {
    ggml_paged_scheduler_params params;
    ggml_paged_scheduler_defaults(&params, sizeof(params));
    params.batch_tokens = std::min(engine.batch_tokens, context.batch_tokens());
    params.max_sequences = engine.max_sequences;
    return params;
}

llama_sampler_ptr make_sampler(const ggml_paged_engine_request & request) {
    if (request.temperature < min_temperature) {
        return nullptr;
    }
    llama_sampler_ptr chain(llama_sampler_chain_init(llama_sampler_chain_default_params()));
    llama_sampler_chain_add(chain.get(), llama_sampler_init_temp(request.temperature));
    llama_sampler_chain_add(chain.get(), llama_sampler_init_dist(request.seed));
    return chain;
}

} // namespace

Engine::Engine(const ggml_paged_engine_params & params)
    : model_(params.model_path, params.gpu_layers), context_(model_, params),
      scheduler_(context_.tables(), scheduler_params(params, context_)) {}

ggml_paged_engine_info Engine::info() const {
    ggml_paged_engine_info info{};
    context_.describe(info);
    info.vocabulary_size = model_.vocabulary_size();
    info.max_length =
        std::min({tables().pool().slots(), context_.sequence_tokens(), llama_model_n_ctx_train(&model_.get())}) + 1;
    info.has_tokenizer = model_.has_tokenizer();
    info.chat_template = llama_model_chat_template(&model_.get(), nullptr);
    return info;
}

// The scheduler checks the rest.
void Engine::check(const ggml_paged_engine_request & request) const {
    model_.check_tokens(request.prompt, request.prompt_length, "the prompt");
    if (request.forced_tokens != nullptr) {
        model_.check_tokens(request.forced_tokens, request.max_tokens, "forced_tokens");
    }
    if (!std::isfinite(request.temperature) || request.temperature < 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "temperature is ", request.temperature, " but must be 0 or more");
    }
    const int64_t needed = int64_t{request.prompt_length} + request.max_tokens - 1;
    const auto require_room = [&](int32_t limit, const char * holder, const char * remedy) {
        if (needed > limit) {
            fail(GGML_PAGED_TOO_LARGE, "a prompt of ", request.prompt_length, " tokens with max_tokens ",
                 request.max_tokens, " needs ", needed, " tokens of KV but ", holder, limit, ": shorten it", remedy);
        }
    };
    require_room(tables().pool().slots(), "the pool holds ", " or raise kv_tokens");
    require_room(context_.sequence_tokens(), "a sequence's share of the cache is ", " or raise kv_tokens");
    require_room(llama_model_n_ctx_train(&model_.get()), "the model was trained for ", "");
}

int64_t Engine::submit(const ggml_paged_engine_request & request) {
    check(request);
    Sampling sampling{make_sampler(request), {}, request.prompt_length, request.keep_logits};
    if (request.forced_tokens != nullptr) {
        sampling.forced_tokens.assign(request.forced_tokens, request.forced_tokens + request.max_tokens);
    }

    ggml_paged_request queued;
    ggml_paged_request_defaults(&queued, sizeof(queued));
    queued.prompt = request.prompt;
    queued.prompt_length = request.prompt_length;
    queued.max_tokens = request.max_tokens;
    if (!request.ignore_eos) {
        queued.stop_tokens = model_.end_tokens().data();
        queued.stop_token_count = static_cast<int32_t>(model_.end_tokens().size());
    }
    const int64_t id = scheduler_.submit(queued);
    try {
        sampling_.emplace(id, std::move(sampling));
    } catch (...) {
        scheduler_.abort(id);
        throw;
    }
    return id;
}

void Engine::abort(int64_t id) {
    scheduler_.abort(id);
    sampling_.erase(id);
}

void Engine::step() {
    kept_logits_.clear();
    const Scheduler::Step & step = scheduler_.next_step();
    if (step.empty()) {
        return;
    }
    try {
        compute(step);
        sample(step);
        scheduler_.commit(sampled_.data(), static_cast<int32_t>(sampled_.size()));
    } catch (...) {
        kept_logits_.clear();
        scheduler_.cancel_step();
        throw;
    }
}

void Engine::compute(const Scheduler::Step & step) {
    // In order of sequence, because a cache that is not unified computes only neighbouring sequences together.
    order_.resize(step.size());
    std::iota(order_.begin(), order_.end(), 0);
    std::sort(order_.begin(), order_.end(), [&](size_t a, size_t b) { return step[a].sequence < step[b].sequence; });

    first_rows_.resize(step.size());
    context_.start_batch();
    for (const size_t i : order_) {
        first_rows_[i] = context_.add(step[i], sampling_.at(step[i].request).keep_logits);
    }
    context_.compute();
}

void Engine::sample(const Scheduler::Step & step) {
    sampled_.clear();
    for (size_t i = 0; i < step.size(); ++i) {
        const ggml_paged_chunk & chunk = step[i];
        const Sampling & sampling = sampling_.at(chunk.request);
        for (int32_t t = 0; sampling.keep_logits && t < chunk.length; ++t) {
            kept_logits_.push_back({chunk.request, chunk.position + t, context_.logits(first_rows_[i] + t)});
        }
        if (chunk.samples) {
            sampled_.push_back(next_token(sampling, chunk, first_rows_[i] + chunk.length - 1));
        }
    }
}

int32_t Engine::next_token(const Sampling & sampling, const ggml_paged_chunk & chunk, int32_t row) {
    if (!sampling.forced_tokens.empty()) {
        return sampling.forced_tokens[chunk.position + chunk.length - sampling.prompt_length];
    }
    const float * logits = context_.logits(row);
    if (logits == nullptr) {
        fail(GGML_PAGED_BAD_MODEL, "this model gives no logits, so it cannot generate");
    }
    const float * top = std::max_element(logits, logits + model_.vocabulary_size());
    if (!std::isfinite(*top)) {
        fail(GGML_PAGED_BAD_MODEL, "the logits of request ", chunk.request, " are ", *top,
             ": the model may be damaged");
    }
    return sampling.sampler ? context_.sample(*sampling.sampler, row) : static_cast<int32_t>(top - logits);
}

std::optional<ggml_paged_result> Engine::take_result() {
    const auto result = scheduler_.take_result();
    if (result) {
        sampling_.erase(result->request);
    }
    return result;
}

} // namespace ggml_paged
