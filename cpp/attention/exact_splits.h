// The fixed split-K boundaries of exact mode.
//
// In exact mode a key's number is its position, and a query's keys are split at the same positions in every batch. Each
// split gives a softmax state, and the states are merged in order. Later splits are longer, so that there are few.
#pragma once

#include <cstdint>

namespace ggml_paged {

// Returns the length of the split that holds `key`.
static constexpr int32_t exact_split_keys(int32_t key) {
    int32_t keys = 512;
    while (key / 16 >= keys) {
        keys *= 2;
    }
    return keys;
}

// Returns the first key of the split that holds `key`.
static constexpr int32_t exact_split_begin(int32_t key) {
    return key / exact_split_keys(key) * exact_split_keys(key);
}

} // namespace ggml_paged
