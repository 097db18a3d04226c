// Images in a chat: a vision projector turns each into embeddings, which take the place of tokens in the prompt.
#pragma once

#include "cpp/cache/prefix/prefix.h"
#include "cpp/engine/context.h"

struct mtmd_context;
struct mtmd_input_chunks;

namespace ggml_paged {

struct Projector {
    // Throws if the file is missing, damaged or for another model.
    Projector(const Model & model, Context & context, const char * path);

    std::shared_ptr<mtmd_context> encoder;
    std::string fingerprint;
};

// A prompt of text and images. While it waits it holds only the images' files, which are far smaller than their pixels.
class ImagePrompt {
public:
    // The text is in `pieces`, as from ChatTemplates::apply_in_pieces, and has `marker` in the place of each of the
    // request's images. Throws if an image cannot be read, or cannot be computed in this context.
    ImagePrompt(const Projector & projector, const Context & context, const std::vector<std::string> & pieces,
                const std::string & marker, const ggml_paged_engine_request & request);

    // An image's tokens are LLAMA_TOKEN_NULL. The prefix has no scope.
    const Prefix & prefix() const { return prefix_; }

    // Encodes and computes the images that the chunk starts with.
    void compute(Context & context, const ggml_paged_chunk & chunk);

    // Frees the pixels, which are read again if they are needed.
    void release() { chunks_.reset(); }

private:
    struct Part {
        bool is_image;
        std::string bytes;
    };

    std::shared_ptr<mtmd_input_chunks> tokenize() const;

    const Projector * projector_;
    std::vector<Part> parts_;
    Prefix prefix_;
    std::shared_ptr<mtmd_input_chunks> chunks_;
};

} // namespace ggml_paged
