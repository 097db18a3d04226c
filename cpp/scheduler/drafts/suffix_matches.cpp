#include "cpp/scheduler/drafts/suffix_matches.h"

#include <algorithm>

namespace ggml_paged {

// The inner loop has a fixed length and no branch, so that the compiler vectorises it.
void SuffixMatches::search(const std::vector<int32_t> & tokens, bool is_of_other_requests) {
    constexpr int64_t run = 16;
    const int32_t last = text_.back();
    const int32_t * first = tokens.data();
    for (auto end = static_cast<int64_t>(tokens.size()) - 1; end > 0 && matches_.back().length < max_length;
         end -= run) {
        int32_t may_match = end < run ? 1 : 0;
        if (end >= run) {
            for (int64_t i = 0; i < run; ++i) {
                may_match |= first[end - run + i] == last ? 1 : 0;
            }
        }
        for (int64_t next = end; may_match != 0 && next > std::max<int64_t>(end - run, 0); --next) {
            if (first[next - 1] == last) {
                consider({first + next, first + tokens.size(), 1, is_of_other_requests}, next);
            }
        }
    }
}

void SuffixMatches::consider(Match match, int64_t tokens_before) {
    const auto limit = std::min<int64_t>({max_length, tokens_before, static_cast<int64_t>(text_.size())});
    while (match.length < limit && match.next[-1 - match.length] == text_.rbegin()[match.length]) {
        ++match.length;
    }
    if (match.length > matches_.back().length) {
        size_t place = std::min(count_, matches_.size() - 1);
        count_ = place + 1;
        for (; place > 0 && matches_[place - 1].length < match.length; --place) {
            matches_[place] = matches_[place - 1];
        }
        matches_[place] = match;
    }
}

void SuffixMatches::keep_if(const std::function<bool(int32_t)> & is_allowed) {
    const auto is_dropped = [&](const Match & match) { return match.next == match.end || !is_allowed(*match.next); };
    count_ = std::remove_if(matches_.data(), matches_.data() + count_, is_dropped) - matches_.data();
}

std::optional<SuffixMatches::Guess> SuffixMatches::next() {
    const auto votes_of = [](const Match & match) {
        const double square = match.length * match.length;
        return square * square * (match.is_of_other_requests ? 0.6 : 1);
    };
    keep_if([](int32_t) { return true; });
    if (count_ == 0) {
        return std::nullopt;
    }
    int32_t token = 0;
    double most = 0;
    double all = 0;
    for (size_t i = 0; i < count_; ++i) {
        double votes = 0;
        for (size_t j = i; j < count_; ++j) {
            votes += *matches_[j].next == *matches_[i].next ? votes_of(matches_[j]) : 0;
        }
        token = votes > most ? *matches_[i].next : token;
        most = std::max(most, votes);
        all += votes_of(matches_[i]);
    }
    keep_if([&](int32_t next) { return next == token; });
    Guess guess{token, most / all, std::min(matches_[0].length, max_length), static_cast<int32_t>(count_), true};
    for (size_t i = 0; i < count_; ++i) {
        guess.is_of_other_requests &= matches_[i].is_of_other_requests;
        ++matches_[i].next;
        ++matches_[i].length;
    }
    return guess;
}

} // namespace ggml_paged
