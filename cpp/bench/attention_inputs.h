// Fills the attention benchmark's tensors, so that every side reads the same random tokens in its own layout.
#pragma once

#include "cpp/bench/attention_batch.h"

#include <ggml-backend.h>

#include <cmath>
#include <cstring>

namespace ggml_paged {

class AttentionInputs {
public:
    using Tensors = std::vector<ggml_tensor *>; // [layer][K, V]

    AttentionInputs(const Settings & settings, const AttentionBatch & batch) : s_(settings), batch_(batch) {}

    void fill_q(ggml_tensor * q) { ggml_backend_tensor_set(q, noise(ggml_nelements(q)).data(), 0, ggml_nbytes(q)); }

    // Writes the causal mask of stock attention.
    void fill_mask(ggml_tensor * tensor) const {
        std::vector<ggml_fp16_t> mask(ggml_nelements(tensor), ggml_fp32_to_fp16(-INFINITY));
        for (int32_t row = 0; row < tensor->ne[1]; ++row) {
            for (int32_t key = 0; key <= s_.context - s_.queries + row % s_.queries; ++key) {
                mask[row * tensor->ne[0] + s_.stock_cell(row / s_.queries, key)] = 0;
            }
        }
        ggml_backend_tensor_set(tensor, mask.data(), 0, ggml_nbytes(tensor));
    }

    // Each block is a random stretch of one array of heads, which is much quicker than drawing every value. `unfused`
    // may be empty. `stream_keys` is the number of keys in each stream of stock attention's KV.
    void fill_kv(const Tensors & paged, const Tensors & stock, const Tensors & unfused, int64_t stream_keys) {
        const ggml_type type = paged.front()->type;
        constexpr int64_t stretches = 1 << 12;
        const int64_t rows = stretches + int64_t{block_size} * s_.kv_heads;
        const size_t head_bytes = ggml_row_size(type, s_.dim);
        std::vector<char> heads(rows * head_bytes);
        ggml_quantize_chunk(type, noise(rows * s_.dim).data(), heads.data(), 0, rows, s_.dim, nullptr);
        for (size_t i = 0; i < paged.size(); ++i) {
            std::vector<const char *> in_order(batch_.places().size());
            std::vector<const char *> shuffled(batch_.places().size());
            for (size_t block = 0; block < batch_.places().size(); ++block) {
                in_order[block] = shuffled[batch_.places()[block]] = &heads[random_() % stretches * head_bytes];
            }
            in_order.resize(s_.cells() / block_size);
            upload(in_order, stock[i]);
            upload(shuffled, paged[i]);
            if (!unfused.empty() && i % 2 == 0) {
                upload(in_order, unfused[i]);
            } else if (!unfused.empty()) {
                transpose(*stock[i], *unfused[i], stream_keys);
            }
        }
    }

private:
    std::vector<float> noise(int64_t count) {
        std::vector<float> values(count);
        std::generate(values.begin(), values.end(), [&] { return normal_(random_); });
        return values;
    }

    // Transposes V within each stream of `keys` keys.
    static void transpose(const ggml_tensor & from, ggml_tensor & to, int64_t keys) {
        const int64_t width = from.ne[0] * from.ne[1];
        const size_t bytes = from.nb[0];
        for (int64_t cell = 0; cell < from.ne[2]; ++cell) {
            for (int64_t i = 0; i < width; ++i) {
                std::memcpy(static_cast<char *>(to.data) + ((cell / keys * width + i) * keys + cell % keys) * bytes,
                            static_cast<const char *>(from.data) + (cell * width + i) * bytes, bytes);
            }
        }
    }

    static void upload(const std::vector<const char *> & blocks, ggml_tensor * tensor) {
        const size_t block_bytes = block_size * tensor->nb[2];
        std::vector<char> chunk;
        for (size_t i = 0; i < blocks.size(); ++i) {
            chunk.insert(chunk.end(), blocks[i], blocks[i] + block_bytes);
            if (chunk.size() >= size_t{8} << 20 || i + 1 == blocks.size()) {
                ggml_backend_tensor_set(tensor, chunk.data(), (i + 1) * block_bytes - chunk.size(), chunk.size());
                chunk.clear();
            }
        }
    }

    const Settings & s_;
    const AttentionBatch & batch_;
    std::mt19937 random_{1}; // NOLINT(bugprone-random-generator-seed): the same data each time
    std::normal_distribution<float> normal_;
};

} // namespace ggml_paged
