#include "cpp/engine/chat/reply.h"

#include "cpp/common/error.h"
#include "cpp/engine/errors.h"
#include "cpp/versions/chat.h"

namespace ggml_paged {
namespace {

std::optional<int32_t> only_token_of(const Model & model, const std::string & text) {
    const std::vector<int32_t> tokens = model.tokenize(text, false);
    return tokens.size() == 1 ? std::optional(tokens[0]) : std::nullopt;
}

std::string without_start(const std::string & text, const std::string & start) {
    return text.rfind(start, 0) == 0 ? text.substr(start.size()) : text;
}

} // namespace

std::optional<Reply> Reply::to(Model & model, const char * chat) {
    common_chat_params format = model.chat_templates().reply_format(chat);
    if (format.grammar.empty() && format.thinking_end_tags.empty() && format.preserved_tokens.empty() &&
        format.additional_stops.empty()) {
        return std::nullopt;
    }
    return Reply(model, std::move(format));
}

Reply::Reply(const Model & model, common_chat_params && format) : model_(&model) {
    format.prompt = {};
    format_ = std::make_shared<common_chat_params>(std::move(format));
    for (const std::string & text : format_->preserved_tokens) {
        if (const std::optional<int32_t> token = only_token_of(model, text)) {
            preserved_tokens_.insert(*token);
        }
    }
}

std::optional<ToolRules> Reply::tool_rules() const {
    if (format_->grammar.empty()) {
        return std::nullopt;
    }
    ToolRules rules{format_->grammar,          {}, {}, format_->generation_prompt, format_->thinking_start_tag,
                    format_->thinking_end_tags};
    for (size_t i = 0; format_->grammar_lazy && i < format_->grammar_triggers.size(); ++i) {
        const common_grammar_trigger & trigger = format_->grammar_triggers[i];
        if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_TOKEN) {
            rules.trigger_tokens.push_back(trigger.token);
        } else if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN) {
            rules.trigger_patterns.push_back(trigger.value);
        } else if (trigger.type == COMMON_GRAMMAR_TRIGGER_TYPE_PATTERN_FULL) {
            rules.trigger_patterns.push_back("^(?:" + trigger.value + ")$");
        } else if (const std::optional<int32_t> token = only_token_of(*model_, trigger.value)) {
            rules.trigger_tokens.push_back(*token);
        } else {
            rules.trigger_patterns.push_back(regex_escape(trigger.value));
        }
    }
    return rules;
}

bool Reply::must_call_a_tool() const {
    return !format_->grammar.empty() && !format_->grammar_lazy;
}

const std::vector<std::string> & Reply::stops() const {
    return format_->additional_stops;
}

std::string Reply::add(int32_t token) {
    const bool is_preserved = preserved_tokens_.count(token) > 0;
    return tokens_.emplace_back(token, is_preserved ? model_->piece_of(token) : model_->detokenize(&token, 1)).second;
}

void Reply::truncate(size_t bytes) {
    for (auto & [token, text] : tokens_) {
        text.resize(std::min(text.size(), bytes));
        bytes -= text.size();
    }
}

// Where the chat ends with the start of the reply, the parser includes that start, but a completion does not.
ParsedReply Reply::parse(bool is_cut_short) const {
    const auto parse = [&](const by_version::TokenTexts & tokens, bool is_partial) {
        const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
        return by_version::parse_reply(*format_, llama_model_get_vocab(&model_->get()), tokens, is_partial,
                                       by_version::best);
    };
    common_chat_msg start;
    common_chat_msg message;
    try_or_skip([&] { start = parse({}, true); });
    if (!try_or_skip([&] { message = parse(tokens_, is_cut_short); }) || message.empty()) {
        for (const auto & [token, text] : tokens_) {
            message.content += llama_vocab_is_eog(llama_model_get_vocab(&model_->get()), token) ? "" : text;
        }
    }
    ParsedReply parsed{without_start(message.content, start.content),
                       without_start(message.reasoning_content, start.reasoning_content),
                       {}};
    for (const common_chat_tool_call & call : message.tool_calls) {
        parsed.tool_calls.push_back({call.id, call.name, call.arguments});
    }
    if (is_cut_short && !parsed.tool_calls.empty()) {
        parsed.tool_calls.pop_back();
    }
    return parsed;
}

} // namespace ggml_paged
