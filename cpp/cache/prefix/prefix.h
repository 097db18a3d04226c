// The identity of a prefix, from which the prefix cache makes the key of each block.
#pragma once

#include "ggml_paged/prefix.h"

#include <string>
#include <vector>

namespace ggml_paged {

// A prefix holds tokens, and everything else that their KV depends on.
struct GGML_PAGED_API Prefix {
    static constexpr int32_t max_length = 1 << 28;

    std::vector<int32_t> tokens;
    std::string scope;
    std::vector<ggml_paged_input> inputs; // sorted by position

    // False keeps the prefix's blocks out of the store. All prefixes of one scope must agree on this.
    bool storable = true;

    // Copies the C API's struct, and throws if it is invalid.
    static Prefix from(const ggml_paged_prefix & given);

    int32_t length() const { return static_cast<int32_t>(tokens.size()); }

    // Returns the key of block number `index`. Two blocks hold the same KV if their keys, and the keys of all the
    // blocks before them, are equal. Each field of a key carries its length, so concatenated keys are unambiguous.
    std::string block_key(int32_t index, int32_t block_size) const;

    // Returns the number of leading tokens whose KV is the same in both prefixes.
    int32_t common_length(const Prefix & other) const;
};

} // namespace ggml_paged
