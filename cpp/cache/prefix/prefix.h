#pragma once

#include "ggml_paged/prefix.h"

#include <string>
#include <vector>

namespace ggml_paged {

// Tokens, and all else that their KV depends on.
struct GGML_PAGED_API Prefix {
    static constexpr int32_t max_length = 1 << 28;

    std::vector<int32_t> tokens;
    std::string scope;
    std::vector<ggml_paged_input> inputs; // by position
    bool storable = true;                 // False keeps its blocks out of the store. A scope never has both kinds.

    // Throws on a bad one.
    static Prefix from(const ggml_paged_prefix & given);

    int32_t length() const { return static_cast<int32_t>(tokens.size()); }

    // Two blocks that follow equal blocks hold the same KV if their keys are equal. Keys joined end to end stay apart.
    std::string block_key(int32_t index, int32_t block_size) const;

    // The number of leading tokens whose KV is the same in both.
    int32_t common_length(const Prefix & other) const;
};

} // namespace ggml_paged
