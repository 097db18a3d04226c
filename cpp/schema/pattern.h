// Rewrites a regular expression into the forms that llama.cpp translates correctly into a grammar for a JSON string.
#pragma once

#include <cstdint>
#include <stdexcept>
#include <string>

namespace ggml_paged {

// llama.cpp's grammar parser treats a repetition count above this one as unlimited.
constexpr int32_t max_repetitions = 2000;

struct PatternFault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// Returns a pattern whose strings all match `pattern` and need no escape in JSON. Throws a PatternFault if it cannot.
std::string enforceable_pattern(const std::string & pattern);

} // namespace ggml_paged
