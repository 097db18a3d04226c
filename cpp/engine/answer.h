// Holds what a finished request has besides its tokens, for as long as the caller may read it.
#pragma once

#include "cpp/engine/generation.h"

namespace ggml_paged {

class Answer {
public:
    Answer(Generation & generation, bool is_cut_short);
    Answer(const Answer &) = delete;
    Answer & operator=(const Answer &) = delete;

    const ggml_paged_answer & get() const { return answer_; }

private:
    std::vector<float> embedding_;
    ParsedReply reply_;
    std::vector<ggml_paged_tool_call> tool_calls_;
    ggml_paged_answer answer_{};
};

} // namespace ggml_paged
