// Implements ggml_paged/engine.h: checks the arguments, calls Engine, and turns exceptions into status codes.
#include "cpp/common/arguments.h"
#include "cpp/engine/engine.h"
#include "cpp/engine/errors.h"
#include "ggml_paged/engine.h"

using namespace ggml_paged;

struct ggml_paged_engine : Engine {
    using Engine::Engine;

    // These keep the results of the latest tokenize and detokenize calls alive for the caller.
    std::vector<int32_t> tokens;
    std::string text;
};

void ggml_paged_engine_defaults(ggml_paged_engine_params * params, size_t size) {
    ggml_paged_scheduler_params scheduler;
    ggml_paged_scheduler_defaults(&scheduler, sizeof(scheduler));
    ggml_paged_engine_params defaults{};
    defaults.kv_type = "f16";
    defaults.kv_tokens = -1;
    defaults.max_sequences = scheduler.max_sequences;
    defaults.block_size = default_block_size;
    defaults.batch_tokens = -1;
    defaults.gpu_layers = -1;
    defaults.snapshot_bytes = -1;
    defaults.target_tbt = GGML_PAGED_TARGET_TBT_AUTO;
    ggml_paged_swap_params swap;
    ggml_paged_swap_defaults(&swap, sizeof(swap));
    defaults.store_bytes = swap.store_bytes;
    defaults.prefix_cache = defaults.paged = defaults.flash_attention = defaults.kv_unified = true;
    write_defaults(defaults, params, size);
}

void ggml_paged_engine_request_defaults(ggml_paged_engine_request * request, size_t size) {
    ggml_paged_request queued;
    ggml_paged_request_defaults(&queued, sizeof(queued));
    ggml_paged_engine_request defaults{};
    defaults.max_tokens = queued.max_tokens;
    defaults.seed = LLAMA_DEFAULT_SEED;
    defaults.top_p = defaults.typical_p = defaults.repeat_penalty = defaults.adapter_scale = 1;
    defaults.penalty_window = 64;
    defaults.first_scored = 1;
    defaults.logprobs = defaults.prompt_logprobs = defaults.adapter = defaults.share = defaults.draft_tokens = -1;
    defaults.parent = queued.parent;
    write_defaults(defaults, request, size);
}

void ggml_paged_engine_set_quiet(bool quiet) {
    set_llama_quiet(quiet);
    if (quiet) {
        silence_templates();
    }
}

ggml_paged_status ggml_paged_engine_create(const ggml_paged_engine_params * params, ggml_paged_engine ** engine) {
    return guard([&] {
        auto & out = required(engine, "engine");
        out = new ggml_paged_engine(read_params(params, ggml_paged_engine_defaults));
    });
}

ggml_paged_status ggml_paged_engine_measure(const ggml_paged_engine_params * params, int32_t * kv_tokens, bool * fits) {
    return guard([&] {
        required(kv_tokens, "kv_tokens");
        required(fits, "fits");
        const ggml_paged_engine_params given = read_params(params, ggml_paged_engine_defaults);
        const Model model(given.model_path, given.gpu_layers, Model::Weights::only_measured);
        std::string warning;
        *kv_tokens = measure_kv_tokens(model, given, warning);
        *fits = warning.empty();
    });
}

void ggml_paged_engine_free(ggml_paged_engine * engine) {
    delete engine;
}

ggml_paged_status ggml_paged_engine_tokenize(ggml_paged_engine * engine, const char * text, size_t bytes,
                                             const int32_t ** tokens, int32_t * count) {
    return guard([&] {
        const Model & model = required(engine, "engine").model();
        required(tokens, "tokens");
        required(count, "count");
        engine->tokens = model.tokenize({&required(text, "text"), bytes});
        *tokens = engine->tokens.data();
        *count = static_cast<int32_t>(engine->tokens.size());
    });
}

ggml_paged_status ggml_paged_engine_detokenize(ggml_paged_engine * engine, const int32_t * tokens, int32_t count,
                                               const char ** text, size_t * bytes) {
    return guard([&] {
        const Model & model = required(engine, "engine").model();
        required(text, "text");
        required(bytes, "bytes");
        engine->text = model.detokenize(tokens, count);
        *text = engine->text.c_str();
        *bytes = engine->text.size();
    });
}

ggml_paged_status ggml_paged_engine_apply_template(ggml_paged_engine * engine, const char * chat, const char ** text,
                                                   size_t * bytes) {
    return guard([&] {
        Model & model = required(engine, "engine").model();
        required(text, "text");
        required(bytes, "bytes");
        engine->text = model.chat_templates().apply(&required(chat, "chat"));
        *text = engine->text.c_str();
        *bytes = engine->text.size();
    });
}

ggml_paged_status ggml_paged_engine_tokenize_chat(ggml_paged_engine * engine, const char * chat,
                                                  const int32_t ** tokens, int32_t * count) {
    return guard([&] {
        Model & model = required(engine, "engine").model();
        required(tokens, "tokens");
        required(count, "count");
        engine->tokens = tokenize_chat(model, &required(chat, "chat"), engine->max_length());
        *tokens = engine->tokens.data();
        *count = static_cast<int32_t>(engine->tokens.size());
    });
}

ggml_paged_status ggml_paged_template_calls_tools(const char * chat_template, bool * calls_tools) {
    return guard([&] {
        bool & out = required(calls_tools, "calls_tools");
        out = can_call_tools(&required(chat_template, "chat_template"));
    });
}

