// Follows a GBNF grammar for a drafter, with llama.cpp's own parser.
#pragma once

#include "cpp/scheduler/drafts/grammar_lookahead.h"
#include "ggml_paged/common.h"

#include <memory>
#include <string>

struct llama_vocab;

namespace ggml_paged {

// A grammar that holds for all of an answer. One that waits for a trigger, as for an optional tool call, is left out.
struct AnswerGrammar {
    std::string gbnf;
    std::string generation_prompt; // The prompt ends with this start of the reply, which the grammar includes.
};

// Returns null if the grammar is empty. The answer begins after `prompt_length` tokens.
GGML_PAGED_API std::unique_ptr<GrammarLookahead> lookahead_for(const llama_vocab & vocabulary, AnswerGrammar grammar,
                                                               size_t prompt_length);

} // namespace ggml_paged
