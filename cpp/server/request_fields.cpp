// This file reads HTTP requests, so it is compiled into llama-server and not into libllama.
#include "cpp/server/hooks/ggml-paged-requests.h"

#include "cpp/llama/options.h"
#include "cpp/scheduler/request.h"
#include "cpp/schema/check.h"

namespace ggml_paged::hooks {
namespace {

constexpr size_t max_salt_bytes = 1024;

bool has_field(const json & object, const char * name) {
    return object.is_object() && object.contains(name) && !object.at(name).is_null();
}

// Returns the schema in a `response_format`, wherever llama-server would find it, or null if there is none.
const json * schema_in(const json & format) {
    const json & holder = has_field(format, "json_schema") && json_value(format, "type", std::string()) == "json_schema"
                              ? format.at("json_schema")
                              : format;
    return has_field(holder, "schema") ? &holder.at("schema") : nullptr;
}

void check_schema(const json * schema, const std::string & field) {
    try {
        if (schema != nullptr) {
            require_enforceable(*schema);
        }
    } catch (const std::exception & error) {
        throw std::invalid_argument(field + " cannot be followed: " + error.what());
    }
}

bool asks_for_json(const json & request) {
    const json format = json_value(request, "response_format", json());
    return has_field(format, "type") && format.at("type") != "text";
}

} // namespace

// The schemas of tools' parameters are left to llama-server.
void enforce_chat_schema(json & request) {
    if (!default_options().enabled || !(has_field(request, "json_schema") || asks_for_json(request))) {
        return;
    }
    check_schema(has_field(request, "json_schema") ? &request.at("json_schema") : nullptr, "json_schema");
    check_schema(asks_for_json(request) ? schema_in(request.at("response_format")) : nullptr, "response_format");
    request.erase("stop");
}

void enforce_schema(const json & request, server_task & task) {
    if (!default_options().enabled || request.contains("messages")) {
        return;
    }
    if (asks_for_json(request)) {
        throw std::invalid_argument("response_format applies only to chats: give the schema as json_schema");
    }
    if (has_field(request, "json_schema")) {
        if (request.contains("grammar")) {
            throw std::invalid_argument("give grammar or json_schema, not both");
        }
        check_schema(&request.at("json_schema"), "json_schema");
        task.params.antiprompt.clear();
    }
}

// The salt may also be in `metadata`, which proxies pass on when they drop unknown fields.
RequestOptions request_options(const json & request) {
    RequestOptions options;
    if (!default_options().enabled) {
        return options;
    }
    const bool is_nested = !has_field(request, "cache_salt") && has_field(request, "metadata");
    if (const json & holder = is_nested ? request.at("metadata") : request; has_field(holder, "cache_salt")) {
        const json & salt = holder.at("cache_salt");
        options.salt = salt.is_string() ? salt.get<std::string>() : "";
        if (options.salt.empty() || options.salt.size() > max_salt_bytes) {
            throw std::invalid_argument(string_format("cache_salt must be a string of 1 to %zu bytes", max_salt_bytes));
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

void copy_request_fields(const std::string & original, json & converted) {
    if (!default_options().enabled) {
        return;
    }
    const json request = json::parse(original);
    for (const char * name : {"cache_salt", "cache_prompt", "priority", "metadata"}) {
        if (has_field(request, name)) {
            converted[name] = request.at(name);
        }
    }
}

void apply_request_fields(const json & request, std::vector<server_task> & tasks) {
    const RequestOptions options = request_options(request);
    for (server_task & task : tasks) {
        task.params.paged = options;
        task.params.cache_prompt &= !default_options().enabled || json_value(request, "cache_prompt", true);
    }
}

bool is_secret(const server_task & task) {
    return default_options().enabled && (!task.params.paged.salt.empty() || !task.params.cache_prompt);
}

void add_retry_after(int status, std::map<std::string, std::string> & headers) {
    if (status == 503 && default_options().enabled) {
        headers["Retry-After"] = "1";
    }
}

} // namespace ggml_paged::hooks
