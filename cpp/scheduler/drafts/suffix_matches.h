// Finds the places in some texts that end as a request's text does, and lets them vote on its next token.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <optional>
#include <vector>

namespace ggml_paged {

// The search needs no index: scanning 100,000 tokens takes tens of microseconds, and a step takes milliseconds.
class SuffixMatches {
public:
    // A longer match counts as this long.
    static constexpr int32_t max_length = 32;

    // `text` must not be empty, and only `search` reads it. The texts that are searched must not change afterwards.
    explicit SuffixMatches(const std::vector<int32_t> & text) : text_(text) {}

    // Keeps the longest matches so far. Among equals it keeps those of the earlier call, and then the later places.
    void search(const std::vector<int32_t> & tokens, bool is_of_other_requests);

    // Drops the matches that do not go on with a token for which `is_allowed` holds.
    void keep_if(const std::function<bool(int32_t)> & is_allowed);

    struct Guess {
        int32_t token;
        double share; // This is the token's share of the votes, in which longer matches count for much more.

        // These describe the matches that voted for the token.
        int32_t longest;
        int32_t count;
        bool is_of_other_requests;
    };

    // Returns the token with the most votes, and extends its matches by it. The other matches are dropped.
    std::optional<Guess> next();

private:
    struct Match {
        const int32_t * next;
        const int32_t * end;
        int32_t length;
        bool is_of_other_requests;
    };

    void consider(Match match, int64_t tokens_before);

    const std::vector<int32_t> & text_;
    std::array<Match, 16> matches_{}; // The longest comes first.
    size_t count_ = 0;
};

} // namespace ggml_paged
