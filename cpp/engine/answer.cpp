#include "cpp/engine/answer.h"

namespace ggml_paged {

Answer::Answer(Generation & generation, bool is_cut_short) {
    answer_.prompt_length = generation.prompt_length();
    if (const Embedding * embedding = generation.embedding()) {
        embedding_ = embedding->values();
        answer_.embedding = embedding_.data();
    } else if (const Reply * reply = generation.reply()) {
        reply_ = reply->parse(is_cut_short);
        for (const ParsedReply::ToolCall & call : reply_.tool_calls) {
            tool_calls_.push_back({call.id.c_str(), call.name.c_str(), call.arguments.c_str()});
        }
        answer_.content = reply_.content.c_str();
        answer_.content_bytes = reply_.content.size();
        answer_.reasoning = reply_.reasoning.c_str();
        answer_.reasoning_bytes = reply_.reasoning.size();
        answer_.tool_calls = tool_calls_.data();
        answer_.tool_call_count = static_cast<int32_t>(tool_calls_.size());
    }
}

} // namespace ggml_paged
