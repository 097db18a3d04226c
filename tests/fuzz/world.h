// The fuzz targets' shared state: a cache with made-up KV, and the checks that every call goes through.
#pragma once

#include "../c/check.h"
#include "ggml_paged/scheduler.h"
#include "input.h"
#include "scarcity.h"

#include <algorithm>
#include <filesystem>
#include <vector>

using Tokens = std::vector<int32_t>;

// Returns the made-up KV of each token. It depends on all the tokens up to that token, as real KV does.
inline std::vector<uint32_t> contents_of(const Tokens & tokens) {
    std::vector<uint32_t> contents;
    for (const int32_t token : tokens) {
        contents.push_back((contents.empty() ? 1 : contents.back()) * 2654435761U + token);
    }
    return contents;
}

// Returns a list with few distinct tokens, in stretches, so that prefixes are often shared.
inline Tokens some_tokens(Input & input) {
    Tokens tokens;
    for (int32_t stretches = 1 + input.below(3); stretches > 0; --stretches) {
        const int32_t count = 1 + input.below(9);
        tokens.insert(tokens.end(), count, input.below(2));
    }
    return tokens;
}

inline ggml_paged_prefix prefix_of(const Tokens & tokens) {
    ggml_paged_prefix prefix;
    ggml_paged_prefix_defaults(&prefix, sizeof(prefix));
    prefix.tokens = tokens.data();
    prefix.length = static_cast<int32_t>(tokens.size());
    return prefix;
}

// Empties this process's temporary folder, and returns its path.
inline std::string empty_folder() {
    static const struct Folder {
        std::string path = std::filesystem::temp_directory_path() / "ggml-paged-fuzz-XXXXXX";
        Folder() { CHECK(mkdtemp(path.data()) != nullptr); }
        ~Folder() { std::filesystem::remove_all(path); }
    } folder;
    for (const auto & entry : std::filesystem::directory_iterator(folder.path)) {
        std::filesystem::remove_all(entry);
    }
    return folder.path;
}

// No fuzzed call can fail with this message.
constexpr const char * stale_error = "blocks is -77";

// The last error stays until the next failure. This overwrites it, so that an earlier message cannot pass for a new
// one.
inline void make_last_error_stale() {
    if (strstr(ggml_paged_last_error(), stale_error) == nullptr) {
        ggml_paged_cache_params params;
        ggml_paged_cache_defaults(&params, sizeof(params));
        params.blocks = -77;
        ggml_paged_cache * cache = nullptr;
        CHECK(ggml_paged_cache_create(&params, &cache) != GGML_PAGED_OK);
        CHECK_ERROR(stale_error);
    }
}

struct World {
    static constexpr int32_t cells = 48;
    static constexpr int32_t sequences = 8;

    Input & input;
    int32_t block_size;
    int32_t window;
    ggml_paged_cache * cache = nullptr;
    ggml_paged_scheduler * scheduler = nullptr;
    std::vector<uint32_t> kv = std::vector<uint32_t>(cells);
    bool copies_fail = false;

    World(Input & input, int32_t block_size, int32_t window = 0, bool collides = false)
        : input(input), block_size(block_size), window(window) {
        ggml_paged_cache_params params;
        ggml_paged_cache_defaults(&params, sizeof(params));
        params.blocks = cells / block_size;
        params.block_size = block_size;
        params.window = window;
        if (collides) {
            params.hash = [](uint64_t, const void *, size_t bytes) -> uint64_t { return bytes; };
        }
        while (attempt([&] { return ggml_paged_cache_create(&params, &cache); }) != GGML_PAGED_OK) {
        }
    }

    World(const World &) = delete;
    World & operator=(const World &) = delete;

    ~World() {
        const Scarcity scarcity(0, true);
        ggml_paged_cache_free(cache);
        ggml_paged_scheduler_free(scheduler);
    }

    ggml_paged_swap_params swap_params() {
        ggml_paged_swap_params swap;
        ggml_paged_swap_defaults(&swap, sizeof(swap));
        swap.block_bytes = sizeof(uint32_t) * block_size;
        swap.user = this;
        swap.model_id = "made up";
        swap.always = true;
        swap.read = [](void * user, int32_t block, void * to) {
            World & world = *static_cast<World *>(user);
            std::copy_n(world.block_at(block), world.block_size, static_cast<uint32_t *>(to));
            return !world.copies_fail;
        };
        swap.write = [](void * user, int32_t block, const void * from) {
            World & world = *static_cast<World *>(user);
            std::copy_n(static_cast<const uint32_t *>(from), world.block_size, world.block_at(block));
            *world.block_at(block) += world.copies_fail ? 1 : 0;
            return !world.copies_fail;
        };
        return swap;
    }

