// SHA-256, as FIPS 180-4 defines it, for keys that must not collide.
#pragma once

#include "ggml_paged/common.h"

#include <array>
#include <string>

namespace ggml_paged {

using Digest = std::array<char, 32>;

GGML_PAGED_API Digest sha256(std::string message);

} // namespace ggml_paged
