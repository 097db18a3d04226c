// Patterns for the string formats of JSON Schema. llama.cpp ignores most formats, and its dates include 31 April.
#pragma once

#include <cstdint>
#include <string>

namespace ggml_paged {

struct StringFormat {
    std::string pattern;  // It has no anchors, and matches only valid strings. It is empty if there is no such pattern.
    int32_t shortest = 0; // No string that the pattern matches is shorter than this, or longer than `longest`.
    int32_t longest = 0;
};

// Returns null if validators do not know the name, which is then an annotation.
const StringFormat * string_format_named(const std::string & name);

} // namespace ggml_paged
