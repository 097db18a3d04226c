// Under -DGGML_PAGED=OFF, llama.cpp restores every state by itself.
#pragma once

namespace ggml_paged::hooks {
constexpr auto restore_stream = [](auto &&...) { return false; };
} // namespace ggml_paged::hooks
