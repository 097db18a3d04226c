#include "cpp/engine/chat/templates.h"

#include "cpp/engine/chat/tool_choice.h"
#include "cpp/engine/json_input.h"
#include "cpp/versions/chat.h"

#include <chat.h>
#include <log.h>

#include <algorithm>
#include <cctype>

namespace ggml_paged {
namespace {

constexpr int64_t max_chat_bytes = 256 << 20;
constexpr size_t max_shapes = 256;
constexpr size_t max_shape_bytes = 1 << 16;
constexpr const char * refusal = "the model's chat template refuses these messages: ";

common_chat_templates * load(const llama_model & model) {
    if (llama_model_chat_template(&model, nullptr) == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, "this model has no chat template: give it a plain prompt");
    }
    return explaining(GGML_PAGED_BAD_MODEL, "cannot read the model's chat template: ", [&] {
        return common_chat_templates_init(&model, "").release();
    });
}

bool flag_in(const common_json & object, const char * name, bool otherwise) {
    return object.contains(name) && !object.at(name).is_null() ? object.at(name).get<bool>() : otherwise;
}

bool contains(const std::string & text, const std::string & part) {
    return text.find(part) != std::string::npos;
}

// As in llama-server, a last message of the assistant is always the start of the reply.
void read_continuation(const common_json & fields, common_chat_templates_inputs & inputs) {
    const std::vector<common_chat_msg> & messages = inputs.messages;
    const bool ends_with_reply = messages.back().role == "assistant";
    if (fields.contains("continue_final_message")) {
        inputs.continue_final_message = common_chat_continuation_parse(fields.at("continue_final_message"));
    }
    if (inputs.continue_final_message != COMMON_CHAT_CONTINUATION_NONE) {
        if (flag_in(fields, "add_generation_prompt", false)) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "give add_generation_prompt or continue_final_message, not both");
        }
        if (!ends_with_reply) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "continue_final_message needs a last message of the assistant");
        }
    } else if (ends_with_reply) {
        if (messages.size() >= 2 && messages[messages.size() - 2].role == "assistant") {
            fail(GGML_PAGED_INVALID_ARGUMENT, "the chat ends with two messages of the assistant: join them");
        }
        inputs.continue_final_message = COMMON_CHAT_CONTINUATION_AUTO;
    }
    if (ends_with_reply && !messages.back().tool_calls.empty()) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the chat ends with tool calls: add a message with each call's result");
    }
    inputs.add_generation_prompt = !ends_with_reply && flag_in(fields, "add_generation_prompt", true);
}

// Templates build special tokens around a role, so punctuation in a role could complete one.
void require_plain_role(const std::string & role) {
    const auto is_plain = [](unsigned char byte) {
        return std::isalnum(byte) != 0 || byte >= 0x80 || byte == ' ' || byte == '_' || byte == '-';
    };
    if (!std::all_of(role.begin(), role.end(), is_plain)) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the role '", role,
             "' could be read as markup: use only letters, digits, spaces, _ and -");
    }
}

// Returns a chat's shape: its roles and settings without its text. The shape decides which parts a template shows.
std::string shape_of(const common_chat_templates_inputs & inputs) {
    std::string shape = string_format("%zu %d %d", inputs.tools.size(), static_cast<int>(inputs.add_generation_prompt),
                                      static_cast<int>(inputs.continue_final_message));
    for (const auto & [name, value] : inputs.chat_template_kwargs) {
        shape.append("\n").append(name).append("=").append(value);
    }
    for (const common_chat_msg & message : inputs.messages) {
        shape.append("\n").append(message.role).append(":").append(std::to_string(message.tool_calls.size()));
        shape += message.content.empty() ? '-' : '+';
        for (const common_chat_msg_content_part & part : message.content_parts) {
            shape += part.text.empty() ? '-' : '+';
        }
    }
    return shape;
}

// False for ordinary words, runs of spaces and single characters, which many tokenizers also list as added tokens.
bool looks_like_markup(const std::string & token) {
    const auto is_plain = [](unsigned char byte) { return std::isalnum(byte) != 0 || std::isspace(byte) != 0; };
    const auto starts_character = [](unsigned char byte) { return (byte & 0xC0) != 0x80; };
    return !std::all_of(token.begin(), token.end(), is_plain) &&
           std::count_if(token.begin(), token.end(), starts_character) > 1;
}

bool mentions_thinking(std::string token) {
    std::transform(token.begin(), token.end(), token.begin(), [](unsigned char byte) { return std::tolower(byte); });
    return contains(token, "think");
}

} // namespace

