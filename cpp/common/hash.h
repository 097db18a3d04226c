// The non-cryptographic hash of the prefix cache and the store.
#pragma once

#include <algorithm>
#include <cstdint>
#include <cstring>

namespace ggml_paged {

// The hash is fast, but no defence against an adversary. The prefix store's file names and checksums are made with it,
// so changing it makes a new version of the store's format.
inline uint64_t hash_bytes(uint64_t seed, const void * data, size_t bytes) {
    const auto mix = [](uint64_t value) {
        value *= 0x9e3779b97f4a7c15;
        return value ^ value >> 29;
    };
    uint64_t lanes[4] = {seed, seed + 1, seed + 2, seed + 3};
    for (size_t at = 0; at < bytes; at += sizeof(lanes)) {
        uint64_t words[4] = {};
        const char * from = static_cast<const char *>(data) + at;
        if (bytes - at >= sizeof(words)) { // A copy of constant size compiles to plain loads.
            std::memcpy(words, from, sizeof(words));
        } else {
            std::memcpy(words, from, bytes - at);
        }
        for (int i = 0; i < 4; ++i) {
            lanes[i] = mix(lanes[i] ^ words[i]);
        }
    }
    uint64_t hash = bytes;
    for (const uint64_t lane : lanes) {
        hash = mix(mix(hash) ^ lane);
    }
    return mix(hash);
}

} // namespace ggml_paged
