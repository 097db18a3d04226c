// Reads a chat's `tool_choice`, and makes sure that the grammar of the model's template can enforce it.
#pragma once

class common_json;
struct common_chat_params;
struct common_chat_templates;
struct common_chat_templates_inputs;

namespace ggml_paged {

// Sets `tool_choice` and `parallel_tool_calls` in `inputs`, which must have their tools, from the chat's fields.
void read_tool_choice(const common_json & fields, const common_chat_templates & templates,
                      common_chat_templates_inputs & inputs);

// Returns the format of the reply. Where the chat names one function, only that function can be called.
common_chat_params format_for_chosen_tools(const common_json & fields, const common_chat_templates & templates,
                                           common_chat_templates_inputs inputs);

// True if the Jinja template shows tools, and llama.cpp has a grammar for their calls.
bool can_call_tools(const char * chat_template);

} // namespace ggml_paged