ChatTemplates::ChatTemplates(const llama_model & model)
    : templates_(load(model), common_chat_templates_free),
      supports_thinking_(explaining(GGML_PAGED_BAD_MODEL, "cannot apply the model's chat template: ", [&] {
          return common_chat_templates_support_enable_thinking(templates_.get());
      })) {
    if (llama_vocab_type(llama_model_get_vocab(&model)) != LLAMA_VOCAB_TYPE_NONE) {
        find_markup(model);
    }
}

// Collects the markup tokens: every control token, and each added token that the template writes. A template may build
// a token from a role's name, so the tokens are sought both in its source and in some rendered sample chats.
void ChatTemplates::find_markup(const llama_model & model) {
    std::string turns;
    std::string thinking_tags;
    for (const std::vector<const char *> & roles : std::vector<std::vector<const char *>>{
             {"system", "user"}, {"user", "assistant", "user"}, {"user", "assistant", "tool"}}) {
        try_or_skip([&] {
            const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
            Inputs inputs;
            for (const char * role : roles) {
                inputs.messages.emplace_back().role = role;
                inputs.messages.back().content = "text";
            }
            const common_chat_params applied = common_chat_templates_apply(templates_.get(), inputs);
            turns += by_version::text_of(applied.prompt);
            thinking_tags += applied.thinking_start_tag + string_join(applied.thinking_end_tags, "");
        });
    }
    const char * for_tools = llama_model_chat_template(&model, "tool_use");
    const std::string written = turns + common_chat_templates_source(templates_.get()) + (for_tools ? for_tools : "");

    const llama_vocab * vocabulary = llama_model_get_vocab(&model);
    for (llama_token token = 0; token < llama_vocab_n_tokens(vocabulary); ++token) {
        const llama_token_attr kind = llama_vocab_get_attr(vocabulary, token);
        const std::string text = llama_vocab_get_text(vocabulary, token);
        const bool bounds_text = llama_vocab_is_eog(vocabulary, token) || token == llama_vocab_bos(vocabulary);
        const bool is_control = (kind & (LLAMA_TOKEN_ATTR_CONTROL | LLAMA_TOKEN_ATTR_UNKNOWN)) != 0;
        const bool is_added = (kind & LLAMA_TOKEN_ATTR_USER_DEFINED) != 0 && looks_like_markup(text);
        if (text.empty() ||
            !(is_control || (is_added && (bounds_text || contains(text, "<|") || contains(written, text))))) {
            continue;
        }
        markup_.add(text);
        if ((bounds_text || contains(turns, text)) && !contains(thinking_tags, text) && !mentions_thinking(text)) {
            turn_markup_.add(text);
        }
    }
}

std::string ChatTemplates::apply(const char * chat) const {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, refusal, [&] { return render_whole(read(chat)); });
}

// Renders the chat with its special tokens marked, and again with every possible start of one marked. The second result
// is used only if it finds more tokens, so that markers cannot change the text of a chat that has no special token.
std::vector<std::string> ChatTemplates::apply_in_pieces(const char * chat) const {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, refusal, [&] {
        const Inputs inputs = read(chat);
        Inputs spelled = inputs;
        const size_t tokens = mark(spelled, Markup::Marks::whole_tokens);
        std::vector<std::string> pieces = markup_.cut(render_whole(spelled), marker_);

        Inputs possible = inputs;
        if (mark(possible, Markup::Marks::possible_starts) > tokens) {
            std::vector<std::string> more;
            try_or_skip([&] { more = markup_.cut(render(possible), marker_); }); // A template may reject a marked text.
            if (more.size() > pieces.size()) {
                pieces = std::move(more);
            }
        }
        return pieces;
    });
}

common_chat_params ChatTemplates::reply_format(const char * chat) const {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, refusal, [&] {
        return format_for_chosen_tools(parse_json(chat, max_chat_bytes, "the chat's size in bytes"), *templates_,
                                       read(chat));
    });
}

size_t ChatTemplates::mark(Inputs & inputs, Markup::Marks marks) const {
    size_t count = 0;
    // A marker can break a template that compares names or parses JSON, so only whole tokens are marked in those.
    const auto mark_name = [&](std::string & name) {
        count += markup_.mark(name, Markup::Marks::whole_tokens, marker_);
    };
    for (common_chat_tool & tool : inputs.tools) {
        mark_name(tool.name);
        mark_name(tool.parameters);
        count += markup_.mark(tool.description, marks, marker_);
    }
    for (common_chat_msg & message : inputs.messages) {
        // In an assistant's message only whole turn tokens are marked, so that its thinking tags stay special tokens.
        const bool is_reply = message.role == "assistant";
        const auto mark_text = [&](std::string & text) {
            count += is_reply ? turn_markup_.mark(text, Markup::Marks::whole_tokens, marker_)
                              : markup_.mark(text, marks, marker_);
        };
        for (std::string * text : {&message.content, &message.reasoning_content, &message.tool_name}) {
            mark_text(*text);
        }
        mark_name(message.role);
        mark_name(message.tool_call_id);
        for (common_chat_msg_content_part & part : message.content_parts) {
            mark_text(part.text);
        }
        for (common_chat_tool_call & call : message.tool_calls) {
            mark_name(call.name);
            mark_name(call.id);
            mark_text(call.arguments);
        }
    }
    return count;
}

