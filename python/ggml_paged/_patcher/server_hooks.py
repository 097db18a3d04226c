"""The lines that llama-server's files gain. docs/forks.md says what each is for."""

from . import versions
from .patterns import FIRST_INCLUDE, SERVER, SERVER_CONTEXT, Pattern, before, code, function, route, struct
from .places import Hook

_COMMON = "tools/server/server-common.h"
_COMMON_SOURCE = "tools/server/server-common.cpp"
_MAIN = "tools/server/server.cpp"
_QUEUE = "tools/server/server-queue.cpp"
_TASK = "tools/server/server-task.h"
_TASK_SOURCE = "tools/server/server-task.cpp"

_END_OF_STRUCT = Pattern(r"\n\};", "};")
_SLOT = struct("server_slot")
_PRE_DECODE = (SERVER, function("pre_decode"))
_TASKS = (SERVER, function("process_single_task"))

SERVER_HOOKS = (
    Hook(
        "request declarations",
        _TASK,
        '#include "ggml-paged-requests.h"',
        after=(struct("server_task_result_error"), _END_OF_STRUCT),
    ),
    Hook(
        "server declarations",
        SERVER_CONTEXT,
        '#include "ggml-paged-server.h"',
        after=(before(code("struct server_context_impl {")),),
    ),
    Hook(
        "server state",
        SERVER_CONTEXT,
        "    std::unique_ptr<ggml_paged::hooks::Server<server_context_impl>> paged; "
        "template <typename> friend class ggml_paged::hooks::Server; "
        "template <typename> friend class ggml_paged::hooks::ServerSlots; "
        "friend struct ggml_paged::by_version::ServerAccess;",
        within=(SERVER,),
    ),
    Hook(
        "server start",
        SERVER_CONTEXT,
        "        if (!ggml_paged::hooks::Server<server_context_impl>::start(*this)) return false;",
        within=(SERVER, function("load_model")),
        after=(code("params = params_base;"),),
    ),
    Hook("server end", SERVER_CONTEXT, "        paged.reset();", within=(SERVER, function("destroy"))),
    Hook(
        "server stop",
        SERVER_CONTEXT,
        "    ggml_paged::hooks::Server<server_context_impl>::stop(*impl);",
        within=(function("server_context::start_loop"),),
        after=(code(".start_loop(...);"),),
    ),
    Hook(
        "signal",
        _MAIN,
        "    if (ggml_paged::defer_signal(signal, shutdown_handler)) return;",
        within=(function("signal_handler", "signal"),),
    ),
    Hook(
        "late requests",
        _QUEUE,
        "        ggml_paged::hooks::refuse_if_stopped(result);",
        within=(function("server_response_reader::next"),),
        after=(code("result = queue_results.recv_with_timeout(...);"),),
    ),
    Hook(
        "drafters",
        "common/speculative.cpp",
        '#include "ggml-paged-drafters.h"',
        after=(struct("common_speculative"), _END_OF_STRUCT),
    ),
    Hook(
        "slot's owner",
        SERVER_CONTEXT,
        "                    if (paged && !paged->after_save(*slot, task)) break;",
        within=_TASKS,
        after=(code("->is_save = true;"),),
    ),
    Hook(
        "queue",
        SERVER_CONTEXT,
        "        if (paged && paged->takes(task, is_yielding)) return true;",
        within=(SERVER, function("process_single_task", "is_yielding")),
        instead=versions.QUEUE,
    ),
    Hook("step", SERVER_CONTEXT, "        if (paged) paged->before_step();", within=(SERVER, function("update_slots"))),
    Hook(
        "slot budget", SERVER_CONTEXT, "    ggml_paged::SlotBudget paged; bool paged_adapters = false;", within=(_SLOT,)
    ),
    Hook(
        "slot's report",
        SERVER_CONTEXT,
        "        if (ptask && only_metrics && ggml_paged::hooks::is_secret(*ptask)) return res;",
        within=(_SLOT, function("to_json")),
        after=(code("ptask = ...;"),),
    ),
    # This hides the server's function of the same name, so that its other conditions for a batch still hold.
    Hook(
        "mixed adapters",
        SERVER_CONTEXT,
        "        const auto are_lora_equal = [&](auto & a, auto & b) "
        "{ return (paged_adapters && other_slot.paged_adapters) || ::are_lora_equal(a, b); };",
        within=(_SLOT, function("can_batch_with", "other_slot")),
    ),
    Hook(
        "context's adapters",
        SERVER_CONTEXT,
        "            if (!slot_batched->paged_adapters) /* else each sequence has its own */",
        within=(SERVER,),
        after=(before(code("common_set_adapter_lora(")),),
    ),
    Hook(
        "waiting slot",
        SERVER_CONTEXT,
        "                if (slot.paged.waits && slot.state != SLOT_STATE_DONE_PROMPT) continue;",
        within=(SERVER, code("iterate(std::vector<server_slot> ... {")),
        after=(before(code("try")),),
    ),
    Hook(
        "draft limit",
        SERVER_CONTEXT,
        "        n_draft_max = std::min(n_draft_max, paged.drafts);",
        within=(_SLOT, function("get_n_draft_max")),
        after=(code("int n_draft_max = ...;"),),
    ),
    Hook(
        "recomputed tokens",
        SERVER_CONTEXT,
        "        if (paged) paged->start_batch();",
        within=_PRE_DECODE,
        after=(code("batch.clear();"),),
    ),
    Hook(
        "prompt start",
        SERVER_CONTEXT,
        "                        if (paged) paged->before_prompt(slot);",
        within=_PRE_DECODE,
        after=(code("if (slot.state == SLOT_STATE_STARTED) {"),),
    ),
    Hook(
        "prompt limit",
        SERVER_CONTEXT,
        "                        if (batch.size() - n_tokens_prev >= slot.paged.prompt_tokens) break;",
        within=_PRE_DECODE,
        after=(code("while (... batch.size() < n_batch) {"),),
    ),
    Hook(
        "prompt's logits",
        SERVER_CONTEXT,
        "            if (paged) paged->before_decode();",
        within=(SERVER, function("update_slots")),
        after=(code("pre_decode();"),),
    ),
    Hook(
        "prompt's scores",
        SERVER_CONTEXT,
        "        if (paged) paged->after_decode(off, n_batch_tokens);",
        within=(SERVER, function("post_decode", "n_batch_tokens")),
    ),
    Hook(
        "sampled token",
        SERVER_CONTEXT,
        "        if (paged) paged->on_token(slot, incomplete);",
        within=(SERVER, function("process_token")),
        after=(code("bool incomplete = ...;"),),
    ),
    Hook("request fields", _TASK, "    ggml_paged::RequestOptions paged;", within=(struct("task_params"),)),
    Hook(
        "request fields, read",
        SERVER_CONTEXT,
        "            ggml_paged::hooks::read_request(data, i, res_type == TASK_RESPONSE_TYPE_OAI_CMPL, "
        "ctx_server.vocab, task);",
        within=(function("server_routes::handle_completions_impl"),),
        after=(code("task.params = ...;"),),
    ),
    Hook(
        "request fields, messages",
        SERVER_CONTEXT,
        "        ggml_paged::hooks::copy_request_fields(req.body, body);",
        within=(route("post_anthropic_messages"),),
        after=(code("json body = ...;"),),
    ),
    Hook(
        "request fields, decisions",
        SERVER_CONTEXT,
        "            ggml_paged::hooks::apply_request_fields(body, tasks);",
        within=(route("post_systemone"),),
        after=(before(code("if (decision.can_share_prompt")),),
        only_if=r"\bdecision\.can_share_prompt\b",
    ),
    Hook(
        "request fields, restore",
        SERVER_CONTEXT,
        "        task.params.paged = ggml_paged::hooks::request_options(request_data);",
        within=(function("server_routes::handle_slots_restore"),),
        after=(code("server_task task ...;"),),
    ),
    Hook("schema declarations", _COMMON_SOURCE, '#include "ggml-paged-requests.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "chat's schema",
        _COMMON_SOURCE,
        "    ggml_paged::hooks::enforce_chat_schema(body);",
        within=(function("oaicompat_chat_params_parse", "body"),),
    ),
    Hook(
        "Retry-After",
        SERVER_CONTEXT,
        "        ggml_paged::hooks::add_retry_after(status, headers);",
        within=(struct("server_res_generator"), function("error")),
        after=(code("status = ...;"),),
    ),
    Hook(
        "version",
        SERVER_CONTEXT,
        "    ggml_paged::hooks::add_props(props, params);",
        within=(function("get_res_props"),),
        after=(code("json props = ...;"),),
        instead=versions.VERSION,
    ),
    Hook(
        "echo",
        _TASK_SOURCE,
        "    ggml_paged::hooks::add_echo(*this, res);",
        within=(function("server_task_result_cmpl_final::to_json_oaicompat"),),
        after=(before(code("return res")),),
    ),
    Hook(
        "echo in a stream",
        SERVER_CONTEXT,
        "        ggml_paged::hooks::add_echo_to_stream(*slot.task, res);",
        within=(SERVER, function("send_partial_response")),
        after=(before(code("queue_results.send(")),),
    ),
    Hook("page and counter declarations", _COMMON, '#include "cpp/server/page/page.h"', after=(FIRST_INCLUDE,)),
    Hook(
        "page",
        "tools/server/server-http.cpp",
        '        if (ggml_paged::hooks::serves_page(params, req, res, llama_ui_find_asset("index.html"))) '
        "return httplib::Server::HandlerResponse::Handled;",
        after=(code("set_pre_routing_handler("), before(code("if (!middleware_server_state("))),
        only_if=code("set_pre_routing_handler([&params"),
    ),
    Hook(
        "counters",
        _COMMON,
        "    ggml_paged::ServerStats paged;",
        within=(struct("server_metrics"),),
        instead=versions.COUNTERS,
    ),
    Hook(
        "cache report",
        _COMMON,
        "    ggml_paged::CacheReport paged;",
        within=(struct("server_slot_stats"),),
        instead=versions.CACHE_REPORT,
    ),
    Hook(
        "cache report, printed",
        _COMMON_SOURCE,
        "    ggml_paged::hooks::add_timings(paged, base);",
        within=(function("server_slot_stats::to_json"),),
        after=(code("json base = ...;"),),
        instead=versions.CACHE_REPORT_PRINTED,
    ),
    Hook("metrics", _TASK, "    std::string paged;", within=(struct("server_task_result_metrics"),)),
    Hook(
        "metrics, filled",
        SERVER_CONTEXT,
        "                    if (paged) paged->report(*res);",
        within=_TASKS,
        after=(code("->n_tasks_deferred = ...;"),),
    ),
    Hook(
        "metrics, printed",
        _TASK_SOURCE,
        "    prometheus << (paged.empty() ? ggml_paged::as_metrics(metrics.paged) : paged);",
        within=(function("server_task_result_metrics::to_metrics"),),
        after=(before(code("return prometheus")),),
        instead=versions.METRICS_PRINTED,
    ),
)