    uint32_t * block_at(int32_t block) { return &kv.at(static_cast<size_t>(block) * block_size); }

    // Makes the call, sometimes with allocations that fail. A call that fails must leave a message and change nothing.
    // `may_preempt` allows the exception in docs/c-api.md: a step may preempt a request, and then run out of memory.
    template <typename Call>
    ggml_paged_status attempt(const Call & call, bool may_preempt = false) {
        const std::vector<int64_t> before = state();
        const int32_t successes = input.one_in(4) ? input.below(input.one_of({4, 16, 128})) : -1;
        const bool lasting = successes >= 0 && input.one_in(2);
        make_last_error_stale();
        const ggml_paged_status status = [&] {
            const Scarcity scarcity(successes, lasting);
            return call();
        }();
        if (status != GGML_PAGED_OK) {
            CHECK(status != GGML_PAGED_INTERNAL && (status != GGML_PAGED_OUT_OF_MEMORY || successes >= 0));
            CHECK(*ggml_paged_last_error() != '\0' && strstr(ggml_paged_last_error(), stale_error) == nullptr);
            CHECK(state() == before || (may_preempt && status == GGML_PAGED_OUT_OF_MEMORY));
        }
        CHECK(cache == nullptr || ggml_paged_cache_check(cache) == GGML_PAGED_OK);
        return status;
    }

    // Appends the last `count` tokens of `history`, which lists all of the sequence's tokens, and writes their KV.
    ggml_paged_status append(int32_t sequence, const Tokens & history, int32_t count) {
        Tokens new_cells(count);
        ggml_paged_copy copy{};
        ggml_paged_copy * copy_or_null = input.or_null(&copy);
        const ggml_paged_status status =
            attempt([&] { return ggml_paged_cache_append(cache, sequence, count, new_cells.data(), copy_or_null); });
        if (status == GGML_PAGED_OK) {
            std::copy_n(block_at(copy.from_block), copy.tokens, block_at(copy.to_block));
            const std::vector<uint32_t> contents = contents_of(history);
            for (int32_t i = 0; i < count; ++i) {
                kv.at(new_cells[i]) = contents.end()[i - count];
            }
        }
        return status;
    }

    // Checks that the cells that the sequence's next token would attend to hold the KV of exactly these tokens.
    void check_reads(int32_t sequence, const Tokens & history) {
        int32_t length = 0;
        CHECK_OK(ggml_paged_cache_length(cache, sequence, &length));
        CHECK(static_cast<size_t>(length) == history.size());
        const Tokens blocks = table(sequence);
        const std::vector<uint32_t> contents = contents_of(history);
        for (int32_t i = window > 0 ? std::max(0, length - window + 1) : 0; i < length; ++i) {
            CHECK(block_at(blocks.at(i / block_size))[i % block_size] == contents[i]);
        }
    }

private:
    Tokens table(int32_t sequence) const {
        const int32_t * blocks = nullptr;
        int32_t count = 0;
        int32_t length = 0;
        CHECK_OK(ggml_paged_cache_length(cache, sequence, &length));
        CHECK(length == 0 || ggml_paged_cache_table(cache, sequence, &blocks, &count) == GGML_PAGED_OK);
        return {blocks, blocks + count};
    }

    std::vector<int64_t> state() const {
        ggml_paged_cache_stats pool{};
        ggml_paged_scheduler_stats queues{};
        CHECK(scheduler == nullptr ||
              ggml_paged_scheduler_get_stats(scheduler, &queues, sizeof(queues)) == GGML_PAGED_OK);
        CHECK(cache == nullptr || ggml_paged_cache_get_stats(cache, &pool, sizeof(pool)) == GGML_PAGED_OK);
        std::vector<int64_t> state = {pool.used_blocks, pool.used_slots, pool.sequences,     queues.waiting,
                                      queues.running,   queues.steps,    queues.preemptions, queues.prompt_tokens};
        for (int32_t sequence = 0; cache != nullptr && sequence < sequences; ++sequence) {
            const Tokens blocks = table(sequence);
            state.insert(state.end(), blocks.begin(), blocks.end());
            state.push_back(INT64_MAX);
        }
        return state;
    }
};