ChatTemplates::Inputs ChatTemplates::read(const char * chat) const {
    const common_json fields = parse_json(chat, max_chat_bytes, "the chat's size in bytes");
    Inputs inputs;
    inputs.messages = common_chat_msgs_parse_oaicompat(fields.at("messages"));
    if (inputs.messages.empty()) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the chat has no messages");
    }
    for (common_chat_msg & message : inputs.messages) {
        require_plain_role(message.role);
        for (common_chat_msg_content_part & part : message.content_parts) {
            if (part.type == "media_marker") {
                part.text = image_marker_;
            }
        }
    }
    if (fields.contains("tools")) {
        inputs.tools = common_chat_tools_parse_oaicompat(fields.at("tools"));
    }
    read_tool_choice(fields, *templates_, inputs);
    read_continuation(fields, inputs);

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
    return inputs;
}

std::string ChatTemplates::render(const Inputs & inputs) const {
    try {
        return by_version::text_of(common_chat_templates_apply(templates_.get(), inputs).prompt);
    } catch (const std::exception & error) {
        // A template's own raise_exception gives the cause. llama-common buries it under a trace.
        const std::string_view message = error.what();
        const std::string_view label = "Jinja Exception: ";
        if (const size_t at = message.rfind(label); at != std::string_view::npos) {
            fail(GGML_PAGED_INVALID_ARGUMENT, refusal, message.substr(at + label.size()));
        }
        throw;
    }
}

// Renders the chat, and throws if the template leaves out a part of it. That check renders the chat again, so it
// runs only once for each shape of chat.
std::string ChatTemplates::render_whole(const Inputs & inputs) const {
    std::string text = render(inputs);
    std::string shape = shape_of(inputs);
    if (shown_shapes_.count(shape) > 0) {
        return text;
    }
    require_all_shown(inputs);
    if (shape.size() <= max_shape_bytes) {
        if (shown_shapes_.size() == max_shapes) {
            shown_shapes_.clear();
        }
        shown_shapes_.insert(std::move(shape));
    }
    return text;
}

// Throws if the template drops a system, developer or user message, the tools, or the last tool call or tool result.
// Each gets a marker, which must appear in the rendered text. Templates may drop older calls and results on purpose.
void ChatTemplates::require_all_shown(Inputs probe) const {
    const std::string stem = random_marker();
    std::map<std::string, std::string> markers; // This maps what must be shown to its marker.
    const auto new_marker = [&](const std::string & what) {
        const auto [entry, is_new] = markers.emplace(what, stem + string_format("%09zu", markers.size()));
        return is_new ? entry->second : "";
    };
    for (common_chat_tool & tool : probe.tools) {
        new_marker("tools");
        tool.name += markers.at("tools");
        tool.description += markers.at("tools");
    }
    for (size_t index = probe.messages.size(); index-- > 0;) {
        common_chat_msg & message = probe.messages[index];
        for (size_t i = 0; i < message.tool_calls.size(); ++i) {
            message.tool_calls[i].name += new_marker(i == 0 ? "tool calls" : "two tool calls in one message");
        }
        const std::string & role = message.role;
        if (role == "system" || role == "developer" || role == "user") {
            const std::string what = string_format("the %s's words in message %zu", role.c_str(), index);
            message.content += message.content.empty() ? "" : new_marker(what);
            for (size_t i = 0; i < message.content_parts.size(); ++i) {
                std::string & text = message.content_parts[i].text;
                text += text.empty() ? "" : new_marker(what + string_format(", part %zu", i));
            }
        } else if (role != "assistant") {
            std::string & content = message.content_parts.empty() ? message.content : message.content_parts[0].text;
            content += new_marker("messages with the role '" + role + "'");
        }
    }
    const std::string text = markers.empty() ? "" : render(probe);
    std::set<std::string> shown;
    for (size_t at = text.find(stem); at != std::string::npos; at = text.find(stem, at + 1)) {
        shown.insert(text.substr(at, markers.begin()->second.size()));
    }
    for (const auto & [what, marker] : markers) {
        if (shown.count(marker) == 0) {
            fail(GGML_PAGED_UNSUPPORTED, "the model's chat template cannot show ", what,
                 ": put them in the text of a message that it shows, or use a model whose template can");
        }
    }
}

void silence_templates() {
    common_log_set_verbosity_thold(-1);
}

} // namespace ggml_paged
