// Tells a drafter what a request's grammar lets come next.
#pragma once

#include <cstdint>
#include <vector>

namespace ggml_paged {

// It has a state of its own, so nothing that it does can change what the request samples.
class GrammarLookahead {
public:
    virtual ~GrammarLookahead() = default;

    // Forgets the earlier guess, and goes to the end of the request's `text`. Returns false if it cannot follow that
    // text, and is then of no more use.
    virtual bool start_after(const std::vector<int32_t> & text) = 0;

    virtual bool allows(int32_t token) const = 0;

    // Goes past a guessed token that is allowed. Returns false if the guess must end there.
    virtual bool advance(int32_t token) = 0;

    // Returns the usual tokens of the text that must come next. The last one may be only the start of the real token.
    virtual std::vector<int32_t> forced_tokens() = 0;
};

} // namespace ggml_paged
