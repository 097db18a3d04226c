#include "cpp/engine/sampling/constraints.h"

#include "cpp/engine/json_input.h"
#include "cpp/schema/check.h"
#include "cpp/schema/pattern.h"

#include <json-schema-to-grammar.h>

namespace ggml_paged {
namespace {

constexpr int64_t max_schema_bytes = 1 << 20;

// This replaces the converter's rule for one character of a string, which counts an escaped surrogate pair as two
// characters and allows half of a pair alone.
constexpr const char * character_rule = R"gbnf(
char ::= (
    [^"\\\x00-\x1F\x7F] | "\\" ["\\bfnrt] |
    "\\u" ([0-9a-cefA-CEF] [0-9a-fA-F]{3} | [dD] [0-7] [0-9a-fA-F]{2}) |
    "\\u" [dD] [89abAB] [0-9a-fA-F]{2} "\\u" [dD] [c-fC-F] [0-9a-fA-F]{2})
)gbnf";

} // namespace

std::string grammar_of_schema(const char * schema) {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, "json_schema cannot be followed: ", [&] {
        const common_json parsed = parse_json(schema, max_schema_bytes, "the schema's size in bytes");
        return json_schema_to_grammar(enforceable_schema(parsed), true) + character_rule;
    });
}

std::string grammar_of_text(const char * regex) {
    return explaining(GGML_PAGED_INVALID_ARGUMENT, "the regex cannot be followed: ", [&] {
        require_within_limit(static_cast<int64_t>(std::strlen(regex)), max_schema_bytes, "the regex's size in bytes");
        if (!Utf8Check().add(regex)) {
            throw PatternFault("it is not UTF-8");
        }
        return grammar_of_regex(regex);
    });
}

// The limits on a second byte rule out overlong forms, surrogates, and code points past U+10FFFF.
bool Utf8Check::add(std::string_view piece) {
    for (const char each : piece) {
        const auto byte = static_cast<uint8_t>(each);
        if (missing_bytes_ > 0 ? byte < lowest_next_ || byte > highest_next_
                               : byte >= 0x80 && (byte < 0xC2 || byte > 0xF4)) {
            return false;
        }
        missing_bytes_ = missing_bytes_ > 0 ? missing_bytes_ - 1
                         : byte < 0x80      ? 0
                         : byte < 0xE0      ? 1
                         : byte < 0xF0      ? 2
                                            : 3;
        lowest_next_ = byte == 0xE0 ? 0xA0 : byte == 0xF0 ? 0x90 : 0x80;
        highest_next_ = byte == 0xED ? 0x9F : byte == 0xF4 ? 0x8F : 0xBF;
    }
    return true;
}

} // namespace ggml_paged
