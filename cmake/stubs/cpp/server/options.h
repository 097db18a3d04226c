// The fields that llama.cpp's own structs gain, under -DGGML_PAGED=OFF.
#pragma once

#include <cstdint>

namespace ggml_paged {

struct ServerOptions {};
struct RequestOptions {};

struct SlotBudget {
    static constexpr bool waits = false;
    static constexpr int32_t prompt_tokens = INT32_MAX;
    static constexpr int32_t drafts = INT32_MAX;
};

namespace hooks {
constexpr auto takes_flag = [](auto &) { return false; };
} // namespace hooks

} // namespace ggml_paged
