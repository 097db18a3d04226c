#pragma once

#include <string>

namespace ggml_paged {

// A hash of all the bytes of a GGUF file, and of its other parts if it is the first of several.
std::string fingerprint_of(const std::string & path);

} // namespace ggml_paged
