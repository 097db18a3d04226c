// A card's memory for tests/gpus.py, through whichever runtime the library has: CUDA's or the twin's.
#include "cpp/attention/gpu/device.h"
#include "cpp/common/error.h"

using namespace ggml_paged;

extern "C" {

GGML_PAGED_API ggml_paged_status card_allocate(int32_t card, size_t bytes, void ** memory) {
    return guard([&] {
        const gpu::OnCard on_card(card);
        *memory = gpu::runtime().allocate(bytes);
    });
}

GGML_PAGED_API void card_free(void * memory) {
    gpu::runtime().release(memory);
}

GGML_PAGED_API ggml_paged_status card_copy(int32_t card, void * to, const void * from, size_t bytes) {
    return guard([&] {
        const gpu::OnCard on_card(card);
        gpu::runtime().copy(to, from, bytes, nullptr);
        gpu::runtime().wait(nullptr);
    });
}
}
