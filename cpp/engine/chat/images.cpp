#include "cpp/engine/chat/images.h"

#include "cpp/common/arguments.h"
#include "cpp/common/sha256.h"
#include "cpp/engine/errors.h"
#include "cpp/llama/drafts.h"
#include "cpp/llama/fingerprint.h"

#include <mtmd-helper.h>
#include <mtmd.h>

// This is llama-server's decoder, so an image has the same pixels here as there.
#define STB_IMAGE_IMPLEMENTATION
#define STB_IMAGE_STATIC
#ifdef __clang_analyzer__
#undef STB_IMAGE_IMPLEMENTATION
#undef STB_IMAGE_STATIC
#endif
#include <stb/stb_image.h>

#include <filesystem>

namespace ggml_paged {
namespace {

constexpr int64_t max_file_bytes = 256 << 20;
constexpr int64_t max_pixels = 1 << 27;

mtmd::bitmap_ptr bitmap_of(const std::string & file) {
    const auto * bytes = reinterpret_cast<const stbi_uc *>(file.data());
    const auto size = static_cast<int>(file.size());
    int width = 0;
    int height = 0;
    if (stbi_info_from_memory(bytes, size, &width, &height, nullptr) != 0) {
        require_within_limit(int64_t{width} * height, max_pixels, "the number of an image's pixels");
    }
    const std::unique_ptr<stbi_uc, void (*)(void *)> pixels(
        stbi_load_from_memory(bytes, size, &width, &height, nullptr, 3), stbi_image_free);
    if (!pixels) {
        fail(GGML_PAGED_INVALID_ARGUMENT,
             "an image is damaged, or is no PNG, JPEG, GIF or BMP file: ", stbi_failure_reason());
    }
    return mtmd::bitmap_ptr(mtmd_bitmap_init(width, height, pixels.get()));
}

} // namespace

Projector::Projector(const Model & model, Context & context, const char * path) {
    if (std::error_code ignored; !std::filesystem::is_regular_file(path, ignored)) {
        fail(GGML_PAGED_BAD_MODEL, "cannot load the projector ", path, ": there is no such file");
    }
    mtmd_context_params params = mtmd_context_params_default();
    params.use_gpu = !uses_only_the_cpu(context.get());
    params.n_threads = llama_n_threads(&context.get());
    params.print_timings = params.warmup = false;
    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    mtmd_helper_log_set(log_as_llama, nullptr);
    encoder = {mtmd_init_from_file(path, &model.get(), params), mtmd_free};
    if (!encoder || !mtmd_support_vision(encoder.get())) {
        fail(GGML_PAGED_BAD_MODEL, "cannot load the projector ", path, ": ",
             encoder ? "it takes no images" : errors.cause());
    }
    fingerprint = fingerprint_of(path);
}

ImagePrompt::ImagePrompt(const Projector & projector, const Context & context, const std::vector<std::string> & pieces,
                         const std::string & marker, const ggml_paged_engine_request & request)
    : projector_(&projector) {
    require_array(request.images, request.image_count, "images");
    int32_t shown = 0;
    for (const std::string & piece : pieces) {
        size_t from = 0;
        for (size_t at = 0; (at = piece.find(marker, from)) != std::string::npos; from = at + marker.size(), ++shown) {
            if (shown < request.image_count) {
                const ggml_paged_image & image = request.images[shown];
                require_range(static_cast<int64_t>(image.bytes), 1, max_file_bytes, "an image's size in bytes");
                parts_.push_back({false, piece.substr(from, at - from)});
                parts_.push_back({true, {&required(image.data, "an image's data"), image.bytes}});
            }
        }
        parts_.push_back({false, piece.substr(from)});
    }
    if (shown != request.image_count) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the chat has ", request.image_count, " images, but its template shows ",
             shown);
    }

    const std::shared_ptr<mtmd_input_chunks> chunks = tokenize();
    for (size_t i = 0; i < mtmd_input_chunks_size(chunks.get()); ++i) {
        const mtmd_input_chunk * chunk = mtmd_input_chunks_get(chunks.get(), i);
        size_t count = mtmd_input_chunk_get_n_tokens(chunk);
        if (mtmd_input_chunk_get_type(chunk) == MTMD_INPUT_CHUNK_TYPE_TEXT) {
            const llama_token * tokens = mtmd_input_chunk_get_tokens_text(chunk, &count);
            prefix_.tokens.insert(prefix_.tokens.end(), tokens, tokens + count);
            continue;
        }
        if (mtmd_decode_use_non_causal(projector.encoder.get(), chunk) && count > llama_n_ubatch(&context.get())) {
            fail(GGML_PAGED_TOO_LARGE, "an image of ", count, " tokens must be computed in one batch, but a batch has ",
                 llama_n_ubatch(&context.get()), ": raise batch_tokens");
        }
        ggml_paged_input & input = prefix_.inputs.emplace_back(ggml_paged_input{prefix_.length(), {}});
        const Digest digest = sha256(projector.fingerprint + mtmd_input_chunk_get_id(chunk) + std::to_string(count));
        std::copy(digest.begin(), digest.end(), input.digest);
        prefix_.positions_after_inputs.push_back(prefix_.position_after(input.position) +
                                                 mtmd_input_chunk_get_n_pos(chunk));
        prefix_.tokens.resize(prefix_.tokens.size() + count, LLAMA_TOKEN_NULL);
        prefix_.input_ends.push_back(prefix_.length());
    }
    if (prefix_.tokens.back() == LLAMA_TOKEN_NULL) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the prompt ends with an image: add some text after it");
    }
}

