#include "cpp/engine/chat/markup.h"

#include "cpp/common/arguments.h"

#include <algorithm>
#include <random>

namespace ggml_paged {
namespace {

constexpr int32_t marker_digits = 18;
constexpr int64_t max_markers = 1 << 22;

bool is_continuation(char byte) {
    return (static_cast<uint8_t>(byte) & 0xC0) == 0x80;
}

size_t first_character_bytes(std::string_view text) {
    return std::find_if_not(text.begin() + 1, text.end(), is_continuation) - text.begin();
}

} // namespace

void Markup::add(const std::string & token) {
    tokens_.insert(token);
    lengths_.insert(token.size());
    first_bytes_.set(static_cast<uint8_t>(token.at(0)));
}

bool Markup::starts_with_token(std::string_view text) const {
    return std::any_of(lengths_.begin(), lengths_.end(),
                       [&](size_t length) { return tokens_.count(text.substr(0, length)) > 0; });
}

size_t Markup::mark(std::string & text, Marks marks, const std::string & marker) const {
    std::string marked;
    int64_t count = 0;
    for (std::string_view rest = text; !rest.empty();) {
        const std::string_view character = rest.substr(0, first_character_bytes(rest));
        marked += character;
        if (first_bytes_.test(static_cast<uint8_t>(character[0])) &&
            (marks == Marks::possible_starts || starts_with_token(rest))) {
            if (tokens_.count(character) > 0) {
                fail(GGML_PAGED_INVALID_ARGUMENT, "a message holds the character '", character,
                     "', which this model can only read as a special token: remove it");
            }
            require_within_limit(++count, max_markers, "the number of special tokens that a message may spell");
            marked += marker;
        }
        rest.remove_prefix(character.size());
    }
    text = std::move(marked);
    return count;
}

std::vector<std::string> Markup::cut(const std::string & rendered, const std::string & marker) const {
    std::string text;
    std::vector<size_t> places;
    size_t from = 0;
    for (size_t at = 0; (at = rendered.find(marker, from)) != std::string::npos; from = at + marker.size()) {
        places.push_back(text.append(rendered, from, at - from).size());
    }
    text.append(rendered, from);

    std::vector<std::string> pieces;
    from = 0;
    for (const size_t place : places) {
        size_t start = std::max<size_t>(place, 1) - 1;
        while (start > 0 && is_continuation(text[start])) {
            --start;
        }
        if (place > from && starts_with_token(std::string_view(text).substr(start))) {
            pieces.push_back(text.substr(from, place - from));
            from = place;
        }
    }
    pieces.push_back(text.substr(from));
    return pieces;
}

// Only the marker's first digit is a 9, so a search cannot match it early when the text before it ends in digits.
std::string random_marker() {
    std::random_device random;
    std::string marker = "9";
    while (marker.size() < marker_digits) {
        marker += static_cast<char>('0' + random() % 9);
    }
    return marker;
}

} // namespace ggml_paged
