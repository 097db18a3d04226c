#include "cpp/engine/templates.h"

#include "cpp/common/arguments.h"
#include "cpp/engine/errors.h"
#include "cpp/versions/chat.h"

#include <chat.h>
#include <json-schema-to-grammar.h>
#include <log.h>

namespace ggml_paged {
namespace {

constexpr int64_t max_schema_bytes = 1 << 20;
constexpr int64_t max_chat_bytes = 256 << 20;

// llama-common walks JSON by recursion, so deeper nesting could overflow the stack.
constexpr int32_t max_nesting = 200;

common_json parse(const std::string & text, int64_t max_bytes, const char * name) {
    require_within_limit(static_cast<int64_t>(text.size()), max_bytes, name);
    int32_t depth = 0;
    bool is_in_string = false;
    for (size_t i = 0; i < text.size(); ++i) {
        if (text[i] == '"') {
            is_in_string = !is_in_string;
        } else if (is_in_string) {
            i += text[i] == '\\' ? 1 : 0;
        } else if (text[i] == '[' || text[i] == '{') {
            require_within_limit(++depth, max_nesting, "the nesting of the JSON");
        } else if (text[i] == ']' || text[i] == '}') {
            --depth;
        }
    }
    return common_json::parse(text);
}

// Runs `body`, and gives any error of llama-common this status and this start of a message.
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

common_chat_templates * load(const llama_model & model) {
    if (llama_model_chat_template(&model, nullptr) == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, "this model has no chat template: give it a plain prompt");
    }
    return explaining(GGML_PAGED_BAD_MODEL, "cannot read the model's chat template: ", [&] {
        return common_chat_templates_init(&model, "").release();
    });
}

bool flag_in(const common_json & object, const char * name, bool otherwise) {
    return object.contains(name) ? object.at(name).get<bool>() : otherwise;
}

} // namespace

ChatTemplates::ChatTemplates(const llama_model & model)
    : templates_(load(model), common_chat_templates_free),
      supports_thinking_(explaining(GGML_PAGED_BAD_MODEL, "cannot apply the model's chat template: ", [&] {
          return common_chat_templates_support_enable_thinking(templates_.get());
      })) {}

std::string ChatTemplates::apply(const char * chat) const {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, "the model's chat template refuses these messages: ", [&] {
        const common_json fields = parse(chat, max_chat_bytes, "the chat's size in bytes");
        common_chat_templates_inputs inputs;
        inputs.messages = common_chat_msgs_parse_oaicompat(fields.at("messages"));
        if (inputs.messages.empty()) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "the chat has no messages");
        }
        if (fields.contains("tools")) {
            inputs.tools = common_chat_tools_parse_oaicompat(fields.at("tools"));
        }
        const bool continues = flag_in(fields, "continue_final_message", false);
        inputs.continue_final_message = continues ? COMMON_CHAT_CONTINUATION_AUTO : COMMON_CHAT_CONTINUATION_NONE;
        inputs.add_generation_prompt = !continues && flag_in(fields, "add_generation_prompt", true);

        // These three are llama-server's defaults.
        inputs.reasoning_format = common_params().reasoning_format;
        inputs.enable_thinking = supports_thinking_;
        inputs.chat_template_kwargs["preserve_reasoning"] = "true";
        if (fields.contains("chat_template_kwargs")) {
            const common_json & arguments = fields.at("chat_template_kwargs");
            for (const auto & item : arguments.items()) {
                inputs.chat_template_kwargs[item.key()] = item.value().dump();
            }
            inputs.enable_thinking = flag_in(arguments, "enable_thinking", supports_thinking_);
        }
        return by_version::text_of(common_chat_templates_apply(templates_.get(), inputs).prompt);
    });
}

std::string grammar_of_schema(const char * schema) {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, "json_schema cannot be followed: ", [&] {
        return json_schema_to_grammar(parse(schema, max_schema_bytes, "the schema's size in bytes"), true);
    });
}

void silence_templates() {
    common_log_set_verbosity_thold(-1);
}

} // namespace ggml_paged
