#include "cpp/engine/chat/chat_request.h"

#include "cpp/common/error.h"

namespace ggml_paged {
namespace {

std::vector<std::string> pieces_of(Model & model, const char * chat, int32_t max_length) {
    std::vector<std::string> pieces = model.chat_templates().apply_in_pieces(chat);
    int64_t bytes = 0;
    for (const std::string & piece : pieces) {
        bytes += static_cast<int64_t>(piece.size());
    }
    if (model.has_tokenizer() && bytes > max_length * model.longest_token_bytes()) {
        fail(GGML_PAGED_TOO_LARGE, "a chat of ", bytes, " bytes cannot fit the ", max_length,
             " tokens that the pool and the model's context allow: shorten it");
    }
    return pieces;
}

} // namespace

std::vector<int32_t> tokenize_chat(Model & model, const char * chat, int32_t max_length) {
    const std::vector<std::string> pieces = pieces_of(model, chat, max_length);
    for (const std::string & piece : pieces) {
        if (piece.find(model.chat_templates().image_marker()) != std::string::npos) {
            fail(GGML_PAGED_INVALID_ARGUMENT, "an image has no tokens: submit the chat itself, with its images");
        }
    }
    return model.tokenize_pieces(pieces);
}

ChatRequest::ChatRequest(Model & model, const Projector * projector, const Context & context,
                         const ggml_paged_engine_request & request, int32_t max_length) {
    if (request.prompt_length != 0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "give a prompt or a chat, not both");
    }
    if (request.image_count == 0) {
        tokens = tokenize_chat(model, request.chat, max_length);
    } else if (projector == nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, "a chat with images needs the model's projector (mmproj), but none is loaded");
    } else if (request.keep_logits || request.prompt_logprobs >= 0 || request.pooling != nullptr) {
        fail(GGML_PAGED_UNSUPPORTED, "a prompt with images cannot be scored or embedded");
    } else {
        images.emplace(*projector, context, pieces_of(model, request.chat, max_length),
                       model.chat_templates().image_marker(), request);
        tokens = images->prefix().tokens;
    }

    reply = Reply::to(model, request.chat);
    if (reply && (request.grammar != nullptr || request.json_schema != nullptr || request.regex != nullptr)) {
        if (reply->must_call_a_tool()) {
            fail(GGML_PAGED_INVALID_ARGUMENT,
                 "tool_choice asks for a call, so the reply cannot also follow a grammar, a schema or a regex");
        }
        reply.reset();
    }
}

} // namespace ggml_paged
