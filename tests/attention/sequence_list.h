// A batch of synthetic sequences in shuffled blocks, for the tests that reach the plan without the C API.
#pragma once

#include "cpp/attention/sequences.h"

#include <algorithm>
#include <numeric>
#include <random>
#include <vector>

struct Length {
    int32_t tokens;
    int32_t queries;
    int32_t shared = 0; // tokens shared with the first sequence, in whole blocks
};

class SequenceList {
public:
    static constexpr int32_t block_size = 16;

    explicit SequenceList(const std::vector<Length> & lengths, int32_t first_cell = 0) {
        int32_t count = 0;
        for (const Length & length : lengths) {
            count += (length.tokens - length.shared + block_size - 1) / block_size;
        }
        std::vector<int32_t> blocks(count);
        std::iota(blocks.begin(), blocks.end(), 0);
        std::shuffle(blocks.begin(), blocks.end(), std::mt19937(count));
        cells = first_cell + count * block_size;
        for (const Length & length : lengths) {
            for (int32_t i = length.tokens - length.queries; i < length.tokens; ++i) {
                sequences_.push_back(static_cast<int32_t>(run_counts_.size()));
                positions_.push_back(std::max(i, 0));
            }
            run_counts_.push_back(0);
            for (int32_t i = 0; i < length.tokens; i += block_size, ++run_counts_.back()) {
                const int32_t cell =
                    i < length.shared ? runs[i / block_size].slot : first_cell + blocks[--count] * block_size;
                runs.push_back({cell, std::min(block_size, length.tokens - i), i});
            }
        }
    }

    int32_t queries() const { return static_cast<int32_t>(positions_.size()); }

    ggml_paged::Batch batch() const {
        return {static_cast<int32_t>(run_counts_.size()),
                run_counts_.data(),
                runs.data(),
                queries(),
                sequences_.data(),
                positions_.data()};
    }

    int32_t cells;
    std::vector<ggml_paged_run> runs;

private:
    std::vector<int32_t> run_counts_, sequences_, positions_;
};
