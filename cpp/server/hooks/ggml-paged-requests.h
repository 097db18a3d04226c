// The hooks of llama-server's routes, which do nothing without the flag. cpp/server/request_fields.cpp defines them.
#pragma once

#include "server-task.h"

namespace ggml_paged::hooks {

// Reads `cache_salt` and `priority`. Throws std::invalid_argument on a bad value.
RequestOptions request_options(const json & request);

// Carries our fields through a route that converts its request and keeps only the fields that it knows.
void copy_request_fields(const std::string & original, json & converted);

// Applies our fields to the tasks of a route that does not go through the server's handler for completions.
void apply_request_fields(const json & request, std::vector<server_task> & tasks);

// These serve the `echo` of /v1/completions. cpp/server/echo.cpp defines them.
void read_echo(const json & request, const llama_vocab * vocabulary, server_task & task);
void add_echo(const server_task_result_cmpl_final & result, json & response);

void add_retry_after(int status, std::map<std::string, std::string> & headers);

} // namespace ggml_paged::hooks
