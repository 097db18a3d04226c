// Rewrites a regular expression into a form that llama.cpp follows correctly: a pattern for a JSON string, or GBNF.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>
#include <string_view>

namespace ggml_paged {

// llama.cpp's grammar parser treats a repetition count above this one as unlimited.
constexpr int32_t max_repetitions = 2000;

struct PatternFault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Returns a pattern whose strings all match `pattern` and need no escape in JSON. Throws a PatternFault if it cannot.
std::string enforceable_pattern(const std::string & pattern);

// Returns a GBNF grammar whose texts all match the whole of `regex`. Throws a PatternFault if it cannot.
std::string grammar_of_regex(std::string_view regex);

} // namespace ggml_paged
