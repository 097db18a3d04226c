// Chat templates, as llama-server applies them.
#pragma once

#include "cpp/engine/chat/markup.h"

#include <memory>
#include <set>
#include <string>
#include <vector>

struct common_chat_params;
struct common_chat_templates;
struct common_chat_templates_inputs;
struct llama_model;

namespace ggml_paged {

// Renders chats with a model's templates. A `chat` is the JSON that ggml_paged_engine_apply_template takes.
class ChatTemplates {
public:
    // Throws if the model has no template, or one that cannot be parsed.
    explicit ChatTemplates(const llama_model & model);

    std::string apply(const char * chat) const;

    // Returns the prompt's text in pieces, with a cut inside each special token that is written in a message.
    // Model::tokenize_pieces then tokenizes such a token as plain text.
    std::vector<std::string> apply_in_pieces(const char * chat) const;

    // The text of a prompt has this in the place of each image.
    const std::string & image_marker() const { return image_marker_; }

    // Returns llama-common's grammar and parser for the reply. Throws if they cannot enforce the chat's tool_choice.
    common_chat_params reply_format(const char * chat) const;

private:
    using Inputs = common_chat_templates_inputs;

    void find_markup(const llama_model & model);
    Inputs read(const char * chat) const;
    std::string render(const Inputs & inputs) const;
    std::string render_whole(const Inputs & inputs) const;
    void require_all_shown(Inputs probe) const;
    size_t mark(Inputs & inputs, Markup::Marks marks) const;

    std::unique_ptr<common_chat_templates, void (*)(common_chat_templates *)> templates_;
    bool supports_thinking_;
    std::string marker_ = random_marker();
    std::string image_marker_ = random_marker();
    Markup markup_;      // These tokens are plain text in any message but the assistant's.
    Markup turn_markup_; // These tokens, which open and close turns, are plain text in the assistant's too.
    mutable std::set<std::string> shown_shapes_; // Chats of these shapes have passed require_all_shown.
};

// Turns off llama-common's log, which is separate from llama.cpp's and writes to standard error.
void silence_templates();

} // namespace ggml_paged