ggml_paged_status ggml_paged_engine_load_projector(ggml_paged_engine * engine, const char * path) {
    return guard([&] { required(engine, "engine").load_projector(&required(path, "path")); });
}

ggml_paged_status ggml_paged_engine_submit(ggml_paged_engine * engine, const ggml_paged_engine_request * request,
                                           int64_t * id) {
    return guard([&] {
        auto & out = required(id, "id");
        out = required(engine, "engine")
                  .submit(read_params(&required(request, "request"), ggml_paged_engine_request_defaults));
    });
}

ggml_paged_status ggml_paged_engine_abort(ggml_paged_engine * engine, int64_t id) {
    return guard([&] { required(engine, "engine").abort(id); });
}

ggml_paged_status ggml_paged_engine_step(ggml_paged_engine * engine) {
    return guard([&] { required(engine, "engine").step(); });
}

ggml_paged_status ggml_paged_engine_get_failed(const ggml_paged_engine * engine, const int64_t ** ids,
                                               int32_t * count) {
    return guard([&] {
        const std::vector<int64_t> & failed = required(engine, "engine").failed();
        required(ids, "ids");
        required(count, "count");
        *ids = failed.data();
        *count = static_cast<int32_t>(failed.size());
    });
}

ggml_paged_status ggml_paged_engine_run(ggml_paged_engine * engine, double seconds) {
    return guard([&] { required(engine, "engine").run(seconds); });
}

ggml_paged_status ggml_paged_engine_take_token(ggml_paged_engine * engine, ggml_paged_token * token, size_t size,
                                               bool * found) {
    return guard(
        [&] { write_if_found([&] { return required(engine, "engine").take_token(); }, token, size, found, "token"); });
}

ggml_paged_status ggml_paged_engine_load_adapter(ggml_paged_engine * engine, const char * path, int32_t * adapter) {
    return guard([&] {
        int32_t & out = required(adapter, "adapter");
        out = required(engine, "engine").model().load_adapter(path);
    });
}

ggml_paged_status ggml_paged_engine_save(ggml_paged_engine * engine) {
    return guard([&] { required(engine, "engine").save(); });
}

ggml_paged_status ggml_paged_engine_take_warning(ggml_paged_engine * engine, const char ** text) {
    return guard([&] {
        const char *& out = required(text, "text");
        out = required(engine, "engine").context().take_warning();
    });
}

ggml_paged_status ggml_paged_engine_trim(ggml_paged_engine * engine, bool evict) {
    return guard([&] { required(engine, "engine").context().trim(evict); });
}

ggml_paged_status ggml_paged_engine_get_logits(const ggml_paged_engine * engine, int32_t index,
                                               ggml_paged_logits * logits, size_t size, bool * found) {
    return guard([&] {
        const std::vector<ggml_paged_logits> & kept = required(engine, "engine").kept_logits();
        require_at_least(index, 0, "index");
        write_if_found(
            [&] { return static_cast<size_t>(index) < kept.size() ? std::optional(kept[index]) : std::nullopt; },
            logits, size, found, "logits");
    });
}

ggml_paged_status ggml_paged_engine_take_result(ggml_paged_engine * engine, ggml_paged_result * result, size_t size,
                                                bool * found) {
    return guard([&] {
        write_if_found([&] { return required(engine, "engine").take_result(); }, result, size, found, "result");
    });
}

ggml_paged_status ggml_paged_engine_get_answer(const ggml_paged_engine * engine, ggml_paged_answer * answer,
                                               size_t size) {
    return guard([&] {
        const Engine & checked = required(engine, "engine");
        required(answer, "answer");
        write_struct(checked.taken_answer(), answer, size, "answer");
    });
}

ggml_paged_status ggml_paged_engine_get_info(const ggml_paged_engine * engine, ggml_paged_engine_info * info,
                                             size_t size) {
    return guard([&] { write_struct(required(engine, "engine").info(), info, size, "info"); });
}

ggml_paged_status ggml_paged_engine_get_cache_stats(const ggml_paged_engine * engine, ggml_paged_cache_stats * stats,
                                                    size_t size) {
    return guard([&] { write_struct(required(engine, "engine").tables().stats(), stats, size, "stats"); });
}

ggml_paged_status ggml_paged_engine_get_scheduler_stats(const ggml_paged_engine * engine,
                                                        ggml_paged_scheduler_stats * stats, size_t size) {
    return guard([&] { write_struct(required(engine, "engine").scheduler().stats(), stats, size, "stats"); });
}

ggml_paged_status ggml_paged_engine_get_blocks(const ggml_paged_engine * engine, int32_t blocks, int32_t * sequences,
                                               int32_t * tokens) {
    return guard([&] {
        const Tables & tables = required(engine, "engine").tables();
        require_range(blocks, tables.pool().blocks(), tables.pool().blocks(), "blocks");
        require_array(sequences, blocks, "sequences");
        require_array(tokens, blocks, "tokens");
        const std::vector<int32_t> holders = tables.block_holders();
        for (int32_t block = 0; block < blocks; ++block) {
            sequences[block] = holders[block];
            tokens[block] = tables.pool().fill(block);
        }
    });
}

ggml_paged_status ggml_paged_engine_check(const ggml_paged_engine * engine) {
    return guard([&] { required(engine, "engine").context().check(); });
}
