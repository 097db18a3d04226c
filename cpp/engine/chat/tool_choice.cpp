#include "cpp/engine/chat/tool_choice.h"

#include "cpp/engine/json_input.h"
#include "cpp/versions/chat.h"

#include <chat.h>

#include <algorithm>

namespace ggml_paged {
namespace {

bool has_field(const common_json & object, const char * name) {
    return object.is_object() && object.contains(name) && !object.at(name).is_null();
}

// Returns "auto", "none" or "required", or the name of a function after a space.
std::string choice_in(const common_json & fields) {
    if (!has_field(fields, "tool_choice")) {
        return "auto";
    }
    const common_json & choice = fields.at("tool_choice");
    if (has_field(choice, "function") && has_field(choice.at("function"), "name")) {
        return " " + choice.at("function").at("name").get<std::string>();
    }
    std::string word = choice.is_string() ? choice.get<std::string>() : "";
    if (word != "auto" && word != "none" && word != "required") {
        fail(GGML_PAGED_INVALID_ARGUMENT, R"(tool_choice must be "auto", "none", "required" or )",
             R"({"type": "function", "function": {"name": ...}})");
    }
    return word;
}

bool forces_a_call(const common_chat_params & format) {
    return !format.grammar.empty() && !format.grammar_lazy;
}

} // namespace

void read_tool_choice(const common_json & fields, const common_chat_templates & templates,
                      common_chat_templates_inputs & inputs) {
    const std::string choice = choice_in(fields);
    const bool names_one = choice[0] == ' ';
    inputs.tool_choice = common_chat_tool_choice_parse_oaicompat(names_one ? "required" : choice);
    const auto is_chosen = [&](const common_chat_tool & tool) { return !names_one || " " + tool.name == choice; };
    if (inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED &&
        std::none_of(inputs.tools.begin(), inputs.tools.end(), is_chosen)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "tool_choice asks for a call, but `tools` has no function",
             names_one ? choice : "");
    }
    if (has_field(fields, "parallel_tool_calls")) {
        inputs.parallel_tool_calls = fields.at("parallel_tool_calls").get<bool>();
    } else if (!inputs.tools.empty() && !names_one) {
        const common_json caps = common_chat_templates_get_caps(&templates);
        inputs.parallel_tool_calls = caps.at("supports_parallel_tool_calls").get<bool>();
    }
}

common_chat_params format_for_chosen_tools(const common_json & fields, const common_chat_templates & templates,
                                           common_chat_templates_inputs inputs) {
    const std::string choice = choice_in(fields);
    const auto is_other = [&](const common_chat_tool & tool) { return choice[0] == ' ' && " " + tool.name != choice; };
    inputs.tools.erase(std::remove_if(inputs.tools.begin(), inputs.tools.end(), is_other), inputs.tools.end());
    common_chat_params format = common_chat_templates_apply(&templates, inputs);
    if (inputs.tool_choice == COMMON_CHAT_TOOL_CHOICE_REQUIRED && !forces_a_call(format)) {
        fail(GGML_PAGED_UNSUPPORTED,
             "llama.cpp knows no tool calls in this model's chat template, so it cannot enforce "
             "tool_choice: give the arguments' schema as json_schema, or use another model");
    }
    return format;
}

bool can_call_tools(const char * chat_template) {
    return explaining(GGML_PAGED_BAD_MODEL, "cannot apply the chat template: ", [&] {
        common_chat_templates_inputs inputs;
        inputs.messages.emplace_back().role = "user";
        inputs.messages.back().content = "Hello";
        common_chat_tool & tool = inputs.tools.emplace_back();
        tool.name = "probe_for_tools";
        tool.description = "Does nothing.";
        tool.parameters = R"({"type": "object", "properties": {"text": {"type": "string", "description": "Any."}}})";
        inputs.tool_choice = COMMON_CHAT_TOOL_CHOICE_REQUIRED;
        const common_chat_params format =
            common_chat_templates_apply(common_chat_templates_init(nullptr, chat_template).get(), inputs);
        return !format.grammar.empty() && by_version::text_of(format.prompt).find(tool.name) != std::string::npos;
    });
}

} // namespace ggml_paged
