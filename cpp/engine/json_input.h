// Parses the callers' chats and schemas for llama-common, and turns llama-common's exceptions into our errors.
#pragma once

#include "cpp/common/arguments.h"
#include "cpp/engine/errors.h"

#include <json.h>

namespace ggml_paged {

// llama-common walks JSON by recursion, so deeper nesting could overflow the stack.
constexpr int32_t max_json_nesting = 200;

inline common_json parse_json(const std::string & text, int64_t max_bytes, const char * name) {
    require_within_limit(static_cast<int64_t>(text.size()), max_bytes, name);
    int32_t depth = 0;
    bool is_in_string = false;
    for (size_t i = 0; i < text.size(); ++i) {
        if (text[i] == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string) {
            i += text[i] == '\\' ? 1 : 0;
        } else if (text[i] == '[' || text[i] == '{') {
            require_within_limit(++depth, max_json_nesting, "the nesting of the JSON");
        } else if (text[i] == ']' || text[i] == '}') {
            --depth;
        }
    }
    return common_json::parse(text);
}

// Runs `body`. An exception from llama-common becomes an Error with `status`, whose message starts with `what`.
template <typename Body>
auto explaining(ggml_paged_status status, const char * what, const Body & body) {
    try {
        const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
        return body();
    } catch (const Error &) {
        throw;
    } catch (const std::bad_alloc &) {
        throw;
    } catch (const std::exception & error) {
        fail(status, what, error.what());
    }
}

} // namespace ggml_paged
