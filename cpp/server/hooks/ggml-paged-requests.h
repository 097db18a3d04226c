// The hooks of llama-server's routes, which do nothing without the flag. cpp/server/request_fields.cpp defines them.
#pragma once

#include "cpp/server/shutdown.h"
#include "server-task.h"

namespace ggml_paged::hooks {

// Reads `cache_salt` and `priority`. Throws std::invalid_argument on a bad value.
RequestOptions request_options(const json & request);

// These see to it that an answer which ends by itself satisfies its JSON schema: they throw std::invalid_argument if
// the grammar would not enforce the schema, and drop the request's stop strings. The first is for a chat, before the
// server turns it into a prompt.
void enforce_chat_schema(json & request);
void enforce_schema(const json & request, server_task & task);

// Carries our fields through a route that converts its request and keeps only the fields that it knows.
void copy_request_fields(const std::string & original, json & converted);

// Applies our fields to the tasks of a route that does not go through the server's handler for completions.
void apply_request_fields(const json & request, std::vector<server_task> & tasks);

// These serve the `echo` of /v1/completions. cpp/server/echo/echo.cpp defines them. `task` is for the request's prompt
// number `index`, and `chunk` is the next part of its stream.
void read_echo(const json & request, size_t index, const llama_vocab * vocabulary, server_task & task);
void add_echo(const server_task_result_cmpl_final & result, json & response);
void add_echo_to_stream(const server_task & task, std::unique_ptr<server_task_result_cmpl_partial> & chunk);

// A request that has waited in vain for a `result` gets a 503 here, if the server has stopped.
inline void refuse_if_stopped(server_task_result_ptr & result) {
    if (result == nullptr && has_stopped()) {
        auto error = std::make_unique<server_task_result_error>();
        error->err_type = ERROR_TYPE_UNAVAILABLE;
        error->err_msg = "the server is shutting down";
        result = std::move(error);
    }
}

// True if the task has a salt or is private. /slots then shows only whether its slot is busy.
bool is_secret(const server_task & task);

void add_retry_after(int status, std::map<std::string, std::string> & headers);
void add_props(json & props); // Adds our version to the answer of GET /props.
void add_timings(const CacheReport & report, json & timings);

} // namespace ggml_paged::hooks
