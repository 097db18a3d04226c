// The regular expressions that llama.cpp translates correctly into a grammar for a JSON string.
#pragma once

#include <cstdint>
#include <string>

namespace ggml_paged {

// llama.cpp's grammar parser takes a higher limit on repetitions as no limit at all.
constexpr int32_t max_repetitions = 2000;

// Returns why the grammar for `pattern` would allow a string that does not match or is not JSON, or "" if it would not.
std::string fault_of_pattern(const std::string & pattern);

} // namespace ggml_paged
