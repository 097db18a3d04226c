#include "cpp/schema/pattern.h"

#include <algorithm>
#include <stdexcept>
#include <string_view>
#include <utility>
#include <vector>

namespace ggml_paged {
namespace {

constexpr int32_t max_group_depth = 100;

struct PatternFault : std::runtime_error {
    using std::runtime_error::runtime_error;
};

// The grammar writes a pattern's characters between the quotes as they are, and never escapes one.
bool needs_json_escape(uint32_t character) {
    return character < 0x20 || character == '"' || character == '\\';
}

bool is_one_of(char character, std::string_view characters) {
    return characters.find(character) != std::string_view::npos;
}

// Reads what lies between a pattern's anchors, and throws a PatternFault at the first construct that is not known good.
class PatternReader {
public:
    explicit PatternReader(std::string_view text) : rest_(text) {}

    void read() {
        read_alternatives(0);
        if (!rest_.empty()) {
            throw PatternFault("its parentheses do not balance");
        }
    }

private:
    bool take(std::string_view start) {
        const bool found = rest_.substr(0, start.size()) == start;
        rest_.remove_prefix(found ? start.size() : 0);
        return found;
    }

    bool is_at(std::string_view characters) const { return !rest_.empty() && is_one_of(rest_[0], characters); }

    void read_alternatives(int32_t depth) {
        bool follows_literal = false;
        while (!rest_.empty() && !is_at(")")) {
            if (take("|")) {
                follows_literal = false;
            } else if (is_at("([")) {
                if (take("(")) {
                    read_group(depth + 1);
                } else {
                    read_class();
                }
                read_quantifier();
                follows_literal = false;
            } else {
                follows_literal = read_literal(follows_literal);
            }
        }
    }

    void read_group(int32_t depth) {
        if (depth > max_group_depth) {
            throw PatternFault("its groups are nested too deeply");
        }
        if (!take("?:") && is_at("?")) {
            throw PatternFault("a group must start with ( or (?:");
        }
        read_alternatives(depth);
        if (!take(")")) {
            throw PatternFault("its parentheses do not balance");
        }
    }

    // Returns false if a quantifier followed the character. The converter would repeat an escape together with the
    // literal before it, and only the last byte of a character that has several.
    bool read_literal(bool follows_literal) {
        if (is_at(".")) {
            throw PatternFault("a dot also matches quotes and backslashes: write a class such as [^\"\\\\\\x00-\\x1f]");
        }
        if (is_at("^$*+?{}]")) {
            throw PatternFault(std::string("the ") + rest_[0] + " has no place here: remove or escape it");
        }
        const bool repeats_wrongly = (follows_literal && is_at("\\")) || static_cast<uint8_t>(rest_[0]) >= 0x80;
        if (needs_json_escape(read_character("^$.[]()|{}*+?-"))) {
            throw PatternFault("it holds a quote, a backslash or a control character");
        }
        const bool is_repeated = read_quantifier();
        if (is_repeated && repeats_wrongly) {
            throw PatternFault("an escaped or non-ASCII character is repeated: put it in parentheses");
        }
        return !is_repeated;
    }

    void read_class() {
        take("[");
        const bool is_negated = take("^");
        std::vector<std::pair<uint32_t, uint32_t>> ranges;
        do {
            if (rest_.empty() || is_at("]")) {
                throw PatternFault("a class is empty or has no end");
            }
            const uint32_t first = read_character("[]-");
            const bool is_range = rest_.size() > 1 && rest_[1] != ']' && take("-");
            ranges.emplace_back(first, is_range ? read_character("[]-") : first);
            if (ranges.back().second < first) {
                throw PatternFault("a range of characters runs backwards");
            }
        } while (!take("]"));

        for (uint32_t character = 0; character <= '\\'; ++character) {
            const auto holds = [&](const auto & range) {
                return range.first <= character && character <= range.second;
            };
            if (needs_json_escape(character) && std::any_of(ranges.begin(), ranges.end(), holds) != is_negated) {
                throw PatternFault("a class matches quotes, backslashes or control characters: leave them out, as "
                                   "[^\"\\\\\\x00-\\x1f] does");
            }
        }
    }

    // `escapable` lists the punctuation before which the converter accepts a backslash here.
    uint32_t read_character(std::string_view escapable) {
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
        if (take("\\") && !is_at(escapable) && !is_at("\"\\")) {
            const bool is_class = is_at("dDwWsSpP");
            throw PatternFault("the escape \\" + std::string(rest_.substr(0, is_ascii_next() ? 1 : 0)) +
                               (is_class ? " is not translated: write a class such as [0-9] or [A-Za-z0-9_]"
                                         : " is not translated: write the character itself"));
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

    bool read_quantifier() {
        if (take("{")) {
            const uint32_t fewest = read_digits(10, 1, 9);
            const uint32_t most = take(",") && !is_at("}") ? read_digits(10, 1, 9) : fewest;
            if (!take("}") || most < fewest || most > max_repetitions) {
                throw PatternFault("a count must be {n}, {n,} or {n,m}, up to " + std::to_string(max_repetitions));
            }
        } else if (!take("*") && !take("+") && !take("?")) {
            return false;
        }
        if (is_at("*+?{")) {
            throw PatternFault("one quantifier follows another: remove the second");
        }
        return true;
    }

    std::string_view rest_;
};

} // namespace

std::string fault_of_pattern(const std::string & pattern) {
    if (pattern.size() < 2 || pattern.front() != '^' || pattern.back() != '$') {
        return "it must start with ^ and end with $";
    }
    try {
        PatternReader(std::string_view(pattern).substr(1, pattern.size() - 2)).read();
        return "";
    } catch (const PatternFault & fault) {
        return fault.what();
    }
}

} // namespace ggml_paged
