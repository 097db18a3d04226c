// The tests preload this library to make llama-server keep whole sequences of any model. Exact mode refuses the models
// that really need that, and the differential test needs exact mode.
#include "cpp/llama/memory/llama_state.h"

const char * ggml_paged::why_opaque(const std::vector<llama_context *> & /*contexts*/, bool /*has_drafts*/,
                                    bool /*has_projector*/) {
    return "a test asks for that";
}
