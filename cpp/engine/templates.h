// Chat templates and JSON schemas, as llama-server applies them. Only this part of the engine uses llama-common.
#pragma once

#include <memory>
#include <string>

struct common_chat_templates;
struct llama_model;

namespace ggml_paged {

class ChatTemplates {
public:
    // Throws if the model has no template, or one that cannot be parsed.
    explicit ChatTemplates(const llama_model & model);

    // `chat` is as in ggml_paged_engine_apply_template.
    std::string apply(const char * chat) const;

private:
    std::unique_ptr<common_chat_templates, void (*)(common_chat_templates *)> templates_;
    bool supports_thinking_;
};

// Returns a GBNF grammar. Throws if the schema is not valid, or cannot be expressed as one.
std::string grammar_of_schema(const char * schema);

// llama-common has a log of its own, which writes to standard error.
void silence_templates();

} // namespace ggml_paged
