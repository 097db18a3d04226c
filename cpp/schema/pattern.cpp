#include "cpp/schema/pattern.h"

#include <algorithm>
#include <cctype>
#include <optional>
#include <string_view>
#include <utility>
#include <vector>

namespace ggml_paged {
namespace {

constexpr int32_t max_group_depth = 100;

constexpr uint32_t last_code_point = 0x10FFFF;

using Ranges = std::vector<std::pair<uint32_t, uint32_t>>; // Each range includes both of its ends.

Ranges joined(Ranges some, const Ranges & others) {
    some.insert(some.end(), others.begin(), others.end());
    return some;
}

Ranges complement(Ranges ranges) {
    std::sort(ranges.begin(), ranges.end());
    Ranges gaps;
    uint32_t next = 0;
    for (const auto & [first, last] : ranges) {
        if (first > next) {
            gaps.emplace_back(next, first - 1);
        }
        next = std::max(next, last + 1);
    }
    return next > last_code_point ? gaps : joined(gaps, {{next, last_code_point}});
}

// Validators disagree on what \d, \w and \s match beyond ASCII. Every validator matches the characters in `surely`, and
// none matches a character outside `possibly`.
struct CharacterClass {
    Ranges surely;
    Ranges possibly;

    CharacterClass negated() const { return {complement(possibly), complement(surely)}; }
};

CharacterClass shorthand_class(char letter) {
    if (letter == 's') {
        const Ranges ascii = {{'\t', '\r'}, {' ', ' '}};
        return {ascii, joined(ascii, {{0x1C, 0x1F},
                                      {0x85, 0x85},
                                      {0xA0, 0xA0},
                                      {0x1680, 0x1680},
                                      {0x2000, 0x200A},
                                      {0x2028, 0x2029},
                                      {0x202F, 0x202F},
                                      {0x205F, 0x205F},
                                      {0x3000, 0x3000},
                                      {0xFEFF, 0xFEFF}})};
    }
    const Ranges ascii = letter == 'd' ? Ranges{{'0', '9'}} : Ranges{{'0', '9'}, {'A', 'Z'}, {'_', '_'}, {'a', 'z'}};
    return {ascii, joined(ascii, {{0x80, last_code_point}})};
}

std::string spelling_of(uint32_t character) {
    if (character < 0x80 && std::isalnum(static_cast<int>(character)) != 0) {
        return {static_cast<char>(character)};
    }
    std::string escape = character < 0x80 ? "\\x" : "\\U";
    for (int shift = character < 0x80 ? 4 : 28; shift >= 0; shift -= 4) {
        escape += "0123456789ABCDEF"[character >> shift & 15];
    }
    return escape;
}

std::string spelling_of(const Ranges & ranges, const Ranges & left_out) {
    std::string text;
    for (const auto & [first, last] : complement(joined(joined(complement(ranges), left_out), {{0xD800, 0xDFFF}}))) {
        text += spelling_of(first) + (last > first ? "-" + spelling_of(last) : "");
    }
    return text;
}

// Returns the ranges as a character class. Characters that JSON must escape are left out, since the grammar writes them
// unescaped. A lone symbol gets brackets too, because the converter repeats escaped and non-ASCII literals wrongly.
std::string class_in_json(const Ranges & ranges) {
    const std::string text = spelling_of(ranges, {{0, 0x1F}, {'"', '"'}, {'\\', '\\'}});
    if (text.empty()) {
        throw PatternFault("a part of it matches only quotes, backslashes or control characters: remove that part");
    }
    return text.size() == 1 ? text : "[" + text + "]";
}

// A grammar stops reading a token at a NUL.
std::string class_in_gbnf(const Ranges & ranges) {
    const std::string text = spelling_of(ranges, {{0, 0}});
    if (text.empty()) {
        throw PatternFault("a part of it matches no character but NUL: remove that part");
    }
    return "[" + text + "]";
}

bool is_one_of(char character, std::string_view characters) {
    return characters.find(character) != std::string_view::npos;
}

// Rewrites the text between a pattern's anchors, with each character or class as `class_of` writes it. Throws a
// PatternFault at any construct that may be translated wrongly.
class PatternReader {
public:
    PatternReader(std::string_view text, std::string (*class_of)(const Ranges &)) : rest_(text), class_of_(class_of) {}

    std::string read() {
        std::string rewritten = read_alternatives(0);
        if (!rest_.empty()) {
            throw PatternFault("its parentheses do not balance");
        }
        return rewritten;
    }

private:
    bool take(std::string_view start) {
        const bool found = rest_.substr(0, start.size()) == start;
        rest_.remove_prefix(found ? start.size() : 0);
        return found;
    }

    bool is_at(std::string_view characters) const { return !rest_.empty() && is_one_of(rest_[0], characters); }

    std::string read_alternatives(int32_t depth) {
        std::string rewritten;
        while (!rest_.empty() && !is_at(")")) {
            if (take("|")) {
                rewritten += '|';
                continue;
            }
            rewritten += take("(") ? read_group(depth + 1) : class_of_(read_atom());
            const std::string_view quantifier = rest_;
            read_quantifier();
            rewritten += quantifier.substr(0, quantifier.size() - rest_.size());
        }
        return rewritten;
    }

    std::string read_group(int32_t depth) {
        if (depth > max_group_depth) {
            throw PatternFault("its groups are nested too deeply");
        }
        if (!take("?:") && is_at("?")) {
            throw PatternFault("a group must start with ( or (?:");
        }
        const std::string inside = read_alternatives(depth);
        if (!take(")")) {
            throw PatternFault("its parentheses do not balance");
        }
        return "(" + inside + ")";
    }

