// Reads a request's own fields on each of llama-server's routes. Without the flag they are ignored, as in stock.
#pragma once

#include "cpp/scheduler/request.h"

namespace ggml_paged::hooks {

constexpr size_t most_salt_bytes = 1024;

inline bool has_field(const json & object, const char * name) {
    return object.is_object() && object.contains(name) && !object.at(name).is_null();
}

// Throws on a bad field. The salt may also be in `metadata`, which proxies pass on when they drop unknown fields.
inline RequestOptions request_options(const json & request) {
    RequestOptions options;
    if (!is_enabled()) {
        return options;
    }
    const bool is_nested = !has_field(request, "cache_salt") && has_field(request, "metadata");
    if (const json & holder = is_nested ? request.at("metadata") : request; has_field(holder, "cache_salt")) {
        const json & salt = holder.at("cache_salt");
        options.salt = salt.is_string() ? salt.get<std::string>() : "";
        if (options.salt.empty() || options.salt.size() > most_salt_bytes) {
            throw std::invalid_argument(
                string_format("cache_salt must be a string of 1 to %zu bytes", most_salt_bytes));
        }
    }
    if (has_field(request, "priority")) {
        const json & priority = request.at("priority");
        if (!priority.is_number_integer() || std::abs(priority.get<double>()) > max_priority) {
            throw std::invalid_argument(
                string_format("priority must be a whole number from %d to %d", -max_priority, max_priority));
        }
        options.priority = priority.get<int>();
    }
    return options;
}

// For a route that converts its request, and keeps only the fields that it knows.
inline void copy_request_fields(const std::string & original, json & converted) {
    if (!is_enabled()) {
        return;
    }
    const json request = json::parse(original);
    for (const char * name : {"cache_salt", "cache_prompt", "priority", "metadata"}) {
        if (has_field(request, name)) {
            converted[name] = request.at(name);
        }
    }
}

// For a route that makes its tasks by itself.
inline void apply_request_fields(const json & request, std::vector<server_task> & tasks) {
    const RequestOptions options = request_options(request);
    for (server_task & task : tasks) {
        task.params.paged = options;
        task.params.cache_prompt &= !is_enabled() || json_value(request, "cache_prompt", true);
    }
}

} // namespace ggml_paged::hooks
