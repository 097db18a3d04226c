// Remembers the tokens of recent requests, also after their KV is evicted, to tell why a later request missed.
#pragma once

#include "cpp/cache/coordinator.h"
#include "cpp/server/metrics.h"

#include <list>

namespace ggml_paged {

// A prompt is compared only with texts of its own scope, so it learns nothing of another salt.
class PromptHistory {
public:
    // This is what the cache could give a request as it first started.
    struct Reuse {
        int32_t tokens = -1;          // This is -1 until then.
        int32_t tokens_in_blocks = 0; // See Hit.
    };

    // The cache must outlive this object. The history takes a small share of the swap space's size, on top of it.
    PromptHistory(const Coordinator & cache, int64_t swap_bytes);

    // `text` is a prompt and its answer. It replaces the texts that are its start, and may push out the oldest.
    void add(Prefix text, int32_t prompt_length);

    // Forgets all the texts of a scope.
    void erase(const std::string & scope);

    // The request may reuse at most `max_tokens` of its prompt.
    CacheReport explain(const Prefix & prompt, int32_t max_tokens, const Reuse & reuse) const;

private:
    struct Text {
        Prefix prefix;
        int32_t prompt_length;
    };

    const Coordinator & cache_;
    size_t max_bytes_;
    std::list<Text> texts_; // The newest comes first.
};

// Words the report for the log.
std::string describe(const CacheReport & report);

} // namespace ggml_paged
