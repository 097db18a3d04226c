// Makes an answer satisfy a JSON schema or a regex, with a grammar and a check that the text is valid UTF-8.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

namespace ggml_paged {

// Returns a GBNF grammar. Throws if the schema is not valid, or if the grammar would not enforce all of it.
std::string grammar_of_schema(const char * schema);

// Does the same for a regular expression.
std::string grammar_of_text(const char * regex);

// Checks that a growing text is valid UTF-8. llama.cpp's grammars accept invalid bytes, and count them as characters.
class Utf8Check {
public:
    // Returns false if `piece` cannot continue a valid text, after which this object is of no use.
    bool add(std::string_view piece);

private:
    int32_t missing_bytes_ = 0;
    uint8_t lowest_next_ = 0x80;
    uint8_t highest_next_ = 0xBF;
};

} // namespace ggml_paged
