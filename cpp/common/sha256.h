// SHA-256, as FIPS 180-4 defines it, for keys that must not collide.
#pragma once

#include "ggml_paged/common.h"

#include <array>
#include <string>

namespace ggml_paged {

using Digest = std::array<char, 32>;

GGML_PAGED_API Digest sha256(std::string message);

inline std::string hex_of(const Digest & digest) {
    std::string text;
    for (const char byte : digest) {
        text += {"0123456789abcdef"[byte >> 4 & 15], "0123456789abcdef"[byte & 15]};
    }
    return text;
}

} // namespace ggml_paged
