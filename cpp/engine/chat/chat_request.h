// Turns a request's chat into its prompt, and into what the engine needs to parse the reply.
#pragma once

#include "cpp/engine/chat/images.h"
#include "cpp/engine/chat/reply.h"
#include "cpp/engine/chat/tool_choice.h"

namespace ggml_paged {

// Returns the tokens of a chat without images. A chat whose text cannot fit `max_length` tokens is refused at once.
std::vector<int32_t> tokenize_chat(Model & model, const char * chat, int32_t max_length);

struct ChatRequest {
    ChatRequest() = default;

    // `projector` is null if none is loaded.
    ChatRequest(Model & model, const Projector * projector, const Context & context,
                const ggml_paged_engine_request & request, int32_t max_length);

    std::vector<int32_t> tokens;
    std::optional<ImagePrompt> images;
    std::optional<Reply> reply;
};

} // namespace ggml_paged
