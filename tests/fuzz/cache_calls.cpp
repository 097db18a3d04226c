// Fuzzes the cache. Every sequence must read its own tokens' KV, whatever was shared, truncated, evicted or swapped.
#include "calls.h"

#include <map>

namespace {

class CacheCalls {
public:
    explicit CacheCalls(World & world) : world_(world), input_(world.input) {}

    void run() {
        using C = CacheCalls;
        while (!input_.is_exhausted()) {
            const auto call = input_.one_of({&C::append, &C::append, &C::append_badly, &C::fork, &C::truncate,
                                             &C::release, &C::publish, &C::publish, &C::attach, &C::attach, &C::swap});
            (this->*call)(any_sequence());
            for (const auto & [sequence, history] : held_) {
                world_.check_reads(sequence, history);
            }
        }
        for (const auto & [sequence, history] : held_) {
            CHECK(history.empty() || ggml_paged_cache_release(world_.cache, sequence) == GGML_PAGED_OK);
        }
        CHECK_OK(ggml_paged_cache_append(world_.cache, 0, World::cells, nullptr, nullptr));
    }

private:
    int32_t any_sequence() { return input_.or_bad(input_.below(4)); }
    ggml_paged_cache * cache() { return input_.or_null(world_.cache); }

    template <typename Call>
    bool succeeds(const Call & call) {
        return world_.attempt(call) == GGML_PAGED_OK;
    }

    void append(int32_t sequence) {
        const Tokens added = some_tokens(input_);
        Tokens history = held_[sequence];
        history.insert(history.end(), added.begin(), added.end());
        if (world_.append(sequence, history, static_cast<int32_t>(added.size())) == GGML_PAGED_OK) {
            held_[sequence] = history;
        }
    }

    void append_badly(int32_t sequence) {
        const int32_t count = input_.one_of({-1, INT32_MIN, INT32_MAX, World::cells + 1});
        ggml_paged_copy copy;
        CHECK(!succeeds([&] { return ggml_paged_cache_append(cache(), sequence, count, nullptr, &copy); }));
    }

    void fork(int32_t parent) {
        const int32_t child = any_sequence();
        if (succeeds([&] { return ggml_paged_cache_fork(cache(), parent, child); })) {
            CHECK(held_[child].empty() && !held_[parent].empty());
            held_[child] = held_[parent];
        }
    }

    void truncate(int32_t sequence) {
        const int32_t length = input_.or_bad(input_.below(24));
        if (succeeds([&] { return ggml_paged_cache_truncate(cache(), sequence, length); })) {
            held_[sequence].resize(length);
        }
    }

    void release(int32_t sequence) {
        if (succeeds([&] { return ggml_paged_cache_release(cache(), sequence); })) {
            held_[sequence].clear();
        }
    }

    ggml_paged_prefix possibly_bad_prefix(const Tokens & tokens) {
        ggml_paged_prefix prefix = prefix_of(tokens);
        prefix.tokens = input_.or_null(prefix.tokens);
        prefix.length = input_.or_bad(prefix.length);
        prefix.scope_bytes = input_.or_bad(0);
        prefix.input_count = input_.or_bad(0);
        return prefix;
    }

    // A call to publish that fails must not have shared any block.
    void publish(int32_t sequence) {
        const ggml_paged_prefix prefix = possibly_bad_prefix(held_[sequence]);
        const int32_t before = match(held_[sequence]);
        if (!succeeds([&] { return ggml_paged_cache_publish(cache(), sequence, input_.or_null(&prefix)); })) {
            CHECK(match(held_[sequence]) <= before);
        }
    }

    int32_t match(const Tokens & tokens) const {
        const ggml_paged_prefix prefix = prefix_of(tokens);
        int32_t length = 0;
        CHECK_OK(ggml_paged_cache_match(&world_.cache, 1, &prefix, &length));
        return length;
    }

    void attach(int32_t sequence) {
        const Tokens tokens = some_tokens(input_);
        const ggml_paged_prefix prefix = possibly_bad_prefix(tokens);
        ggml_paged_cache * const caches[] = {cache(), cache()};
        int32_t length = 0;
        succeeds([&] { return ggml_paged_cache_match(caches, input_.or_bad(2), &prefix, input_.or_null(&length)); });
        if (succeeds([&] { return ggml_paged_cache_attach(cache(), sequence, &prefix, input_.or_null(&length)); })) {
            CHECK(held_[sequence].empty());
            held_[sequence].assign(tokens.begin(), tokens.begin() + length);
        }
    }

    void swap(int32_t) { call_swap(world_); }

    World & world_;
    Input & input_;
    std::map<int32_t, Tokens> held_;
};

} // namespace

void call_cache(World & world) {
    CacheCalls(world).run();
}
