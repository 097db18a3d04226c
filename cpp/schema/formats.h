// Gives a pattern for each string format of JSON Schema, because llama.cpp ignores most formats and allows 31 April.
#pragma once

#include <cstdint>
#include <string>

namespace ggml_paged {

struct StringFormat {
    std::string pattern;  // The pattern has no anchors, and matches only valid strings. It is empty if there is none.
    int32_t shortest = 0; // No string that the pattern matches is shorter than this, or longer than `longest`.
    int32_t longest = 0;
};

// Returns null for a format that validators do not know, and therefore do not check.
const StringFormat * string_format_named(const std::string & name);

} // namespace ggml_paged
