// Keeps the text of a chat's messages from being read as the special tokens with which a template marks up the turns.
//
// Before the template runs, a marker goes into a message's text, after the first character of each such token. The
// marker is a random number, which survives trimming, splitting and JSON. In the rendered text each marker becomes a
// cut, and the pieces between the cuts are tokenized one by one.
#pragma once

#include <bitset>
#include <functional>
#include <set>
#include <string>
#include <string_view>
#include <vector>

namespace ggml_paged {

class Markup {
public:
    // `whole_tokens` marks the special tokens that a text contains. A template can also form a token by joining texts
    // or deleting words, so `possible_starts` marks every character with which some special token starts.
    enum class Marks : bool { whole_tokens, possible_starts };

    void add(const std::string & token);

    // Returns the number of markers that it put in. Throws if the text holds a special token of one character.
    size_t mark(std::string & text, Marks marks, const std::string & marker) const;

    // Removes the markers, and cuts the text at each marker that lay within a token.
    std::vector<std::string> cut(const std::string & rendered, const std::string & marker) const;

private:
    bool starts_with_token(std::string_view text) const;

    std::set<std::string, std::less<>> tokens_;
    std::set<size_t> lengths_;
    std::bitset<256> first_bytes_;
};

std::string random_marker();

} // namespace ggml_paged
