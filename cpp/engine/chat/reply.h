// Collects the reply to a chat, and parses it into text, reasoning and tool calls with llama-server's parser.
#pragma once

#include "cpp/engine/sampling/grammar.h"

#include <set>

namespace ggml_paged {

struct ParsedReply {
    struct ToolCall {
        std::string id;
        std::string name;
        std::string arguments;
    };

    std::string content;
    std::string reasoning;
    std::vector<ToolCall> tool_calls;
};

class Reply {
public:
    // Returns nothing if a reply to this chat can only be plain text. Throws if its tool_choice cannot be enforced.
    static std::optional<Reply> to(Model & model, const char * chat);

    // Returns nothing if no tool may be called.
    std::optional<ToolRules> tool_rules() const;

    bool must_call_a_tool() const;

    // The template ends a reply at these strings too.
    const std::vector<std::string> & stops() const;

    // Appends a token, and returns its text. A special token has text only if the parser needs it.
    std::string add(int32_t token);

    // Drops all but the first bytes of the text, as at a stop string.
    void truncate(size_t bytes);

    // A reply that does not have its template's format becomes plain content.
    ParsedReply parse(bool is_cut_short) const;

private:
    Reply(const Model & model, common_chat_params && format);

    const Model * model_;
    std::shared_ptr<const common_chat_params> format_;
    std::set<int32_t> preserved_tokens_;
    std::vector<std::pair<int32_t, std::string>> tokens_;
};

} // namespace ggml_paged
