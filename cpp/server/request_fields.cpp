// This file reads HTTP requests, so it is compiled into llama-server and not into libllama.
#include "cpp/server/hooks/ggml-paged-requests.h"

#include "cpp/llama/options.h"
#include "cpp/scheduler/request.h"
#include "cpp/schema/check.h"

#include <json-schema-to-grammar.h>

namespace ggml_paged::hooks {
namespace {

constexpr size_t max_salt_bytes = 1024;
constexpr size_t max_prediction_bytes = 1 << 20;

bool has_field(const json & object, const char * name) {
    return object.is_object() && object.contains(name) && !object.at(name).is_null();
}

// Returns the schema in a `response_format`, or null if it has none and needs none.
const json * schema_in(const json & format) {
    const std::string type = json_value(format, "type", std::string());
    if (type != "json_schema" && type != "json_object") {
        throw std::invalid_argument("the type of response_format must be text, json_object or json_schema, not " +
                                    format.at("type").dump());
    }
    const json & holder = type == "json_schema" && has_field(format, "json_schema") ? format.at("json_schema") : format;
    if (type == "json_schema" && !has_field(holder, "schema")) {
        throw std::invalid_argument(
            R"(response_format has no schema: write {"type": "json_schema", "json_schema": {"schema": ...}})");
    }
    return has_field(holder, "schema") ? &holder.at("schema") : nullptr;
}

json enforceable(const json & schema, const std::string & field) {
    try {
        return enforceable_schema(schema);
    } catch (const std::exception & error) {
        throw std::invalid_argument(field + " cannot be followed: " + error.what());
    }
}

bool asks_for_json(const json & request) {
    const json format = json_value(request, "response_format", json());
    return has_field(format, "type") && format.at("type") != "text";
}

// Sees to it that an answer which ends by itself satisfies its JSON schema, and so drops the stop strings.
void enforce_schema(const json & request, server_task & task) {
    // The grammar may also be that of a schema on the server's command line.
    if (asks_for_json(request) || task.params.sampling.grammar.type == COMMON_GRAMMAR_TYPE_OUTPUT_FORMAT) {
        task.params.antiprompt.clear();
    }
    if (request.contains("messages")) {
        return;
    }
    if (asks_for_json(request)) {
        throw std::invalid_argument("response_format applies only to chats: give the schema as json_schema");
    }
    if (has_field(request, "json_schema")) {
        if (request.contains("grammar")) {
            throw std::invalid_argument("give grammar or json_schema, not both");
        }
        const json schema = enforceable(request.at("json_schema"), "json_schema");
        if (!schema.empty()) { // The server takes an empty schema to mean any object.
            task.params.sampling.grammar.grammar = json_schema_to_grammar(schema);
        }
        task.params.antiprompt.clear();
    }
}

// OpenAI's `prediction` has a text, or a list of parts that each have one.
std::string text_of_prediction(const json & prediction) {
    const json content = has_field(prediction, "content") ? prediction.at("content") : json();
    bool is_valid = content.is_string() || content.is_array();
    std::string text = content.is_string() ? content.get<std::string>() : "";
    for (size_t i = 0; content.is_array() && i < content.size() && is_valid; ++i) {
        is_valid = has_field(content.at(i), "text") && content.at(i).at("text").is_string();
        text += is_valid ? content.at(i).at("text").get<std::string>() : "";
    }
    if (!is_valid) {
        throw std::invalid_argument(
            R"(prediction must be {"type": "content", "content": a text or a list of text parts})");
    }
    if (text.size() > max_prediction_bytes) {
        throw std::invalid_argument(
            string_format("prediction has %zu bytes but may have at most %zu", text.size(), max_prediction_bytes));
    }
    return text;
}

} // namespace

// Rewrites the request's schema into the one form of `response_format` that every version of llama-server reads and
// passes on to enforce_schema. The schemas of tools' parameters are left to llama-server.
void enforce_chat_schema(json & request) {
    const bool has_schema = has_field(request, "json_schema");
    if (!default_options().enabled || !(has_schema || asks_for_json(request))) {
        return;
    }
    const json * in_format = asks_for_json(request) ? schema_in(request.at("response_format")) : nullptr;
    if (has_schema && in_format != nullptr && in_format->dump() != request.at("json_schema").dump()) {
        throw std::invalid_argument("give a schema in json_schema or in response_format, not both");
    }
    json format = json::object();
    format["type"] = "json_object";
    if (has_schema) {
        request["json_schema"] = enforceable(request.at("json_schema"), "json_schema");
        format["schema"] = request.at("json_schema");
    } else if (in_format != nullptr) {
        format["schema"] = enforceable(*in_format, "response_format");
    }
    request["response_format"] = format;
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

void read_request(const json & request, size_t index, bool may_echo, const llama_vocab * vocabulary,
                  server_task & task) {
    if (!default_options().enabled) {
        return;
    }
    task.params.paged = request_options(request);
    enforce_schema(request, task);
    if (may_echo) {
        read_echo(request, index, vocabulary, task);
    }
    if (has_field(request, "prediction")) {
        const std::string text = text_of_prediction(request.at("prediction"));
        if (llama_vocab_type(vocabulary) != LLAMA_VOCAB_TYPE_NONE) {
            task.params.paged.prediction = common_tokenize(vocabulary, text, false, false);
        }
    }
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
    // Anthropic's API has had both of these names for what is `response_format` in OpenAI's.
    if (const json config = json_value(request, "output_config", json()); has_field(config, "format")) {
        converted["response_format"] = config.at("format");
    } else if (has_field(request, "output_format")) {
        converted["response_format"] = request.at("output_format");
    }
}

void apply_request_fields(const json & request, std::vector<server_task> & tasks) {
    const RequestOptions options = request_options(request);
    for (server_task & task : tasks) {
        task.params.paged = options;
        task.params.cache_prompt &= !default_options().enabled || json_value(request, "cache_prompt", true);
    }
}

void refuse_if_stopped(server_task_result_ptr & result) {
    if (result == nullptr && has_stopped()) {
        auto error = std::make_unique<server_task_result_error>();
        error->err_type = ERROR_TYPE_UNAVAILABLE;
        error->err_msg = "the server is shutting down";
        result = std::move(error);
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

void add_timings(const CacheReport & report, json & timings) {
    if (report.matched >= 0) {
        timings["cache_matched"] = report.matched;
    }
    if (report.miss != nullptr) {
        timings["cache_miss"] = report.miss;
    }
}

} // namespace ggml_paged::hooks
