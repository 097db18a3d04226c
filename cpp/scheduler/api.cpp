// Implements the C API of ggml_paged/scheduler.h.
#include "cpp/cache/handle.h"
#include "cpp/common/arguments.h"
#include "cpp/scheduler/scheduler.h"
#include "ggml_paged/scheduler.h"

using namespace ggml_paged;

struct ggml_paged_scheduler {
    ggml_paged_scheduler(ggml_paged_cache & cache, const ggml_paged_scheduler_params & params)
        : scheduler(cache.tables, params),
          scheduled_tokens(std::make_shared<std::vector<int32_t>>(params.max_sequences)) {
        cache.scheduled_tokens = scheduled_tokens;
    }

    Scheduler scheduler;
    std::shared_ptr<std::vector<int32_t>> scheduled_tokens; // see ggml_paged_cache
};

namespace {

Scheduler & scheduler_of(ggml_paged_scheduler * handle) {
    return required(handle, "scheduler").scheduler;
}

const Scheduler & scheduler_of(const ggml_paged_scheduler * handle) {
    return required(handle, "scheduler").scheduler;
}

} // namespace

void ggml_paged_scheduler_defaults(ggml_paged_scheduler_params * params, size_t size) {
    ggml_paged_scheduler_params defaults{};
    defaults.batch_tokens = 512;
    defaults.max_sequences = 64;
    defaults.watermark = 0.01F;
    defaults.ageing_steps = 256;
    defaults.prefix_cache = true;
    write_defaults(defaults, params, size);
}

void ggml_paged_request_defaults(ggml_paged_request * request, size_t size) {
    ggml_paged_request defaults{};
    defaults.max_tokens = 16;
    defaults.share = true;
    defaults.parent = -1;
    write_defaults(defaults, request, size);
}

ggml_paged_status ggml_paged_scheduler_create(ggml_paged_cache * cache, const ggml_paged_scheduler_params * params,
                                              ggml_paged_scheduler ** scheduler) {
    return guard([&] {
        auto & out = required(scheduler, "scheduler");
        if (!required(cache, "cache").scheduled_tokens.expired()) {
            fail(GGML_PAGED_EXISTS, "the cache already has a scheduler");
        }
        out = new ggml_paged_scheduler(*cache, read_params(params, ggml_paged_scheduler_defaults));
    });
}

void ggml_paged_scheduler_free(ggml_paged_scheduler * scheduler) {
    delete scheduler;
}

ggml_paged_status ggml_paged_scheduler_submit(ggml_paged_scheduler * scheduler, const ggml_paged_request * request,
                                              int64_t * id) {
    return guard([&] {
        auto & out = required(id, "id");
        out = scheduler_of(scheduler).submit(read_params(&required(request, "request"), ggml_paged_request_defaults));
    });
}

ggml_paged_status ggml_paged_scheduler_abort(ggml_paged_scheduler * scheduler, int64_t id) {
    return guard([&] { scheduler_of(scheduler).abort(id); });
}

ggml_paged_status ggml_paged_scheduler_set_draft(ggml_paged_scheduler * scheduler, int64_t id, const int32_t * tokens,
                                                 int32_t count) {
    return guard([&] { scheduler_of(scheduler).set_draft(id, tokens, count); });
}

ggml_paged_status ggml_paged_scheduler_stop_after(ggml_paged_scheduler * scheduler, int64_t id, int32_t tokens) {
    return guard([&] { scheduler_of(scheduler).stop_after(id, tokens); });
}

ggml_paged_status ggml_paged_scheduler_next_step(ggml_paged_scheduler * scheduler, int32_t * chunks) {
    return guard([&] {
        auto & out = required(chunks, "chunks");
        out = static_cast<int32_t>(scheduler_of(scheduler).next_step().size());
        for (const ggml_paged_chunk & chunk : scheduler_of(scheduler).step()) {
            (*scheduler->scheduled_tokens)[chunk.sequence] = chunk.length;
        }
    });
}

ggml_paged_status ggml_paged_scheduler_get_chunk(const ggml_paged_scheduler * scheduler, int32_t index,
                                                 ggml_paged_chunk * chunk, size_t size) {
    return guard([&] {
        const Scheduler::Step & step = scheduler_of(scheduler).step();
        if (index < 0 || static_cast<size_t>(index) >= step.size()) {
            fail(GGML_PAGED_NOT_FOUND, "there is no chunk ", index, ": the step has ", step.size());
        }
        write_struct(step[index], chunk, size, "chunk");
    });
}

ggml_paged_status ggml_paged_scheduler_commit(ggml_paged_scheduler * scheduler, const int32_t * sampled,
                                              int32_t count) {
    return guard([&] { scheduler_of(scheduler).commit(sampled, count); });
}

ggml_paged_status ggml_paged_scheduler_cancel_step(ggml_paged_scheduler * scheduler) {
    return guard([&] {
        for (const ggml_paged_chunk & chunk : scheduler_of(scheduler).step()) {
            (*scheduler->scheduled_tokens)[chunk.sequence] = 0;
        }
        scheduler_of(scheduler).cancel_step();
    });
}

ggml_paged_status ggml_paged_scheduler_take_result(ggml_paged_scheduler * scheduler, ggml_paged_result * result,
                                                   size_t size, bool * found) {
    return guard(
        [&] { write_if_found([&] { return scheduler_of(scheduler).take_result(); }, result, size, found, "result"); });
}

ggml_paged_status ggml_paged_scheduler_get_stats(const ggml_paged_scheduler * scheduler,
                                                 ggml_paged_scheduler_stats * stats, size_t size) {
    return guard([&] { write_struct(scheduler_of(scheduler).stats(), stats, size, "stats"); });
}