std::shared_ptr<mtmd_input_chunks> ImagePrompt::tokenize() const {
    std::deque<mtmd::bitmap_ptr> bitmaps;
    std::deque<mtmd_input_text> texts;
    std::deque<mtmd_input_part> parts;
    std::vector<const mtmd_input_part *> pointers;
    for (const Part & part : parts_) {
        if (part.is_image) {
            mtmd_bitmap * bitmap = bitmaps.emplace_back(bitmap_of(part.bytes)).get();
            mtmd_bitmap_set_id(bitmap, hex_of(sha256(part.bytes)).c_str());
            pointers.push_back(&parts.emplace_back(mtmd_input_part{nullptr, bitmap}));
        } else if (!part.bytes.empty()) {
            texts.push_back({part.bytes.c_str(), part.bytes.size(), false, true});
            pointers.push_back(&parts.emplace_back(mtmd_input_part{&texts.back(), nullptr}));
        }
    }
    const LlamaErrors errors(LlamaErrors::Aborts::become_exceptions);
    std::shared_ptr<mtmd_input_chunks> chunks(mtmd_input_chunks_init(), mtmd_input_chunks_free);
    if (mtmd_tokenize_from_parts(projector_->encoder.get(), chunks.get(), pointers.data(), pointers.size(), true) !=
        0) {
        fail(GGML_PAGED_INVALID_ARGUMENT, "the projector cannot take an image: ", errors.cause());
    }
    return chunks;
}

void ImagePrompt::compute(Context & context, const ggml_paged_chunk & chunk) {
    chunks_ = chunks_ ? chunks_ : tokenize();
    mtmd_context * encoder = projector_->encoder.get();
    const int32_t end = chunk.position + prefix_.input_tokens_at(chunk.position);
    const LlamaErrors errors;
    for (int32_t i = 0, start = 0; start < end; ++i) {
        const mtmd_input_chunk * image = mtmd_input_chunks_get(chunks_.get(), i);
        llama_pos next = 0;
        if (start >= chunk.position &&
            (mtmd_encode_chunk(encoder, image) != 0 ||
             mtmd_helper_decode_image_chunk(encoder, &context.get(), image, mtmd_get_output_embd(encoder),
                                            prefix_.position_after(start), chunk.sequence, context.batch_capacity(),
                                            &next, nullptr, nullptr) != 0)) {
            fail(GGML_PAGED_INTERNAL, "llama.cpp could not compute an image: ", errors.cause());
        }
        start += static_cast<int32_t>(mtmd_input_chunk_get_n_tokens(image));
    }
    llama_synchronize(&context.get());
}

} // namespace ggml_paged