    Ranges read_atom() {
        if (take("[")) {
            return read_class();
        }
        if (take(".")) {
            return complement({{'\n', '\r'}, {0x2028, 0x2029}});
        }
        if (is_at("^$*+?{}]")) {
            throw PatternFault(std::string("the ") + rest_[0] + " has no place here: remove or escape it");
        }
        if (const std::optional<CharacterClass> shorthand = read_shorthand()) {
            return shorthand->surely;
        }
        const uint32_t character = read_character();
        return {{character, character}};
    }

    std::optional<CharacterClass> read_shorthand() {
        for (const auto & [escape, opposite] : {std::pair("\\d", "\\D"), {"\\w", "\\W"}, {"\\s", "\\S"}}) {
            if (take(escape)) {
                return shorthand_class(escape[1]);
            }
            if (take(opposite)) {
                return shorthand_class(escape[1]).negated();
            }
        }
        return std::nullopt;
    }

    Ranges read_class() {
        const bool is_negated = take("^");
        Ranges ranges;
        do {
            if (rest_.empty() || is_at("]")) {
                throw PatternFault("a class is empty or has no end");
            }
            if (const std::optional<CharacterClass> shorthand = read_shorthand()) {
                ranges = joined(std::move(ranges), is_negated ? shorthand->possibly : shorthand->surely);
                continue;
            }
            const uint32_t first = read_character();
            const bool is_range = rest_.size() > 1 && rest_[1] != ']' && take("-");
            ranges.emplace_back(first, is_range ? read_character() : first);
            if (ranges.back().second < first) {
                throw PatternFault("a range of characters runs backwards");
            }
        } while (!take("]"));
        return is_negated ? complement(ranges) : ranges;
    }

    uint32_t read_character() {
        if (take("\\x")) {
            return read_digits(16, 2, 2);
        }
        if (take("\\u")) {
            return read_digits(16, 4, 4);
        }
        for (const auto & [escape, character] : {std::pair("\\n", '\n'), {"\\r", '\r'}, {"\\t", '\t'}}) {
            if (take(escape)) {
                return static_cast<uint8_t>(character);
            }
        }
        if (take("\\") && (!is_ascii_next() || std::isalnum(rest_[0]) != 0)) {
            throw PatternFault("the escape \\" + std::string(rest_.substr(0, is_ascii_next() ? 1 : 0)) +
                               " is not translated: write the character itself, or a class such as [A-Za-z]");
        }
        return read_code_point();
    }

    bool is_ascii_next() const { return !rest_.empty() && static_cast<uint8_t>(rest_[0]) < 0x80; }

    // The JSON parser has checked that the text is UTF-8.
    uint32_t read_code_point() {
        const auto first = static_cast<uint8_t>(rest_.at(0));
        const size_t bytes = first < 0x80 ? 1 : first < 0xE0 ? 2 : first < 0xF0 ? 3 : 4;
        uint32_t code_point = bytes == 1 ? first : first & (0xFF >> (bytes + 1));
        for (size_t i = 1; i < bytes; ++i) {
            code_point = code_point << 6 | (static_cast<uint8_t>(rest_.at(i)) & 0x3F);
        }
        rest_.remove_prefix(bytes);
        return code_point;
    }

    uint32_t read_digits(int base, size_t fewest, size_t most) {
        const std::string_view digits = base == 10 ? "0123456789" : "0123456789abcdefABCDEF";
        const size_t count = std::min({rest_.find_first_not_of(digits), rest_.size(), most});
        if (count < fewest) {
            throw PatternFault("a count or an escape lacks digits");
        }
        const auto value = static_cast<uint32_t>(std::stoul(std::string(rest_.substr(0, count)), nullptr, base));
        rest_.remove_prefix(count);
        return value;
    }

    void read_quantifier() {
        if (take("{")) {
            const uint32_t fewest = read_digits(10, 1, 9);
            const uint32_t most = take(",") && !is_at("}") ? read_digits(10, 1, 9) : fewest;
            if (!take("}") || most < fewest || most > max_repetitions) {
                throw PatternFault("a count must be {n}, {n,} or {n,m}, up to " + std::to_string(max_repetitions));
            }
        } else if (!take("*") && !take("+") && !take("?")) {
            return;
        }
        if (is_at("*+?{")) {
            throw PatternFault("one quantifier follows another: remove the second");
        }
    }

    std::string_view rest_;
    std::string (*class_of_)(const Ranges &);
};

} // namespace

std::string enforceable_pattern(const std::string & pattern) {
    if (pattern.size() < 2 || pattern.front() != '^' || pattern.back() != '$') {
        throw PatternFault("it must start with ^ and end with $");
    }
    return "^" + PatternReader(std::string_view(pattern).substr(1, pattern.size() - 2), class_in_json).read() + "$";
}

// GBNF writes groups, alternatives and quantifiers as a regular expression does.
std::string grammar_of_regex(std::string_view regex) {
    regex.remove_prefix(regex.substr(0, 1) == "^" ? 1 : 0);
    if (!regex.empty() && regex.back() == '$') {
        const std::string_view before = regex.substr(0, regex.size() - 1);
        const size_t backslashes = before.size() - (before.find_last_not_of('\\') + 1);
        regex.remove_suffix(backslashes % 2 == 0 ? 1 : 0);
    }
    return "root ::= (" + PatternReader(regex, class_in_gbnf).read() + ")";
}

} // namespace ggml_paged
