// The identity of a prefix, from which the prefix cache makes the key of each block.
#pragma once

#include "cpp/common/export.h"
#include "ggml_paged/prefix.h"

#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ggml_paged {

// A prefix holds tokens, and everything else that their KV depends on.
struct GGML_PAGED_CLASS_API Prefix {
    static constexpr int32_t max_length = 1 << 28;

    std::vector<int32_t> tokens;
    std::string scope;
    std::vector<ggml_paged_input> inputs; // sorted by position

    // False keeps the prefix's blocks out of the store. All prefixes of one scope must agree on this.
    bool storable = true;

    // If each input must be computed whole, as llama-server's images must, this has the position after each input.
    std::vector<int32_t> input_ends = {};

    // The model's position for the token after each such input. Under M-RoPE it is less than the input's end.
    std::vector<int32_t> positions_after_inputs = {};

    // Copies the C API's struct, and throws if it is invalid.
    static Prefix from(const ggml_paged_prefix & given);

    // Undoes key_of for a prefix's first tokens. Returns nothing if `key` is no such key.
    static std::optional<Prefix> of_first_key(std::string_view key);

    int32_t length() const { return static_cast<int32_t>(tokens.size()); }

    // Returns the key of block number `index`. Two blocks hold the same KV if their keys, and the keys of all the
    // blocks before them, are equal. Each field of a key carries its length, so concatenated keys are unambiguous.
    std::string block_key(int32_t index, int32_t block_size) const {
        return key_of(index * block_size, (index + 1) * block_size);
    }

    // Returns the key of the tokens from `begin` to before `end`, which need not be a whole block.
    std::string key_of(int32_t begin, int32_t end) const;

    // Returns `length`, unless the first `length` tokens end inside an input that must be computed whole. Then returns
    // the position of that input.
    int32_t whole_inputs_within(int32_t length) const;
    bool splits_input(int32_t length) const { return whole_inputs_within(length) < length; }

    // Returns how many tokens from `position` on belong to such inputs, with no text between them.
    int32_t input_tokens_at(int32_t position) const;

    // Returns the position of the first such input that starts at or after `position`, or the prefix's length.
    int32_t next_input(int32_t position) const;

    // Returns the model's position for the token that follows the first `length` tokens.
    int32_t position_after(int32_t length) const;

    // Returns the number of leading tokens whose KV is the same in both prefixes.
    int32_t common_length(const Prefix & other) const;
};

} // namespace ggml_paged
