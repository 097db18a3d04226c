// The hooks of llama-server's routes, which do nothing without the flag. cpp/server/request_fields.cpp defines them.
#pragma once

#include "cpp/server/shutdown.h"
#include "server-task.h"

namespace ggml_paged::hooks {

// Reads `cache_salt` and `priority`. Throws std::invalid_argument on a bad value.
RequestOptions request_options(const json & request);

// Reads all our fields into the task for the request's prompt number `index`. Throws std::invalid_argument likewise.
void read_request(const json & request, size_t index, bool may_echo, const llama_vocab * vocabulary,
                  server_task & task);

// Throws std::invalid_argument if the grammar would not enforce a chat's JSON schema. Call it before the template.
void enforce_chat_schema(json & request);

// Carries our fields through a route that converts its request and keeps only the fields that it knows.
void copy_request_fields(const std::string & original, json & converted);

// Applies our fields to the tasks of a route that does not go through the server's handler for completions.
void apply_request_fields(const json & request, std::vector<server_task> & tasks);

// These serve the `echo` of /v1/completions, in cpp/server/echo/echo.cpp. `chunk` is the next part of a stream.
void read_echo(const json & request, size_t index, const llama_vocab * vocabulary, server_task & task);
void add_echo(const server_task_result_cmpl_final & result, json & response);
void add_echo_to_stream(const server_task & task, std::unique_ptr<server_task_result_cmpl_partial> & chunk);

// A request that has waited in vain for a `result` gets a 503 here, if the server has stopped.
void refuse_if_stopped(server_task_result_ptr & result);

// True if the task has a salt or is private. /slots then shows only whether its slot is busy.
bool is_secret(const server_task & task);

void add_retry_after(int status, std::map<std::string, std::string> & headers);
void add_props(json & props, const common_params & params); // cpp/server/page/props.cpp defines this one.
void add_timings(const CacheReport & report, json & timings);

} // namespace ggml_paged::hooks
